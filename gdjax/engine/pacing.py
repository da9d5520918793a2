"""How far runs go before Python looks at them again. Nothing here changes a result, so it may use a stopwatch."""

from __future__ import annotations

import math

from gdjax.engine.programs import Programs

FIRST_CALL, CALL, ROUND = 0.02, 0.25, 1.0  # seconds
ROUND_OVERHEAD = 4e-4  # seconds
PARKING_PER_RUN, PARKING_PER_BYTE = 4e-8, 5e-10  # seconds
FEW_TILES, MOST_TURNS = 8, 8  # for each worker, and for each tile in a round


def call_steps(programs: Programs, tiles: int) -> int:
    """Steps in one compiled call, which Ctrl-C and time limits must wait for."""
    seconds = FIRST_CALL if programs.tile_step_seconds is None else CALL
    return max(1, int(seconds / (tiles * _tile_step_seconds(programs))))


def turn_steps(programs: Programs, tiles: int, workers: int, steps: int) -> int:
    """How many of `steps` a tile takes before it makes way for another.

    Three tiles keep two workers for the time of two, or of one and a half if they take turns.
    """
    if not tiles % workers or not workers < tiles < FEW_TILES * workers:
        return steps
    shortest = 20 * _parking_seconds(programs, programs.plan.width) / _tile_step_seconds(programs)
    return max(int(shortest), math.ceil(steps / min(workers // math.gcd(tiles, workers), MOST_TURNS)))


class Pace:
    """Remembers how quickly a fleet's runs have been ending."""

    def __init__(self) -> None:
        self._calm_rounds, self._live = -1, 0

    def round_steps(self, programs: Programs, live: int, workers: int, clock: int) -> int:
        """Steps before the runs are parked, and those still live are packed into new tiles."""
        self._calm_rounds, self._live = self._calm_rounds + 1 if live > 0.95 * self._live else 0, live
        blueprint, width = programs.blueprint, programs.plan.width
        tiles = -(-live // width)
        step = _tile_step_seconds(programs) * -(-tiles // workers)
        parking = _parking_seconds(programs, live)
        steps = (max(ROUND, 30 * parking) if live > 1 else CALL) / step
        if blueprint.problem.stop and width > 1 and tiles > workers:
            # Packing often wastes time on the host, and packing seldom wastes it on runs that have ended.
            cost = parking / step
            balanced = max(2 * cost, math.sqrt(4 * cost * max(clock, 0)), clock / 4, 8)
            steps = min(steps, balanced * 2 ** min(self._calm_rounds, 20))
        return max(1, int(steps))


def _parking_seconds(programs: Programs, runs: int) -> float:
    return ROUND_OVERHEAD + runs * (PARKING_PER_RUN + PARKING_PER_BYTE * programs.blueprint.state_bytes)


def _tile_step_seconds(programs: Programs) -> float:
    return programs.tile_step_seconds or 1e-9 * programs.plan.step_nanoseconds
