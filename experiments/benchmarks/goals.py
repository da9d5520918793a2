"""Figures beside their goals, and tables of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Goal(NamedTuple):
    what: str
    found: float
    least: float | None = None
    most: float | None = None
    unit: str = "x"

    @property
    def met(self) -> bool:
        return (self.least is None or self.found >= self.least) and (self.most is None or self.found <= self.most)

    def __str__(self) -> str:
        side, bound = ("at least", self.least) if self.most is None else ("at most", self.most)
        verdict = "met" if self.met else "MISSED"
        return f"{self.what}: {self.found:.3g}{self.unit} ({side} {bound:.3g}{self.unit}: {verdict})"


def judge(goals: Iterable[Goal]) -> int:
    """Prints each goal as it comes, and returns an exit status."""
    missed = False
    for goal in goals:
        print(goal, flush=True)
        missed |= not goal.met
    return int(missed)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal."""
    lines = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
