"""A table's printed summary, with advice on what to try next. Nothing here compiles or raises."""

from __future__ import annotations

import itertools

import numpy as np

from gdjax.prepare.coordinates import ABSENT, Coordinates, plain
from gdjax.results.table import Table
from gdjax.results.wording import counted, format_labels, html_report
from gdjax.run.metrics import ranking_metric
from gdjax.run.result import format_coords, format_value
from gdjax.run.status import FAILED, Status
from gdjax.search.ranking import Standings, costs_of, objective_axis
from gdjax.search.ranking import standings as standings_of

FAMILIES = 6  # kinds of run whose failures are described one by one, at most
LEADERS = 5  # settings in the leaderboard
NAMED = 5  # data sets that are listed for one ending
SELDOM = 3  # runs that reach the best minimum, below which a lower one may well have been missed


def summary_text(table: Table) -> str:
    """The summary, and below it the leading settings."""
    rows = _leaderboard(table)
    widths = [max(map(len, column)) for column in zip(*rows)]
    board = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n  ".join(_lines(table) + board)


def summary_html(table: Table) -> str:
    return html_report(_lines(table), _leaderboard(table))


def _lines(table: Table) -> list[str]:
    if not len(table):
        return ["0 runs"]
    shape = _shape(table.coords)
    title = f"{counted(len(table), 'run')}{': ' if shape else ''}{shape}, {_duration(table.seconds)}"
    endings = (f"{count:,} {status.words}{_which(table, status)}" for status, count in table.counts.items())
    return [title, ", ".join(endings), *_verdict(table), *table._notes]


def _leaderboard(table: Table) -> list[list[str]]:
    """A head and a row for each leading setting; or nothing, unless at least two settings can be ranked."""
    metric, over = ranking_metric(None, table.signs), _averaged(table.coords)
    names = [name for name in table.coords.varying() if name not in over]
    if table.coords.restarts.issuperset(names) or objective_axis(table.coords, over, metric):
        return []
    standings, rows = table.standings(metric, over), [[*names, metric, "runs", "failed"]]
    for setting in standings.order[:LEADERS]:
        labels, size = table.coords.at(standings.first_run[setting]), int((standings.setting == setting).sum())
        cells = [format_value(labels.get(name, "")) for name in names]
        rows.append([*cells, _score(standings, setting), f"{size:,}", f"{round(standings.failed[setting] * size):,}"])
    return rows if len(standings.order) > 1 else []


def _shape(coords: Coordinates) -> str:
    def factor(dim: str) -> str:
        names = [name for name in coords if coords.dims[name] == dim]
        if len(names) > 1:
            return f"{dim} ({len(np.unique(coords.groups(names))):,}: {', '.join(names)})"
        labels = coords.levels(names[0])[0]
        if len(labels) == 1:
            return f"{names[0]}={format_value(plain(labels[0]))}"
        return f"{names[0]} ({len(labels):,})" if len(labels) else ""

    return " x ".join(filter(None, map(factor, dict.fromkeys(coords.dims.values()))))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _data_sets(coords: Coordinates) -> bool:
    """Whether the runs are fits to numbered data sets, as in a bootstrap, and so do not compete."""
    return bool(objective_axis(coords, ())) and coords.numbered.issuperset(coords.varying())


def _which(table: Table, status: Status) -> str:
    """The runs that ended in this way, if that is worth knowing and can be said briefly."""
    coords, ended = table.coords, table.status == status
    if _data_sets(coords) and len(names := coords.varying()) == 1 and 2 * ended.sum() < len(table):
        labels = [str(label) for label in coords[names[0]][ended][:NAMED]]
        return f" ({names[0]} {', '.join(labels)}{', ...' if ended.sum() > NAMED else ''})"
    # A pruned run might have failed later, so failure may start anywhere among them.
    return _where(coords, ended) if status in FAILED and Status.PRUNED not in table.counts else ""


def _where(coords: Coordinates, failed: np.ndarray) -> str:
    """For each kind of run that failed, the value at which failure starts."""
    kinds, places = coords.kinds(), []
    family = coords.families(kinds)
    if failed.all() or len(failing := np.unique(family[failed])) > FAMILIES:
        return ""
    for members in (np.flatnonzero(family == each) for each in failing):
        labels = coords.at(members[0])
        words = [format_labels(labels, kinds)] if any(name in labels for name in kinds) else []
        places.append(", ".join(words + _threshold(coords.take(members), failed[members])))
    return f" ({'; '.join(places)})" if all(places) else ""


def _threshold(coords: Coordinates, failed: np.ndarray) -> list[str]:
    """The bound on one axis that takes in every failure and the fewest other runs, if it explains most of them."""
    bounds = []
    for name, sign in itertools.product(filter(coords.is_quantity, coords.varying()), (1, -1)):
        labels, places = coords.levels(name)
        if places.min() != ABSENT:
            edge = (sign * places[failed]).min()
            text = f"{name} {'>=' if sign > 0 else '<='} {format_value(plain(labels[sign * edge]))}"
            bounds.append((int((sign * places >= edge).sum()), text))
    within, text = min(bounds, key=lambda bound: bound[0], default=(len(failed), ""))
    return [text] if within < len(failed) and within <= 4 * failed.sum() else []


def _averaged(coords: Coordinates) -> list[str]:
    """The axes to average over: the seeds, unless there is nothing else to compare."""
    seeds = coords.named("seed")
    return seeds if set(coords.varying()) - set(seeds) else []


def _verdict(table: Table) -> list[str]:
    coords, metric, over = table.coords, ranking_metric(None, table.signs), _averaged(table.coords)
    if axis := objective_axis(coords, over, metric):
        if metric == "loss" and _data_sets(coords):
            return _spread(table, axis)
        return [f"no ranking: the {metric} is another function at each {axis}; select one, or rank by a metric"]
    standings = table.standings(metric, over)
    if not len(standings.order):
        advice = max(table.counts, key=table.counts.__getitem__).advice
        verdict = f"no best: every setting failed, was pruned or has a {metric} that is not finite"
        return [f"{verdict}; {advice}" if advice else verdict]
    best = standings.order[0]
    run, varying = standings.first_run[best], coords.varying()
    setting = {name: label for name, label in coords.at(run).items() if name in varying and name not in over}
    lines = [f"best {metric} {_score(standings, best)}{': ' if setting else ''}{format_coords(setting)}"]
    lines += _ending(table.status[standings.setting == best])
    lines += _other_metrics(table, metric, standings.setting == best)
    if standings.failed[best]:
        lines.append(f"even this setting failed in {standings.failed[best]:.0%} of its runs")
    if metric == "loss" and varying and coords.restarts.issuperset(varying):
        return lines + _finds(table, run)
    return lines + [line for name in setting if (line := _edge(coords, standings, name))]


def _ending(statuses: np.ndarray) -> list[str]:
    """How the best setting's runs ended, with advice for the commonest way of falling short."""
    counts = {Status(status): count for status, count in enumerate(np.bincount(statuses).tolist()) if count}
    words = [f"{count:,} {status.words}" if len(counts) > 1 else status.words for status, count in counts.items()]
    short = max((status for status in counts if status.advice), key=counts.__getitem__, default=None)
    if short is None:
        return [f"its status: {', '.join(words)}"]
    return [f"its status: {', '.join(words)}{', not converged' if len(counts) == 1 else ''}; {short.advice}"]


def _spread(table: Table, axis: str) -> list[str]:
    losses = table.loss[(table.status < Status.DIVERGED) & np.isfinite(table.loss)].astype(float)
    if not len(losses):
        return []
    least, median, most = np.quantile(losses, [0, 0.5, 1])
    return [f"loss over {axis}: median {median:.4g}, from {least:.4g} to {most:.4g}"]


def _other_metrics(table: Table, ranked: str, best: np.ndarray) -> list[str]:
    """The user's own metrics that have a direction, over the best setting's runs that did not fail."""
    scores = []
    for name in table.metrics:
        if table.signs.get(name) and name != ranked:
            values = costs_of(table.metric(name)[best], 1, table.status[best])
            one = np.zeros(len(values), int)
            scores.append(f"{name} {_score(standings_of(values, one, one), 0)}")
    return [f"with {', '.join(scores)}"] if scores else []


def _score(standings: Standings, setting: int) -> str:
    """The mean, to the digits that its standard error supports."""
    mean, error = standings.mean[setting], standings.error[setting]
    if not 1e-6 * abs(mean) < error < np.inf:
        return f"{mean:.6g}"
    digits = int(np.floor(np.log10(max(abs(mean), error))) - np.floor(np.log10(error))) + 1
    shown = f"{mean:#.{max(digits, 2)}g}".removesuffix(".")
    return f"{shown} +- {error:.{1 if digits > 1 else 2}g}"


def _edge(coords: Coordinates, standings: Standings, name: str) -> str:
    """Advice, if the best setting has the least or the greatest value that its kind was tried with."""
    if not coords.is_quantity(name) or name in coords.restarts:
        return ""
    best, (labels, places) = standings.order[0], coords.levels(name)
    family, run = coords.families(coords.kinds()), standings.first_run[best]
    tried = np.unique(places[(family == family[run]) & (places != ABSENT)])
    tied = standings.order[standings.mean[standings.order] == standings.mean[best]]
    tied = standings.first_run[tied][family[standings.first_run[tied]] == family[run]]
    value = plain(labels[places[run]])
    if len(tried) < 3 or places[run] in tried[1:-1] or np.ptp(places[tied]) or value == 0:
        return ""
    end = "largest" if places[run] == tried[-1] else "smallest"
    return f"{name}={format_value(value)} is the {end} value tried; the best may lie beyond it"


def typical_fall(table: Table, lowest: float) -> float:
    """The median fall from a first loss to `lowest`, which sets the scale of a loss near 0.

    It is at most 1, since starts may be steep.
    """
    histories = (part.result.history for part in table._parts)
    firsts = [np.ravel(history["loss"][:1000, 0]) for history in histories if "loss" in history]
    falls = np.concatenate([[], *firsts]) - lowest
    return min(1.0, float(np.median(falls[falls > 0]))) if (falls > 0).any() else 1.0


def _finds(table: Table, best: int) -> list[str]:
    """How many restarts reached the best loss. `minima` tells more, but it compiles."""
    if table.status[best] > Status.STALLED:
        return []
    loss, unit = table.loss, typical_fall(table, table.loss[best])
    tol = 1e-5 if loss.dtype == np.float32 else 1e-9
    tried = table.status != Status.PRUNED
    near = (loss <= loss[best] + tol * max(abs(loss[best]), unit)) & (table.status < Status.DIVERGED)
    count, starts = int((near & tried).sum()), int(tried.sum())
    advice = "; more starts may find a lower one" if count < min(SELDOM, starts) else ""
    return [f"that loss was reached from {count:,} of {starts:,} {'' if tried.all() else 'unpruned '}starts{advice}"]
