"""The keywords of `minimize` and `sweep`, checked and gathered into small records."""

from __future__ import annotations

import dataclasses
import inspect
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from gdjax.compile.planning import Pinned, pinned_fields
from gdjax.data.arrays import checked_data
from gdjax.data.batches import Batches
from gdjax.data.chunks import rows_of
from gdjax.data.sampling import SAMPLINGS, Sampler
from gdjax.data.source import Source
from gdjax.engine.observers import Observer, observers_of
from gdjax.prepare.constraints import Constraints, with_sets
from gdjax.pytree import Column, PyTree, as_count, as_number, is_key, one_run
from gdjax.rules import LBFGS, LevenbergMarquardt
from gdjax.rules.base import Rule, State
from gdjax.rules.optax_bridge import as_rule
from gdjax.rules.schedule import with_budget
from gdjax.rules.selection import is_function
from gdjax.rules.wrapper import innermost_name
from gdjax.run.history import LAST_STEP
from gdjax.run.metrics import MEASURED, RESERVED, Minimize, ranking_metric
from gdjax.run.objective import Accumulation, SumOfSquares
from gdjax.run.plateau import Reducing, with_reductions
from gdjax.run.problem import RngStreams
from gdjax.run.stopping import Criterion, Stationary, TimeLimit
from gdjax.storage.checkpoint import Checkpoint

# What to solve, as the user wrote it: an `Axis` may stand anywhere in it. A saved table holds these.
Keywords: TypeAlias = dict[str, Any]

# Their order is that of a table's axes.
KEYWORDS = (
    *("loss", "start", "rule", "args", "eval_args"),
    *("data", "val_data", "batch_size", "sampling", "chunk_size", "reduction"),
    *("steps", "epochs", "stop", "constraints", "check_every"),
    *("metrics", "keep", "record_every", "record_params"),
    *("has_aux", "has_key", "model_state", "accumulate", "skip_nonfinite", "drop_last", "grad", "record_aux"),
    *("state", "key", "seed", "search"),
)
DEFAULT_STEPS = 10_000


def keywords_of(arguments: Mapping[str, Any]) -> Keywords:
    return {name: arguments.get(name) for name in KEYWORDS}


def with_wrapped_functions(given: Keywords, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Keywords:
    """The keywords with the user's loss and metrics wrapped, each inside whatever marks its kind."""

    def wrapped(function: Any) -> Any:
        if isinstance(function, Minimize):
            return type(function)(wrap(function.function))
        return SumOfSquares(wrap(function.residuals)) if isinstance(function, SumOfSquares) else wrap(function)

    metrics = given["metrics"] and {name: wrapped(metric) for name, metric in given["metrics"].items()}
    return given | {"loss": wrapped(given["loss"]), "metrics": metrics}


class LossOptions(NamedTuple):
    """The loss, and how to call it."""

    function: Callable[..., Any]
    args: Mapping[str, Any]
    eval_args: Mapping[str, Any]
    reduction: str
    has_aux: bool
    has_key: bool
    forward: bool  # whether gradients are taken in forward mode

    @classmethod
    def of(cls, given: Keywords) -> LossOptions:
        if not callable(given["loss"]):
            raise TypeError(f"The first argument must be the loss, a function, but is {given['loss']!r:.80}.")
        for name in ("args", "eval_args"):
            if not isinstance(given[name], Mapping | None):
                raise TypeError(f"{name} must be a dict of keyword arguments, but is {given[name]!r:.80}.")
        if given["has_key"] and "key" in (given["args"] or {}):
            raise ValueError("has_key=True passes key= to the loss, so args cannot hold a 'key' too.")
        reduction = one_of("reduction", given["reduction"], ("mean", "sum"))
        return cls(
            function=given["loss"],
            args=given["args"] or {},
            eval_args=given["eval_args"] or {},
            reduction="sum" if isinstance(given["loss"], SumOfSquares) else reduction,
            has_aux=bool(given["has_aux"]),
            has_key=bool(given["has_key"]),
            forward=one_of("grad", given["grad"] or "reverse", ("reverse", "forward")) == "forward",
        )


class DataOptions(NamedTuple):
    """The data as checked arrays, and how steps take it."""

    data: PyTree  # a few rows of it, if it is streamed
    val_data: PyTree
    length: int | None  # in rows
    source: Source | None  # if it is streamed
    batch_size: int | None
    chunk_size: int | None
    sampler: Sampler | None  # None if every step uses all the rows
    accumulation: Accumulation | None
    skip_nonfinite: int

    @classmethod
    def of(cls, given: Keywords) -> DataOptions:
        source = given["data"] if isinstance(given["data"], Source) else None
        given = given if source is None else _as_streamed(given, source)
        data, val_data, length = checked_data(given["data"], given["val_data"])
        length = length if source is None else source.rows
        val_data = checked_data(given["val_data"], None)[0] if data is None else val_data
        sampling, size = one_of("sampling", given["sampling"], SAMPLINGS), _count(given, "batch_size")
        for name in ("batch_size", "epochs", "chunk_size"):
            if length is None and given[name] is not None:
                raise ValueError(f"{name} needs data. Pass data=, and a loss that takes (params, batch).")
        batches, skips = _count(given, "accumulate") or 1, _count(given, "skip_nonfinite", 0) or 0
        if size is None and not given["has_key"] and (batches > 1 or skips):
            name = "skip_nonfinite" if skips else "accumulate"
            raise ValueError(f"{name} needs batches that differ, from batch_size or has_key=True.")
        sampler, accumulation = None, Accumulation(batches, None)
        if length and size and (size < length or (size == length and sampling == "replacement")):
            sampler = Sampler(length, size, sampling, bool(given["drop_last"]))
            if sampling != "replacement":  # an update takes no more than an epoch
                batches = min(batches, sampler.steps_per_epoch)
            rows = batches * size if sampling == "replacement" else min(batches * size, length)
            sampler, accumulation = dataclasses.replace(sampler, batch_size=rows), Accumulation(batches, size)
        elif not given["has_key"]:  # every batch is all the data
            batches, skips = 1, 0
        chunk_size = _count(given, "chunk_size")
        return cls(
            data, val_data, length, source, size, chunk_size, sampler, accumulation if batches > 1 else None, skips
        )

    @property
    def val_length(self) -> int | None:
        return None if self.val_data is None else rows_of(one_run(self.val_data))

    @property
    def step_sizes(self) -> list[int]:
        """The numbers of rows in the batches of a step."""
        sizes = [self.length]
        if self.sampler and self.batch_size:
            sizes = [self.batch_size, (self.sampler.short_size or self.sampler.batch_size) % self.batch_size]
        return [size for size in sizes if size]

    @property
    def shuffles(self) -> bool:
        return self.sampler is not None and self.sampler.sampling != "ordered"


class StartOptions(NamedTuple):
    """Where a run begins."""

    params: PyTree  # or a function from a key to them
    model_state: PyTree  # likewise
    state: State | None
    rngs: RngStreams | None  # None if nothing is random

    @classmethod
    def of(cls, given: Keywords, data: DataOptions) -> StartOptions:
        if not isinstance(given["state"], State | None):
            raise TypeError(f"state must be a result's .state, or come from rule.init, but is {given['state']!r:.80}.")
        uses = {
            "A start function": is_function(given["start"]),
            "A model_state function": is_function(given["model_state"]),
            "The batch order": data.shuffles,
            "has_key=True": given["has_key"],
            "The search": given["search"] is not None,
        }
        random = next((name for name, used in uses.items() if used), None)
        if given["key"] is None and random:
            raise ValueError(f"{random} is random, so a key is needed. Pass key=jax.random.key(0).")
        words = None if given["key"] is None else key_words("key", given["key"])
        rngs = _rng_streams(words, given["seed"]) if random else None
        return cls(given["start"], given["model_state"], given["state"], rngs)

    @property
    def offset(self) -> Array | np.int32:
        """The updates made before this call."""
        count = 0 if self.state is None or self.state.count is None else self.state.count
        return count if isinstance(count, jax.core.Tracer) else np.int32(count)


class Stopping(NamedTuple):
    """What ends a run."""

    steps: int | None  # the budget, if one was given
    criteria: tuple[Criterion, ...]  # those that a run applies itself
    seconds: float  # the time limit of the whole call
    check_every: int | None
    default: bool  # whether `stop` was left out

    @classmethod
    def of(cls, given: Keywords, sampler: Sampler | None) -> Stopping:
        steps, epochs, stop = _count(given, "steps", 0), given["epochs"], given["stop"]
        if steps is not None and epochs is not None:
            raise ValueError(f"Give steps or epochs, not both: steps is {steps} and epochs is {epochs}.")
        if epochs is not None:
            epochs = as_number("epochs", epochs, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")
            steps = math.ceil(epochs * (sampler.steps_per_epoch if sampler else 1) - 1e-9)
        if stop is None:
            stop = () if sampler or given["has_key"] else Stationary()
        criteria = tuple(stop) if isinstance(stop, tuple | list) else (stop,)
        for criterion in criteria:
            if not isinstance(criterion, Criterion):
                raise TypeError(
                    f"stop takes a criterion such as gd.GradNorm(1e-6), or a tuple of them, but got {criterion!r:.80}."
                )
        seconds = min((c.seconds for c in criteria if isinstance(c, TimeLimit)), default=math.inf)
        own = tuple(c for c in criteria if not isinstance(c, TimeLimit))
        return cls(steps, own, seconds, _count(given, "check_every"), given["stop"] is None)


class Reporting(NamedTuple):
    """What is measured, kept and recorded."""

    metrics: dict[str, Callable[..., Any]]
    signs: dict[str, int]  # of each reported value: 1 if lower is better, -1 if higher, 0 if it cannot rank
    keep: str | None  # the metric whose best point is kept; None keeps the last
    record_every: int | None
    record_params: bool
    record_aux: bool

    @classmethod
    def of(cls, given: Keywords) -> Reporting:
        if not isinstance(given["metrics"], Mapping | None):
            raise TypeError(f"metrics must be a dict from name to function, but is {given['metrics']!r:.80}.")
        metrics, signs = {}, {"loss": 1} | ({"val_loss": 1} if _has_val_loss(given) else {})
        for name, metric in (given["metrics"] or {}).items():
            if not isinstance(name, str) or name in RESERVED:
                raise ValueError(f"A metric cannot be named {name!r}. Use any text but {', '.join(RESERVED)}.")
            metrics[name], signs[name] = (metric.function, metric.sign) if isinstance(metric, Minimize) else (metric, 0)
            if not callable(metrics[name]):
                raise TypeError(f"The metric {name!r} must be a function, but is {metrics[name]!r:.80}.")
        keep = one_of("keep", given["keep"], ("last", "best", *signs))
        kept = None if keep == "last" else ranking_metric(None if keep == "best" else keep, signs)
        if given["search"] is not None:  # it keeps a history of its own, with the parameters
            if given["record_every"] is not None:
                raise ValueError("BasinHopping records a point for each descent, so leave out record_every.")
            given = given | {"record_every": 0, "record_params": False}
        record_every = _count(given, "record_every", 0)
        for name in ("record_params", "record_aux"):
            if given[name] and record_every == 0:
                raise ValueError(f"{name}=True needs a history, and record_every=0 keeps none.")
        if given["record_aux"] and not given["has_aux"]:
            raise ValueError("record_aux=True needs a loss that returns aux, and has_aux=True.")
        return cls(metrics, signs, kept, record_every, bool(given["record_params"]), bool(given["record_aux"]))

    @property
    def recorded(self) -> tuple[str, ...]:
        """The names in the history."""
        asked = {"params": self.record_params, "aux": self.record_aux}
        names = ("loss", "grad_norm", *list(self.signs)[1:], *filter(asked.get, asked))
        return () if self.record_every == 0 else names


class Call(NamedTuple):
    """What to solve, checked. It holds no `Axis`: a value that differs between its runs is a `Column`."""

    loss: LossOptions
    start: StartOptions
    rule: Rule
    rows: DataOptions
    stopping: Stopping
    reporting: Reporting
    constraints: Constraints | None = None

    @classmethod
    def of(cls, given: Keywords) -> Call:
        loss, rows = LossOptions.of(given), DataOptions.of(given)
        rule, stopping = _rule_of(given["rule"], loss, rows), Stopping.of(given, rows.sampler)
        constraints = None
        if given["constraints"]:
            rule, constraints = with_sets(rule, given["constraints"], given["keep"])
        start, reporting = StartOptions.of(given, rows), Reporting.of(given)
        call = cls(loss, start, with_reductions(rule), rows, stopping, reporting, constraints)
        return call._replace(rule=with_budget(call.rule, call.start.offset + call.budget))

    @property
    def budget(self) -> int:
        """In steps."""
        built_for, budget = self.rule.traits.budget, self.stopping.steps
        if built_for is not None and not isinstance(built_for, jax.core.Tracer):
            most = int(np.max(built_for.values if isinstance(built_for, Column) else built_for))
            if budget is not None and budget > most:
                name = innermost_name(self.rule)
                raise ValueError(f"{name} was built for {most:,} steps, but the budget is {budget:,}.")
            budget = most if budget is None else budget
        budget = DEFAULT_STEPS if budget is None else budget
        made = 0 if isinstance(offset := self.start.offset, jax.core.Tracer) else int(offset)
        if made + budget > LAST_STEP:
            raise ValueError(f"The budget is {made + budget:,} steps, and the limit is {LAST_STEP:,}.")
        return budget

    @property
    def needs(self) -> frozenset[str]:
        """What the criteria, `keep` and a `ReduceOnPlateau` read at a check."""
        names = [name for criterion in self.stopping.criteria for name in criterion.needs] + [self.reporting.keep]
        names += self.rule.needs if isinstance(self.rule, Reducing) else ()
        signs = self.reporting.signs
        return frozenset(n if n in MEASURED and n != "val_loss" else ranking_metric(n, signs) for n in names if n)

    @property
    def check_every(self) -> int:
        """Steps between checks. They are spread out when each costs a pass that the step does not make."""
        if not (self.stopping.criteria or self.needs):
            return 1
        if self.stopping.check_every:
            return self.stopping.check_every
        if self.rows.sampler:
            return self.rows.sampler.steps_per_epoch
        return 100 if self.loss.has_key else 10 if self.rule.traits.looks_ahead else 1


class Execution(NamedTuple):
    """Where and how to run. Only the plan and the kind of device can change a result, and only by rounding."""

    devices: tuple[jax.Device, ...] | None
    pinned: Pinned
    progress: bool | None
    observers: list[Observer]
    checkpoint: Checkpoint | None
    started: float

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Execution:
        checkpoint = arguments.get("checkpoint")
        return cls(
            devices=_as_devices(arguments.get("devices")),
            pinned=pinned_fields(arguments.get("plan"), arguments.get("width")),
            progress=arguments.get("progress"),
            observers=[] if arguments.get("callback") is None else observers_of(arguments["callback"]),
            checkpoint=checkpoint if isinstance(checkpoint, Checkpoint | None) else Checkpoint(checkpoint),
            started=time.monotonic(),
        )


def local_devices() -> tuple[jax.Device, ...]:
    """All of this process's devices, unless the user has chosen a default one."""
    chosen = jax.default_device.value
    return (chosen,) if isinstance(chosen, jax.Device) else tuple(jax.local_devices(backend=chosen))


def one_of(name: str, value: Any, allowed: tuple[str | None, ...]) -> Any:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but is {value!r:.80}.")
    return value


def key_words(name: str, key: Any) -> Array:
    """The words of one PRNG key, typed or old-style."""
    if is_key(key) and not key.shape:
        return jax.random.key_data(key)
    if not is_key(key) and getattr(key, "dtype", None) == np.uint32 and np.ndim(key) == 1:
        return jax.random.key_data(jax.random.wrap_key_data(key))
    raise TypeError(f"{name} must be one PRNG key, such as jax.random.key(0), but is {key!r:.80}.")


def _count(given: Mapping[str, Any], name: str, least: int = 1) -> int | None:
    return None if (value := given.get(name)) is None else as_count(name, value, least)


def _as_streamed(given: Keywords, source: Source) -> Keywords:
    """The keywords with a few of the source's rows as the data, which is enough to trace and check the loss."""
    if given["metrics"] and given["val_data"] is None:
        raise ValueError("Metrics see all their rows at once, so with streamed data they need val_data.")
    if isinstance(source, Batches):
        if not {given["batch_size"], given["chunk_size"]} <= {None, source.batch_size}:
            raise ValueError(
                f"data yields its own batches of {source.batch_size}. Leave out batch_size and chunk_size."
            )
        return given | {"data": source.sample, "batch_size": source.batch_size, "sampling": "ordered"}
    if given["batch_size"] is None and given["chunk_size"] is None:
        raise ValueError("A full batch is never split unasked, so streamed data needs batch_size or chunk_size.")
    return given | {"data": source.sample}


def _has_val_loss(given: Keywords) -> bool:
    """Without `data`, there is one only if the loss has a place for a batch. In training that holds None."""
    if given["val_data"] is None or given["data"] is not None:
        return given["val_data"] is not None
    loss = given["loss"].residuals if isinstance(given["loss"], SumOfSquares) else given["loss"]
    keywords = dict.fromkeys([*(given["args"] or {}), *(["key"] if given["has_key"] else [])])
    try:
        inspect.signature(loss).bind_partial(*[None] * (2 if given["model_state"] is None else 3), **keywords)
    except TypeError:
        if given["metrics"]:
            return False
        raise ValueError("val_data needs data, a loss that can take a batch, or metrics that do.") from None
    return True


def _rule_of(given: Any, loss: LossOptions, rows: DataOptions) -> Rule:
    noise = "batch_size" if rows.batch_size else "has_key=True"
    if given is None and (rows.batch_size or loss.has_key):
        raise ValueError(f"With {noise} a rule must be named, such as gd.Adam(1e-3): the default needs an exact loss.")
    has_residuals = isinstance(loss.function, SumOfSquares) and rows.source is None  # a stream gives only totals
    rule = as_rule(given) if given is not None else LevenbergMarquardt() if has_residuals else LBFGS()
    if (rows.sampler or loss.has_key) and rule.traits.searches:
        raise ValueError(
            f"{innermost_name(rule)} compares losses along a line, and with {noise} each step sees another loss. "
            "Use the full batch without noise, or a rule such as Adam, Momentum or Prodigy."
        )
    return rule


def _rng_streams(words: Any, seed: Any) -> RngStreams:
    seed = seed.converted(_as_seed) if isinstance(seed, Column) else _as_seed(seed)
    # Under vmap an "rbg" key draws one stream for the whole tile, so every key becomes the default kind.
    return RngStreams(words if len(words) == 2 else words[:2] * np.uint32(3) + words[-2:], seed)


def _as_seed(seed: Any) -> Any:
    if isinstance(seed, jax.core.Tracer):
        return seed.astype(np.uint32)
    whole = as_number("seed", seed, lambda v: (v >= 0) & (v < 2**32) & (v == np.floor(v)), "a whole number below 2**32")
    return whole.astype(np.uint32)


def _as_devices(devices: Any) -> tuple[jax.Device, ...] | None:
    if devices is None:
        return None
    listed = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be a device or a list of them, as from jax.devices(), but is {devices!r:.80}.")
    if len(set(listed)) < len(listed) or any(device.process_index != jax.process_index() for device in listed):
        raise ValueError(f"devices must be distinct devices of this process, but is {devices!r:.200}.")
    return listed
