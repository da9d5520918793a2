"""The benchmark's cases, by name. Each is a function, so that its data exists only while it is timed."""

from experiments.benchmarks.cases import everyday, fits, restarts, single, training


def _named(*families: object) -> dict:
    return {build.__name__.replace("_", "-"): build for family in families for build in family.CASES}


EVERYDAY = _named(everyday)
CASES = EVERYDAY | _named(restarts, fits, training, single)  # gdjax was tuned on the others
