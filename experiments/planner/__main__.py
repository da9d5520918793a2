"""Times generated losses, or fits the planner's model to such timings for this version of JAX.

    taskset -c 0 python -m experiments.planner time out/timings.jsonl 0 120
    python -m experiments.planner fit out/timings.jsonl

`fit` rewrites gdjax/compile/cpu/coefficients.json. It holds a quarter of the losses back, judges plans on those, and
exits with 1 if they miss a goal.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import warnings
from pathlib import Path

import jax

from experiments.benchmarks.goals import Goal, judge
from experiments.planner import fit, measure
from experiments.planner.corpus import generated
from gdjax.compile.cpu import timing
from gdjax.compile.cpu.timing import COEFFICIENTS, Layout
from gdjax.compile.hardware import hardware_of


def time_seeds(path: Path, seeds: range) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        sweep = generated(seed)
        layouts = measure.candidates(seed, *measure.step_of(sweep))
        timings = [(layout, measure.nanoseconds(sweep, layout)) for layout in layouts]
        with path.open("a") as file:
            print(json.dumps([seed, timings]), file=file)
        jax.clear_caches()


def fit_and_judge(path: Path, prior: str | None) -> int:
    hardware, timings = hardware_of(tuple(jax.devices())), dict(map(json.loads, path.read_text().splitlines()))
    losses = {
        seed: fit.Timed(measure.step_of(generated(seed))[0], {Layout(*layout): time for layout, time in pairs})
        for seed, pairs in timings.items()
        if len(pairs) > 1
    }
    unseen = [losses.pop(seed) for seed in list(losses) if seed // 3 % 4 == 3]  # in threes, as widths follow the seed
    version = ".".join(map(str, jax.__version_info__[:2]))
    fits = json.loads(COEFFICIENTS.read_text())
    fits[version] = fit.fitted(list(losses.values()), hardware, prior and fits[prior])
    COEFFICIENTS.write_text(json.dumps(fits, indent=1) + "\n")
    timing.coefficients.cache_clear()
    regrets = [fit.regret(loss, hardware) for loss in unseen]
    print(f"Fitted on {len(losses)} losses, and judged on {len(unseen)} others.")
    mean = statistics.geometric_mean(regrets)
    return judge([Goal("Regret, in geometric mean", mean, most=1.15), Goal("At worst", max(regrets), most=1.6)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["time", "fit"])
    parser.add_argument("file", type=Path)
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 120], help="the first, and one past the last")
    parser.add_argument("--prior", help="a version that has been fitted, such as 0.12, to start from")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # some generated losses are flat, or look like slips
    if options.command == "fit":
        return fit_and_judge(options.file, options.prior)
    time_seeds(options.file, range(*options.seeds))
    return 0


if __name__ == "__main__":
    sys.exit(main())
