"""From GD through minibatches to SGD, the gradient's noise rises as 1 / b, and a step's FLOPs and memory fall."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, THEORY, Lab, seconds
from experiments.theory.verdicts import Verdict, at_least, at_most, near

ROWS, FEATURES = 16_384, 100
FLOAT64 = False


def run(lab: Lab) -> Iterator[Verdict]:
    for_data, for_noise, for_run = lab.keys(3)
    data = gd.problems.regression_data(for_data, ROWS, FEATURES)
    loss, start = gd.problems.squared_error, np.zeros(FEATURES)
    sizes = np.array([1, 32, 1024, ROWS])
    options = {"key": for_noise, "batch_sizes": sizes}
    drawn = gd.analysis.gradient_noise(loss, start, data, draws=400, **options)
    shuffled = gd.analysis.gradient_noise(loss, start, data, sampling="shuffle", **options)
    costs = [gd.analysis.step_cost(loss, start, data, batch_size=size) for size in sizes]
    flops, memory = np.array([(cost.flops, cost.memory) for cost in costs]).T

    x, y = (np.asarray(a, float) for a in data)
    row_variance = np.var(x * y[:, None], axis=0).sum()  # at zero, row i's gradient is -y[i] x[i]
    yield near("Noise goes as b to the power", -1, np.polyfit(np.log(sizes), np.log(drawn.variance), 1)[0], within=0.03)
    for i, name in enumerate(("SGD", "Minibatch of 32")):
        yield near(f"{name}: noise", row_variance / sizes[i], drawn.variance[i], rel=(0.25, 0.1)[i])
    yield at_most("GD: noise", 1e-6, shuffled.variance[-1])
    for i, name in (0, "SGD"), (1, "Minibatch of 32"), (-1, "GD"):
        yield near(f"{name}: FLOPs, 4 b d + 2 d", (4 * sizes[i] + 2) * FEATURES, flops[i], rel=0.05)
        yield near(f"{name}: bytes, 4 (b + 2) d", 4 * (sizes[i] + 2) * FEATURES, memory[i], rel=0.1)

    # One step at rate 1 moves by exactly the gradient that the solver drew.
    half, rule = {"batch_size": 128, "data": (x[:256], y[:256]), "seeds": 400, "key": for_run}, gd.GradientDescent(1.0)
    spread = [
        gd.sweep(loss, start, rule, steps=1, sampling=s, **half).params.var(axis=0).sum()
        for s in ("shuffle", "replacement")
    ]
    yield near("Shuffling scales the noise by (n - b) / (n - 1)", 128 / 255, spread[0] / spread[1], rel=0.1)

    def time_a_row(size):
        steps = 4_000_000 // (size + 50)
        options = {"data": data, "batch_size": size, "sampling": "replacement", "steps": steps, "record_every": 0}
        return seconds(lambda: gd.minimize(loss, start, gd.GradientDescent(1e-3), key=for_run, stop=(), **options)) / (
            steps * size
        )

    times = np.array([time_a_row(int(size)) for size in sizes])
    yield at_least("Time a row: SGD over a batch of 1,024", 1.5, times[0] / times[2], timed=True)

    with lab.figure("costs", 2, 2) as panels:
        measures = {
            "gradient variance": drawn.variance,
            "FLOPs a step": flops,
            "bytes a step": memory,
            "nanoseconds a row": 1e9 * times,
        }
        for panel, (label, values) in zip(panels, measures.items()):
            panel.loglog(sizes, values, color="0.8")
            for name, part in ("SGD", slice(1)), ("minibatch", slice(1, -1)), ("GD", slice(-1, None)):
                if not (name == "GD" and panel is panels[0]):
                    panel.plot(sizes[part], values[part], "o", color=COLOURS[name], label=name)
            panel.set(xlabel="batch size b", ylabel=label)
        panels[0].plot(sizes, row_variance / sizes, label="1 / b; GD has none", **THEORY)
        panels[1].plot(sizes, (4 * sizes + 2) * FEATURES, label="4 b d + 2 d", **THEORY)
        panels[3].set(yscale="linear", ylim=(0, None))
