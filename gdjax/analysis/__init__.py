"""Why a descent behaves as it does: curvature, convexity, gradient noise, cost and rates. And how good a fit is."""

from gdjax.analysis import bounds
from gdjax.analysis.advice import Report, report
from gdjax.analysis.chords import Convexity, Witness, convexity
from gdjax.analysis.cost import StepCost, step_cost
from gdjax.analysis.noise import GradientNoise, gradient_noise
from gdjax.analysis.rates import RateFit, fit_rate
from gdjax.analysis.spectrum import Curvature, curvature
from gdjax.analysis.standard_errors import uncertainty
from gdjax.results.uncertainty.report import Uncertainty

__all__ = [
    "Convexity",
    "Curvature",
    "GradientNoise",
    "RateFit",
    "Report",
    "StepCost",
    "Uncertainty",
    "Witness",
    "bounds",
    "convexity",
    "curvature",
    "fit_rate",
    "gradient_noise",
    "report",
    "step_cost",
    "uncertainty",
]
