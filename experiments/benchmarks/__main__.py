"""Times gdjax beside hand-written peers, prints the table and draws the chart. Exits 1 if a goal is missed.

Warm is the median of three calls, made in turns with the peers; a peer that is over twice as slow as the best is timed
once. Cold is the first call after `jax.clear_caches()`. Final losses must be as low as the usual form's.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import jax

import gdjax as gd
from experiments.benchmarks import chart, instruments, report
from experiments.benchmarks.case import Record, Unavailable, measure, measure_ours
from experiments.benchmarks.cases import CASES, EVERYDAY
from experiments.benchmarks.goals import judge


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--all", action="store_true", help="every case, and not only the everyday ones")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="for benchmarks.json, .md and .png")
    parser.add_argument("--json", type=Path, help="earlier figures for the modes below; by default those in --out")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--only-gdjax", action="store_true", help="take the peers' times from them, and write nothing")
    mode.add_argument("--update", action="store_true", help="keep their other cases")
    mode.add_argument("--redraw", action="store_true", help="time nothing, and write their table and chart")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    options.cases = options.cases or list(CASES if options.all else EVERYDAY)
    options.earlier = None
    if options.only_gdjax or options.update or options.redraw:
        path = options.json or options.out / "benchmarks.json"
        if not path.is_file():
            parser.error(f"there are no earlier figures at {path}")
        options.earlier = json.loads(path.read_text())
        if not options.redraw and options.earlier["machine"] != instruments.machine():
            parser.error(f"{path} is from another setup: {instruments.describe(options.earlier['machine'])}")
    return options


def time_cases(names: list[str], earlier: Record | None) -> Record:
    """Times gdjax, and the peers too unless there are `earlier` figures for them."""
    jax.config.update("jax_enable_compilation_cache", False)  # or a cold call could be read from disk
    gd.minimize(lambda x: x * x, 1.0)  # no case should pay for starting the compiler, or for imports
    records = {}
    for name in names:
        try:
            if earlier and name not in earlier:
                raise Unavailable("its peers have not been timed")
            records[name] = measure_ours(CASES[name](), earlier[name]) if earlier else measure(CASES[name]())
            print(f"{name}: {report.contenders(records[name])}", file=sys.stderr, flush=True)
        except Unavailable as reason:
            print(f"{name}: skipped, as {reason}", file=sys.stderr, flush=True)
    return records


def main() -> int:
    options = parse()
    figures = options.earlier or {"machine": instruments.machine(), "matrix_peak": 0, "cases": {}}
    if options.only_gdjax:
        figures["cases"] = time_cases(options.cases, figures["cases"])
    elif not options.redraw:
        figures["matrix_peak"] = max(figures["matrix_peak"], instruments.matrix_peak())
        figures["cases"] |= time_cases(options.cases, None)
    if not figures["cases"]:
        sys.exit("No case was timed.")
    if not options.only_gdjax:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "benchmarks.json").write_text(json.dumps(figures, indent=1) + "\n")
        (options.out / "benchmarks.md").write_text(report.markdown(figures))
        chart.draw(figures, options.out / "benchmarks.png")
    print(report.summary(figures))
    return judge(report.goals(figures))


if __name__ == "__main__":
    sys.exit(main())
