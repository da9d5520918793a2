"""How many steps a compiled call and a round take. Nothing here changes a result, so it may depend on timings."""

from __future__ import annotations

import math
import time

import numpy as np

from gdjax.compile.programs import Programs
from gdjax.run.history import is_costly
from gdjax.run.job import Job

CALL, ROUND = 0.25, 1.0  # seconds
LONG_ROUND = 60.0  # seconds, for runs whose programs may be compiled again in each round
GROWTH = 16  # the most by which a call is longer than one that has been timed
# The most steps in a call whose step time is unpredictable: with a callback or a time limit, and with a while loop.
WATCHED_STEPS, LOOPING_STEPS = 8, 32
ROUND_OVERHEAD = 4e-4  # seconds
PARKING_PER_RUN, PARKING_PER_BYTE = 4e-8, 1e-9  # seconds
FEW_TILES, MOST_TURNS = 8, 8  # for each worker, and for each tile in a round


class Stopwatch:
    """Sizes a tile set's compiled calls, which Ctrl-C and time limits must wait for, by timing the earlier ones.

    Steps and passes over the data are counted apart, since a call may make no pass. Where a step's time depends on its
    values, no other tile set's timing counts, and calls are as short as their overhead allows.
    """

    def __init__(self, programs: Programs, job: Job, tiles: int) -> None:
        self._programs, self._tiles = programs, tiles
        self._check_every, self._costly = job.problem.config.check_every, is_costly(job.problem)
        self._noisy = job.problem.config.noisy
        self._allowance, self._seconds, self._most_steps = programs.kept.allowance, CALL, math.inf
        signature = programs.signature
        if signature.irregular:
            self._allowance = 1.0, 1.0
            self._seconds = min(CALL, 10 * _parking_seconds(programs, tiles * programs.plan.width))
            if signature.calls_back or job.seconds < math.inf:
                self._most_steps = WATCHED_STEPS
            elif "while" in signature.user_primitives:
                self._most_steps = LOOPING_STEPS

    @property
    def evaluations(self) -> int:
        """How many evaluations of the second-order test fit in one call.

        Each is a pass over the data, and may take a few gradients' time.
        """
        return int(min(max(1, self._allowance[self._noisy] / (4 * self._tiles)), self._most_steps, 2**20))

    def start(self, clock: int, until: int, marks: np.ndarray) -> int:
        """The step at which the next call ends. `marks` are the next ones, as many as a call can record."""
        steps, passes = (max(1, int(allowed / self._tiles)) for allowed in self._allowance)
        end, every = int(min(until, clock + min(steps, self._most_steps))), self._check_every
        if len(marks):
            end = min(end, int(marks[: passes if self._costly else None][-1]))
        if every > 1:
            end = min(end, (clock // every + passes) * every)
        passes = int(np.searchsorted(marks, end, "right")) if self._costly else 0
        passes += end // every - clock // every if every > 1 else 0
        self._passes_per_step, self._began = passes / (end - clock), time.perf_counter()
        return end

    def stop(self, steps: int) -> None:
        """Updates the timings after a call. `steps` is the number of steps taken, summed over tiles."""
        seconds, steps = time.perf_counter() - self._began, max(1, steps)

        def allowed(before: float, done: float) -> float:
            return min(done * self._seconds / seconds, max(before, GROWTH * done)) if done else before

        self._allowance = allowed(self._allowance[0], steps), allowed(self._allowance[1], steps * self._passes_per_step)
        self._programs.kept.allowance, self._programs.kept.tile_step_seconds = self._allowance, seconds / steps


def turn_steps(programs: Programs, tiles: int, workers: int, steps: int) -> int:
    """How many of `steps` a tile takes before it yields its worker to another.

    Three tiles on two workers take twice the time of one tile, or 1.5 times if they take turns.
    """
    if not tiles % workers or not workers < tiles < FEW_TILES * workers:
        return steps
    shortest = 20 * _parking_seconds(programs, programs.plan.width) / _tile_step_seconds(programs)
    return max(int(shortest), math.ceil(steps / min(workers // math.gcd(tiles, workers), MOST_TURNS)))


class Pace:
    """Chooses the length of a group's rounds, from how quickly its runs have been ending."""

    def __init__(self) -> None:
        self._calm_rounds, self._live = -1, 0

    def round_steps(self, programs: Programs, live: int, workers: int, clock: int, share: float = 1) -> int:
        """The steps in the next round, which may take this `share` of the usual time. Runs are then packed anew."""
        if programs.on_demand:
            return max(1, int(LONG_ROUND / (_tile_step_seconds(programs) * -(-live // programs.plan.width))))
        if clock < 0 and live > 1 and (programs.kept.tile_step_seconds is None or programs.signature.irregular):
            return 2  # a short round to time them, or the first tiles could use up a time limit
        self._calm_rounds, self._live = self._calm_rounds + 1 if live > 0.95 * self._live else 0, live
        signature, width = programs.signature, programs.plan.width
        tiles = -(-live // width)
        step = _tile_step_seconds(programs) * -(-tiles // workers)
        parking = _parking_seconds(programs, live)
        steps = (max(share * ROUND, 30 * parking) if live > 1 else share * CALL) / step
        if signature.problem.stop and width > 1 and tiles > workers:
            # Frequent repacking wastes time on the host, and rare repacking wastes it on runs that have ended.
            cost = parking / step
            balanced = max(2 * cost, math.sqrt(4 * cost * max(clock, 0)), clock / 4, 8)
            steps = min(steps, balanced * 2 ** min(self._calm_rounds, 20))
        return max(1, int(steps))


def _parking_seconds(programs: Programs, runs: int) -> float:
    signature = programs.signature
    own_data = 0 if programs.plan.shares else signature.cohort_bytes  # which is loaded again too
    return ROUND_OVERHEAD + runs * (PARKING_PER_RUN + PARKING_PER_BYTE * (signature.state_bytes + own_data))


def _tile_step_seconds(programs: Programs) -> float:
    return programs.kept.tile_step_seconds or 1e-9 * programs.plan.step_nanoseconds
