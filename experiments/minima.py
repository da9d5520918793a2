"""Restarts find the known minima of the standard problems, and a million of them are quick to read.

python experiments/minima.py              # each problem's lowest minimum, beside the published one
python experiments/minima.py --runs 1e6   # the time and memory to print, rank and group that many restarts
"""

import argparse
import resource
import sys
import time

import jax
import numpy as np

import gdjax as gd

KEY = jax.random.key(0)
CASES = [  # a problem, how many starts, and at how many distinct points it has its minimum
    ("Himmelblau", gd.problems.himmelblau(), 256, 4),
    ("Six-hump camel", gd.problems.six_hump_camel(), 256, 2),
    ("Branin", gd.problems.branin(), 256, 3),
    ("Styblinski-Tang, 5 dimensions", gd.problems.styblinski_tang(5), 1000, 1),
    ("Lennard-Jones 7", gd.problems.lennard_jones(7), 1000, 1),
    ("Lennard-Jones 13", gd.problems.lennard_jones(13), 1000, 1),
    ("Thomson 12", gd.problems.thomson(12), 256, 1),
    ("Thomson 16", gd.problems.thomson(16), 256, 1),
]


def known_minima() -> bool:
    print("| Problem | Starts | Known | Found | At points | From starts | Minima listed |\n" + "|---" * 7 + "|")
    passed = True
    for name, problem, starts, points in CASES:
        minima = gd.sweep(problem.loss, problem.init, seeds=starts, key=KEY).minima()
        lowest = np.isclose(minima.loss, problem.minimum, rtol=1e-5, atol=1e-6)
        if problem.box is not None:  # Branin's minima repeat outside its box
            lowest &= ((problem.box[0] <= minima.params) & (minima.params <= problem.box[1])).all(axis=1)
        found = [f"{problem.minimum:.6f}", f"{minima[0].loss:.6f}", lowest.sum(), minima.counts[lowest].sum()]
        print("|", " | ".join(map(str, [name, starts, *found, len(minima)])), "|")
        passed &= bool(lowest.sum() == points)
    return passed


def reading(count: int) -> bool:
    def timed(name, action):
        began = time.perf_counter()
        answer = action()
        print(f"{name:10} {time.perf_counter() - began:6.2f} s, peak memory so far {peak_gigabytes():.2f} GB")
        return answer

    problem = gd.problems.himmelblau()
    runs = timed("sweep", lambda: gd.sweep(problem.loss, problem.init, seeds=count, key=KEY))
    summary = timed("print", lambda: str(runs))
    timed("best", runs.best)
    minima = timed("minima", runs.minima)
    print(summary, minima, sep="\n")
    return len(minima) == 4 and peak_gigabytes() < 2


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=float, help="time the reading of this many restarts instead")
    runs = parser.parse_args().runs
    sys.exit(not (reading(int(runs)) if runs else known_minima()))
