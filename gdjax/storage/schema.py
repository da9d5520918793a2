"""The names under which gdjax's own classes and fields are stored. They never change, whatever the code calls them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gdjax import rules
from gdjax.compile.plan import Plan
from gdjax.pytree import PyTree, Record
from gdjax.rules import accelerated, adaptive, optax_bridge, prodigy, schedule, stabilizers, svrg
from gdjax.rules.lagrangian import augmented, duals
from gdjax.rules.line_search import backtracking, inverse_hessian
from gdjax.rules.trust_region import model, newton
from gdjax.run import history, objective, outcome, plateau, result, step, stopping
from gdjax.storage.archive import Mismatch

Arrays = dict[str, np.ndarray]  # by their stored names

# For each tag: its class, and the fields that it was first stored with, in the order that they had then.
# If a field is renamed, write "stored=attribute". A new field is not listed, and needs a default.
RECORDS: dict[str, tuple[type, str]] = {
    "Adagrad": (rules.Adagrad, "lr initial_accumulator_value eps"),
    "Adam": (rules.Adam, "lr b1 b2 eps"),
    "AdamW": (rules.AdamW, "lr b1 b2 eps weight_decay"),
    "AMSGrad": (rules.AMSGrad, "lr b1 b2 eps"),
    "Armijo": (rules.Armijo, ""),
    "FastGradient": (rules.FastGradient, "lr restart"),
    "GradientDescent": (rules.GradientDescent, "lr"),
    "LBFGS": (rules.LBFGS, "history"),
    "LevenbergMarquardt": (rules.LevenbergMarquardt, ""),
    "Lion": (rules.Lion, "lr b1 b2 weight_decay"),
    "Momentum": (rules.Momentum, "lr beta"),
    "Muon": (rules.Muon, "lr beta weight_decay eps adam_b1 adam_b2 adam_learning_rate ns_steps"),
    "NAdam": (rules.NAdam, "lr b1 b2 eps"),
    "Nesterov": (rules.Nesterov, "lr beta"),
    "Newton": (rules.Newton, ""),
    "OptaxRule": (optax_bridge.OptaxRule, "numbers factory options"),
    "OptimizedGradient": (rules.OptimizedGradient, "lr steps"),
    "Polyak": (rules.Polyak, "f_min max_lr"),
    "Prodigy": (rules.Prodigy, "lr b1 b2 eps estim_lr0 estim_lr_coef weight_decay"),
    "RMSProp": (rules.RMSProp, "lr decay eps"),
    "SVRG": (rules.SVRG, "lr every"),
    # Wrappers
    "AugmentedLagrangian": (augmented.AugmentedLagrangian, "rule conditions eps"),
    "Averaged": (rules.Averaged, "rule after decay"),
    "Clipped": (rules.Clipped, "rule max_norm"),
    "Constrained": (rules.Constrained, "rule term only"),
    "Frozen": (rules.Frozen, "rule mask"),
    "Grouped": (rules.Grouped, "rules labels"),
    "Penalized": (rules.Penalized, "rule term only"),
    # Constraints and penalties
    "AtLeast": (rules.AtLeast, "function limit"),
    "AtMost": (rules.AtMost, "function limit"),
    "Equal": (rules.Equal, "function limit"),
    "Ball": (rules.Ball, "radius axis"),
    "Box": (rules.Box, "lo hi"),
    "ElasticNet": (rules.ElasticNet, "weight l1_ratio"),
    "GroupLasso": (rules.GroupLasso, "weight axis groups"),
    "L1": (rules.L1, "weight"),
    "L2": (rules.L2, "weight"),
    "Orthogonal": (rules.Orthogonal, ""),
    "Projection": (rules.Projection, "function"),
    "Proximal": (rules.Proximal, "weight penalty function"),
    "Simplex": (rules.Simplex, "total axis"),
    "Sphere": (rules.Sphere, "radius axis"),
    # Schedules
    "ExponentialDecay": (rules.ExponentialDecay, "lr factor every"),
    "FunctionSchedule": (schedule.FunctionSchedule, "function"),
    "InverseSqrt": (rules.InverseSqrt, "lr timescale"),
    "InverseTime": (rules.InverseTime, "lr timescale"),
    "ReduceOnPlateau": (plateau.ReduceOnPlateau, "lr factor patience min_delta cooldown min_lr metric"),
    "Reduced": (plateau.Reduced, "lr factor patience min_delta cooldown min_lr metric scale"),
    "Reducing": (plateau.Reducing, "rule"),
    "Silver": (rules.Silver, "lr"),
    "Warmup": (rules.Warmup, "lr steps"),
    "WarmupCosine": (rules.WarmupCosine, "lr steps warmup end"),
    # Losses
    "SumOfSquares": (objective.SumOfSquares, "residuals"),
    # Criteria
    "GradNorm": (stopping.GradNorm, "tol"),
    "LossBelow": (stopping.LossBelow, "value"),
    "Plateau": (stopping.Plateau, "patience min_delta metric"),
    "Stationary": (stopping.Stationary, ""),
    "StepSize": (stopping.StepSize, "tol"),
    "TimeLimit": (stopping.TimeLimit, "seconds"),
    # The states of rules
    "Augmented": (augmented.Augmented, "inner duals anchor"),
    "Duals": (duals.Duals, "unit multipliers weights lowerings last recent slack least quiet stalls restoring"),
    "Average": (stabilizers.Average, "inner point mean"),
    "Curvature": (inverse_hessian.Curvature, "s y rho diagonal head"),
    "Estimate": (prodigy.Estimate, "origin mean square drift progress distance"),
    "Moments": (adaptive.Moments, "mean square"),
    "PeakMoments": (adaptive.PeakMoments, "mean square peak"),
    "Reductions": (plateau.Reductions, "inner plateaus"),
    "QuadraticModel": (model.QuadraticModel, "scale basis upper slope"),
    "Region": (newton.Region, "model radius damping s y"),
    "Search": (backtracking.Search, "point value grad trial length streak mark doubt model"),
    "Sequences": (accelerated.Sequences, "landed ahead theta"),
    "Snapshot": (svrg.Snapshot, "point grad"),
    "State": (rules.State, "count memory residual"),
    "Waiting": (plateau.Waiting, "scale best waited cooldown"),
    # Runs
    "Best": (step.Best, "x cost step"),
    "Outcome": (outcome.Outcome, "x status values kept_step"),
    "Result": (result.Result, "params loss grad_norm steps status aux val_loss metrics state history remarks"),
    "Run": (
        step.RunState,
        "x riders=buffers memory grad value point loss sizes first_loss steps status watch=stop_state best "
        "tally=loss_sum",
    ),
    "Spacing": (history.Spacing, "stride density"),
}
PLAN_VERSION = 1  # raise it if a field of `Plan` changes its meaning
PORTABLE_PLAN = ("backend", "width", "axis", "shares")  # the fields that mean the same in every version


def tag_of(node: Any) -> str | None:
    return next((tag for tag, (cls, _) in RECORDS.items() if cls is type(node)), None)


def attributes(tag: str) -> dict[str, str]:
    """The attribute for each stored name that is listed."""
    pairs = (entry.partition("=") for entry in RECORDS[tag][1].split())
    return {stored: attribute or stored for stored, _, attribute in pairs}


def fields_of(node: Any) -> dict[str, Any]:
    """A record's or named tuple's fields by their stored names, with the listed ones first and in order."""
    names = getattr(node, "_fields", None) or [field.name for field in dataclasses.fields(node)]
    values = {name: getattr(node, name) for name in names}
    listed = attributes(tag) if (tag := tag_of(node)) else {}
    return {stored: values.pop(attribute) for stored, attribute in listed.items()} | values


def defaults_of(cls: Any) -> dict[str, Any]:
    if issubclass(cls, tuple):
        return dict(getattr(cls, "_field_defaults", {}))
    return {f.name: f.default for f in dataclasses.fields(cls) if f.default is not dataclasses.MISSING}


def defining_fields(node: Any) -> dict[str, Any]:
    """`fields_of`, less the unlisted ones that are at their defaults, so that a new option changes no digest."""
    tag, defaults = tag_of(node), defaults_of(type(node))
    added = {name: default for name, default in defaults.items() if tag and name not in attributes(tag).values()}

    def is_default(name: str, value: Any) -> bool:
        return name in added and (value is None or isinstance(value, int | float | str)) and value == added[name]

    return {name: value for name, value in fields_of(node).items() if not is_default(name, value)}


def record_from(tag: str, fields: dict[str, Any]) -> Any:
    """The inverse of `fields_of`."""
    record = None
    if tag in RECORDS:
        record = rebuilt(RECORDS[tag][0], {attributes(tag).get(name, name): value for name, value in fields.items()})
    if record is None:
        raise Mismatch(f"This gdjax knows no {tag} with the fields {', '.join(fields)}. Upgrade gdjax.")
    return record


def rebuilt(cls: Any, fields: dict[str, Any]) -> Any:
    """A record or a named tuple with these attributes, which may lack those that have defaults; or else None."""
    if issubclass(cls, Record):
        fields = defaults_of(cls) | fields
        if set(fields) == {field.name for field in dataclasses.fields(cls)}:
            return object.__new__(cls).replace(**fields)
    elif issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        fields = defaults_of(cls) | fields
        if set(fields) == set(order := getattr(cls, "_fields", ())):
            return tuple.__new__(cls, map(fields.__getitem__, order))
    return None


def is_leaf(node: Any) -> bool:
    return node is None or jax.tree_util.all_leaves([node])


def branches(node: Any) -> tuple[list[Any], list[Any], Any]:
    """One level of a pytree: the children's keys, the children, and what joins them again."""
    seen = iter([False])  # the node itself comes first
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(seen, True))
    keys = [next((getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)), str(k)) for (k,), _ in pairs]
    return keys, [child for _, child in pairs], treedef


def named_leaves(tree: PyTree, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its stored path, such as `run.memory.mean['w']`. Listed fields come in their listed order."""
    if tag_of(tree):
        for name, child in fields_of(tree).items():
            yield from named_leaves(child, f"{path}.{name}")
    elif not is_leaf(tree):
        for key, child in zip(*branches(tree)[:2]):
            yield from named_leaves(child, f"{path}[{key!r}]")
    elif tree is not None:
        yield path, tree


def stored_plan(plan: Plan) -> dict[str, Any]:
    return {"version": PLAN_VERSION, "fields": dataclasses.asdict(plan)}


def plan_from(stored: dict[str, Any]) -> Plan:
    """A field that the file does not give takes its default, or else None."""
    understood = stored["fields"] if stored["version"] == PLAN_VERSION else PORTABLE_PLAN
    fields = defaults_of(Plan) | {name: stored["fields"][name] for name in understood}
    values: dict[str, Any] = {field.name: fields.get(field.name) for field in dataclasses.fields(Plan)}
    return Plan(**values)
