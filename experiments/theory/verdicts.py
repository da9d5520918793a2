"""A claim beside its measurement. A measurement of NaN never holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

HOLDS, FAILS, SKIPPED, UNJUDGED = "holds", "FAILS", "skipped", "not judged"


class Verdict(NamedTuple):
    claim: str
    predicted: str
    measured: str
    verdict: str
    timed: bool = False

    def unjudged(self) -> Verdict:
        return self._replace(verdict=UNJUDGED)


def near(claim: str, predicted: Any, measured: Any, *, within: float = 0, rel: float = 0) -> Verdict:
    predicted, measured = float(predicted), float(measured)
    slack = f"{100 * rel:g}%" if rel else f"{within:g}"
    holds = abs(measured - predicted) <= within + rel * abs(predicted)
    return _judged(claim, f"{predicted:.6g} +- {slack}", f"{measured:.6g}", holds)


def at_most(claim: str, limit: Any, measured: Any) -> Verdict:
    return _judged(claim, f"at most {float(limit):.3g}", f"{float(measured):.3g}", measured <= limit)


def at_least(claim: str, limit: Any, measured: Any, *, timed: bool = False) -> Verdict:
    found = _judged(claim, f"at least {float(limit):.3g}", f"{float(measured):.3g}", measured >= limit)
    return found._replace(timed=timed)


def equal(claim: str, predicted: Any, measured: Any) -> Verdict:
    return _judged(claim, str(predicted), str(measured), predicted == measured)


def skipped(claim: str, why: str) -> Verdict:
    return Verdict(claim, "", why, SKIPPED)


def table(verdicts: Mapping[str, Iterable[Verdict]]) -> str:
    rows = [("Script", "Claim", "Predicted", "Measured", "Verdict"), ("---",) * 5]
    rows += [(name, *found[:4]) for name, group in verdicts.items() for found in group]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def tally(verdicts: Iterable[Verdict]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in Counter(found.verdict for found in verdicts).items())


def _judged(claim: str, predicted: str, measured: str, holds: Any) -> Verdict:
    return Verdict(claim, predicted, measured, HOLDS if holds else FAILS)
