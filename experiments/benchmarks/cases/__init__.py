"""The benchmark's cases, by name. Each is a function, so that its data exists only while it is timed."""

from experiments.benchmarks.cases import fits, restarts, single, training

CASES = {
    build.__name__.replace("_", "-"): build for family in (restarts, fits, training, single) for build in family.CASES
}
