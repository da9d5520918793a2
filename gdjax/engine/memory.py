"""Refuses a call whose results cannot fit in memory, before anything is allocated or compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tqdm import tqdm

UNCHECKED_BYTES = 2**28


@contextlib.contextmanager
def room_for(runs: int, state_bytes: int, history_bytes: int) -> Iterator[None]:
    """Allocate within this. A process's own memory limit shows only when the allocation fails."""
    total = state_bytes + history_bytes
    try:
        if total > UNCHECKED_BYTES:
            import psutil

            if total > psutil.virtual_memory().available:
                raise MemoryError
        yield
    except MemoryError:
        size, state, history = (tqdm.format_sizeof(count, "B") for count in (total, state_bytes, history_bytes))
        raise MemoryError(
            f"The results of {runs:,} run{'s' * (runs != 1)} need {size}, more memory than is free: {state} of "
            f"parameters and rule state, and {history} of history. Use fewer runs or a smaller model, or keep less "
            "history with a larger record_every or record_every=0."
        ) from None
