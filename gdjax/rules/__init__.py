"""Update rules, line searches, schedules, wrappers, constraints and penalties, and the bridge to optax."""

from gdjax.rules import line_search
from gdjax.rules.accelerated import FastGradient, OptimizedGradient
from gdjax.rules.adaptive import Adagrad, Adam, AdamW, AMSGrad, Lion, NAdam, RMSProp
from gdjax.rules.base import Evaluation, Objective, PlainRule, Rule, State, Tick, Traits
from gdjax.rules.classic import GradientDescent, Momentum, Nesterov
from gdjax.rules.elementwise import ElementwiseRule
from gdjax.rules.grouping import Frozen, Grouped
from gdjax.rules.lagrangian.conditions import AtLeast, AtMost, Equal
from gdjax.rules.line_search import *  # noqa: F403
from gdjax.rules.muon import Muon
from gdjax.rules.optax_bridge import from_optax, to_optax
from gdjax.rules.prodigy import Prodigy
from gdjax.rules.prox.block_sets import Ball, Simplex, Sphere
from gdjax.rules.prox.constraints import Box, Projection
from gdjax.rules.prox.orthogonal import Orthogonal
from gdjax.rules.prox.penalties import L1, L2, ElasticNet, GroupLasso, Proximal
from gdjax.rules.prox.term import Term
from gdjax.rules.prox.wrappers import Constrained, Penalized
from gdjax.rules.schedule import Schedule, rate
from gdjax.rules.schedules import Curve, ExponentialDecay, InverseSqrt, InverseTime, Silver, Warmup, WarmupCosine
from gdjax.rules.stabilizers import Averaged, Clipped
from gdjax.rules.svrg import SVRG
from gdjax.rules.trust_region import LevenbergMarquardt, Newton
from gdjax.rules.wrapper import Wrapper

__all__ = [
    "AMSGrad",
    "Adagrad",
    "Adam",
    "AdamW",
    "AtLeast",
    "AtMost",
    "Averaged",
    "Ball",
    "Box",
    "Clipped",
    "Constrained",
    "Curve",
    "ElasticNet",
    "ElementwiseRule",
    "Evaluation",
    "Equal",
    "ExponentialDecay",
    "FastGradient",
    "Frozen",
    "GradientDescent",
    "GroupLasso",
    "Grouped",
    "InverseSqrt",
    "InverseTime",
    "L1",
    "L2",
    "LevenbergMarquardt",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Nesterov",
    "Newton",
    "Objective",
    "OptimizedGradient",
    "Orthogonal",
    "Penalized",
    "PlainRule",
    "Prodigy",
    "Projection",
    "Proximal",
    "RMSProp",
    "Rule",
    "SVRG",
    "Schedule",
    "Silver",
    "Simplex",
    "Sphere",
    "State",
    "Term",
    "Tick",
    "Traits",
    "Warmup",
    "WarmupCosine",
    "Wrapper",
    "from_optax",
    "rate",
    "to_optax",
]
__all__ += line_search.__all__
