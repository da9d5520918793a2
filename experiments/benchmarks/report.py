"""Turns the benchmark's figures into ratios, tables and verdicts."""

from __future__ import annotations

from statistics import geometric_mean
from typing import NamedTuple

from experiments.benchmarks.case import OURS, Record
from experiments.benchmarks.goals import Goal, table
from experiments.benchmarks.instruments import MB, describe

AHEAD, FLOOR, COLD, PEAK_PERCENT = 2.0, 1.0, 1.5, 70


class Standing(NamedTuple):
    name: str
    peer: str  # the fastest that did the same work
    ours: Record
    best: Record
    usual: Record
    peak_percent: float | None

    @property
    def ahead(self) -> float:
        return self.best["warm"] / self.ours["warm"]

    @property
    def ahead_of_usual(self) -> float:
        return self.usual["warm"] / self.ours["warm"]

    @property
    def ahead_cold(self) -> float:
        return self.usual["cold"] / self.ours["cold"]


def standings(figures: Record) -> list[Standing]:
    """Worst first."""
    found = []
    for name, record in figures["cases"].items():
        ours, peers = record[OURS], record["peers"]
        best = min((peer for peer in peers if not peers[peer]["fault"]), key=lambda peer: peers[peer]["warm"])
        percent = record["flops"] and 100 * record["flops"] / ours["warm"] / figures["matrix_peak"]
        found.append(Standing(name, best, ours, peers[best], next(iter(peers.values())), percent))
    return sorted(found, key=lambda standing: standing.ahead)


def goals(figures: Record) -> list[Goal]:
    rows = standings(figures)
    wide = [row.peak_percent for row in rows if row.name == "wide-network"]
    return [
        Goal("Warm, against the best peer, in geometric mean", geometric_mean(row.ahead for row in rows), AHEAD),
        Goal(f"Warm, on the worst case, {rows[0].name}", rows[0].ahead, FLOOR),
        Goal("Cold, against the usual form, in geometric mean", geometric_mean(row.ahead_cold for row in rows), COLD),
        *[Goal("The wide network's share of the matrix peak", share, PEAK_PERCENT, unit="%") for share in wide],
        Goal("Cases where gdjax did less work", sum(bool(row.ours["fault"]) for row in rows), most=0, unit=""),
    ]


def summary(figures: Record) -> str:
    head = "Case", "gdjax (s)", "Best peer", "Its time (s)", "vs best", "vs usual"
    head += "Cold (s)", "Cold vs usual", "MB: gdjax / best / usual", "Of peak"
    rows = standings(figures)
    lines = [
        (
            *(row.name, _warm(row.ours), row.peer, _warm(row.best), f"{row.ahead:.2f}x", f"{row.ahead_of_usual:.2f}x"),
            *(f"{row.ours['cold']:.2f}", f"{row.ahead_cold:.2f}x"),
            " / ".join(f"{side['bytes'] / MB:.0f}" for side in (row.ours, row.best, row.usual)),
            f"{row.peak_percent:.0f}%" if row.peak_percent else "",
        )
        for row in rows
    ]
    notes = [
        f"{describe(figures['machine'])}. Matrix peak: {figures['matrix_peak'] / 1e9:.0f} GFLOP/s in float32.",
        "MB is the peak that a warm call adds. A time marked ~ is scaled up from a sample of the runs.",
        f"Warm, against the usual form, in geometric mean: {geometric_mean(r.ahead_of_usual for r in rows):.2f}x.",
        *[f"{row.name}: gdjax did not do the same work: {row.ours['fault']}." for row in rows if row.ours["fault"]],
    ]
    return "\n".join([table(head, lines), "", *notes])


def contenders(record: Record) -> str:
    """Every contender's warm and cold seconds, the usual form first."""
    return ", ".join(
        f"{name} {_warm(row)} ({row['cold']:.2f}{'; not counted: ' + row['fault'] if row['fault'] else ''})"
        for name, row in ({**record["peers"], OURS: record[OURS]}).items()
    )


def markdown(figures: Record) -> str:
    rows = [(name, record["about"], contenders(record)) for name, record in figures["cases"].items()]
    details = table(("Case", "Work", "Warm (and cold) seconds, the usual form first"), rows)
    return "\n\n".join([summary(figures), "\n".join(f"- {goal}" for goal in goals(figures)), details]) + "\n"


def _warm(row: Record) -> str:
    return f"{'~' * (row['scale'] > 1)}{row['warm']:.3f}"
