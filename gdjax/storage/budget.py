"""Whether restored runs can go on to a call's budget."""

from __future__ import annotations

import jax
import numpy as np

from gdjax.compile.mapping import at_rows
from gdjax.engine.group import RunGroup
from gdjax.pytree import Column
from gdjax.rules import Grouped, Rule, Wrapper
from gdjax.rules.schedule import rate_schedules


def is_futile(group: RunGroup) -> bool:
    """Whether the learning rate of each unfinished run is 0 from where it stands to the end of the budget."""
    job, rows = group.job, np.flatnonzero(group.unfinished)

    def stands_still(row: int) -> bool:
        offset = int(job.problem.offset)
        return _has_ended(at_rows(job, job.problem.rule, row), offset + group.clock[row], offset + job.budget)

    dims = [leaf.dim for leaf in jax.tree.leaves(job.problem.rule) if isinstance(leaf, Column)]
    settings = np.stack([group.clock[rows], *(job.places[dim][rows] for dim in dims)], axis=1)
    return all(map(stands_still, rows[np.unique(settings, axis=0, return_index=True)[1]]))


def _has_ended(rule: Rule, step: int, last: int) -> bool:
    if isinstance(rule, Wrapper):
        return _has_ended(rule.rule, step, last)
    if isinstance(rule, Grouped):
        return all(_has_ended(part, step, last) for part in rule.rules.values())
    ends = [schedule.ending(last) for schedule in rate_schedules(rule)]
    return bool(ends) and all(end is not None and end.rate == 0 and end.step <= step for end in ends)
