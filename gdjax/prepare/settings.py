"""Checks a call's plain settings and fills in their defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gdjax.data.sampling import SAMPLINGS, Sampler
from gdjax.prepare.call import Call
from gdjax.pytree import Column, as_count, as_number, is_key
from gdjax.rules import LBFGS
from gdjax.rules.base import Rule
from gdjax.rules.optax_bridge import as_rule
from gdjax.rules.wrapper import innermost_name
from gdjax.run.history import LAST_STEP
from gdjax.run.metrics import MEASURED, RESERVED, Minimize, ranking_metric
from gdjax.run.problem import RngStreams
from gdjax.run.stopping import Criterion, Stationary, TimeLimit

DEFAULT_STEPS = 10_000


def optional_count(call: Call, name: str, least: int = 1) -> int | None:
    return None if (value := getattr(call, name)) is None else as_count(name, value, least)


def one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but is {value!r:.80}.")
    return value


def sampler_of(call: Call, rows: int | None) -> Sampler | None:
    """The minibatch sampler, or None if every step uses all the data."""
    sampling, size = one_of("sampling", call.sampling, SAMPLINGS), optional_count(call, "batch_size")
    if rows is None:
        for name in ("batch_size", "epochs", "chunk_size", "val_data"):
            if getattr(call, name) is not None:
                raise ValueError(f"{name} needs data. Pass data=, and a loss that takes (params, batch).")
    if rows is None or size is None or size > rows or (size == rows and sampling != "replacement"):
        return None
    return Sampler(rows, size, sampling)


def rule_of(call: Call, noisy: bool) -> Rule:
    source = "batch_size" if call.batch_size is not None else "has_key=True"
    if call.rule is None and (call.batch_size is not None or call.has_key):
        raise ValueError(f"With {source} a rule must be named, such as gd.Adam(1e-3): the default needs an exact loss.")
    rule = LBFGS() if call.rule is None else as_rule(call.rule)
    if noisy and rule.traits.searches:
        raise ValueError(
            f"{innermost_name(rule)} compares losses along a line, and with {source} each step sees another loss. "
            "Use the full batch without noise, or a rule such as Adam, Momentum or Prodigy."
        )
    return rule


def budget_of(call: Call, sampler: Sampler | None, rule: Rule) -> int:
    if call.steps is not None and call.epochs is not None:
        raise ValueError(f"Give steps or epochs, not both: steps is {call.steps} and epochs is {call.epochs}.")
    built_for, budget = rule.traits.budget, optional_count(call, "steps", 0)
    if call.epochs is not None:
        epochs = as_number("epochs", call.epochs, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")
        budget = math.ceil(epochs * (sampler.steps_per_epoch if sampler else 1) - 1e-9)
    if built_for is not None and not isinstance(built_for, jax.core.Tracer):
        most = int(np.max(built_for.values if isinstance(built_for, Column) else built_for))
        if budget is not None and budget > most:
            raise ValueError(f"{innermost_name(rule)} was built for {most:,} steps, but the budget is {budget:,}.")
        budget = most if budget is None else budget
    budget = DEFAULT_STEPS if budget is None else budget
    made = 0 if isinstance(offset := offset_of(call), jax.core.Tracer) else int(offset)
    if made + budget > LAST_STEP:
        raise ValueError(f"The budget is {made + budget:,} steps, and the limit is {LAST_STEP:,}.")
    return budget


def offset_of(call: Call) -> Any:
    """The updates made before this call."""
    count = getattr(call.state, "count", None)
    return count if isinstance(count, jax.core.Tracer) else np.int32(0 if count is None else count)


def criteria_of(call: Call, noisy: bool) -> tuple[tuple[Criterion, ...], float]:
    """The criteria that a run applies itself, and the call's time limit."""
    if call.stop is None:
        return (() if noisy else (Stationary(),)), math.inf
    criteria = tuple(call.stop) if isinstance(call.stop, tuple | list) else (call.stop,)
    for criterion in criteria:
        if not isinstance(criterion, Criterion):
            raise TypeError(
                f"stop takes a criterion such as gd.GradNorm(1e-6), or a tuple of them, but got {criterion!r:.80}."
            )
    seconds = min((c.seconds for c in criteria if isinstance(c, TimeLimit)), default=math.inf)
    return tuple(c for c in criteria if not isinstance(c, TimeLimit)), seconds


def metrics_of(call: Call) -> tuple[dict[str, Callable[..., Any]], dict[str, int]]:
    """The user's metrics, and the sign of every reported value."""
    if not isinstance(call.metrics, Mapping | None):
        raise TypeError(f"metrics must be a dict from name to function, but is {call.metrics!r:.80}.")
    functions, signs = {}, {"loss": 1} | ({} if call.val_data is None else {"val_loss": 1})
    for name, metric in (call.metrics or {}).items():
        if not isinstance(name, str) or name in RESERVED:
            raise ValueError(f"A metric cannot be named {name!r}. Use any text but {', '.join(RESERVED)}.")
        functions[name], signs[name] = (metric.function, metric.sign) if isinstance(metric, Minimize) else (metric, 0)
        if not callable(functions[name]):
            raise TypeError(f"The metric {name!r} must be a function, but is {functions[name]!r:.80}.")
    return functions, signs


def kept_metric(call: Call, signs: Mapping[str, int]) -> str | None:
    if one_of("keep", call.keep, ("last", "best", *signs)) == "last":
        return None
    return ranking_metric(None if call.keep == "best" else call.keep, signs)


def needs_of(stop: tuple[Criterion, ...], keep: str | None, signs: Mapping[str, int]) -> frozenset[str]:
    names = [name for criterion in stop for name in criterion.needs] + [keep] * bool(keep)
    return frozenset(n if n in MEASURED and n != "val_loss" else ranking_metric(n, signs) for n in names if n)


def check_interval(call: Call, sampler: Sampler | None, rule: Rule) -> int:
    """Steps between checks. They are spread out when each costs a pass that the step does not make."""
    free = 1 if not rule.traits.looks_ahead else 10
    return optional_count(call, "check_every") or (
        sampler.steps_per_epoch if sampler else 100 if call.has_key else free
    )


def rngs_of(call: Call, uses: Mapping[str, bool]) -> RngStreams | None:
    """The run's random streams, or None. `uses` tells which sources of randomness the call has."""
    if call.key is None and (used := [name for name, flag in uses.items() if flag]):
        raise ValueError(f"{used[0]} is random, so a key is needed. Pass key=jax.random.key(0).")
    if call.key is None:
        return None
    key = call.key
    if not is_key(key) and getattr(key, "dtype", None) == np.uint32 and np.ndim(key) == 1:
        key = jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        raise TypeError(f"key must be one PRNG key, such as jax.random.key(0), but is {call.key!r:.80}.")
    if not any(uses.values()):
        return None
    seed = call.seed.converted(_as_seed) if isinstance(call.seed, Column) else _as_seed(call.seed)
    # Under vmap an "rbg" key draws one stream for the whole tile, so every key becomes the default kind.
    words = jax.random.key_data(key)
    return RngStreams(words if len(words) == 2 else words[:2] * np.uint32(3) + words[-2:], seed)


def _as_seed(seed: Any) -> Any:
    if isinstance(seed, jax.core.Tracer):
        return seed.astype(np.uint32)
    whole = as_number("seed", seed, lambda v: (v >= 0) & (v < 2**32) & (v == np.floor(v)), "a whole number below 2**32")
    return whole.astype(np.uint32)
