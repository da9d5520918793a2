"""Measures each classical claim about gradient descent, draws it, and exits 1 if a verdict fails."""

from __future__ import annotations

import argparse
import importlib
import sys
import time
import zlib
from pathlib import Path

import jax

from experiments import fashion_mnist
from experiments.theory.lab import Lab
from experiments.theory.verdicts import FAILS, table, tally

SCRIPTS = (
    *("line", "intercept", "stopping", "step_size", "stability", "variants", "costs", "epochs", "scale", "classes"),
    *("rates", "acceleration", "noise_floor", "variance_reduction", "momentum", "adam", "restarts"),
    *("batch_choice", "fashion"),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.theory", description=__doc__)
    parser.add_argument("scripts", nargs="*", help=f"any of {', '.join(SCRIPTS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="smaller sizes, no Fashion-MNIST, and timings not judged")
    parser.add_argument("--seed", type=int, default=0, help="of the one key that all others come from")
    parser.add_argument("--out", type=Path, default=Path("out/theory"), help="for the figures and verdicts.md")
    parser.add_argument("--wine", type=Path, help="a folder with winequality-red.csv and winequality-white.csv")
    parser.add_argument("--fashion-mnist", type=Path, default=fashion_mnist.FOLDER, help="a folder of IDX files")
    options = parser.parse_args()
    if unknown := set(options.scripts) - set(SCRIPTS):
        parser.error(f"there is no script {min(unknown)!r}")
    if options.wine and not options.wine.is_dir():
        parser.error(f"--wine {options.wine} is not a folder")
    options.out.mkdir(parents=True, exist_ok=True)

    verdicts = {}
    for name in options.scripts or SCRIPTS:
        script, began = importlib.import_module(f"experiments.theory.{name}"), time.perf_counter()
        key = jax.random.fold_in(jax.random.key(options.seed), zlib.crc32(name.encode()))  # the same alone or in a list
        lab = Lab(key, options.quick, options.out, options.wine, options.fashion_mnist)
        with jax.enable_x64(getattr(script, "FLOAT64", True)):
            verdicts[name] = [found.unjudged() if found.timed and lab.quick else found for found in script.run(lab)]
        print(f"{name}: {tally(verdicts[name])} ({time.perf_counter() - began:.0f} s)", file=sys.stderr, flush=True)

    everything = [found for group in verdicts.values() for found in group]
    text = f"{table(verdicts)}\n\n{tally(everything)}\n"
    (options.out / "verdicts.md").write_text(text)
    print(text, end="")
    return int(any(found.verdict == FAILS for found in everything))


if __name__ == "__main__":
    sys.exit(main())
