"""Update rules, schedules and wrappers."""

from gdjax.rules.adaptive import Adam, RMSProp
from gdjax.rules.base import Rule, State, Tick, Traits
from gdjax.rules.classic import GradientDescent, Momentum, Nesterov
from gdjax.rules.elementwise import ElementwiseRule
from gdjax.rules.schedule import Schedule, rate

__all__ = [
    "Adam",
    "ElementwiseRule",
    "GradientDescent",
    "Momentum",
    "Nesterov",
    "RMSProp",
    "Rule",
    "Schedule",
    "State",
    "Tick",
    "Traits",
    "rate",
]
