"""Losses whose optimum is known, for tests, lessons and benchmarks.

>>> problem = rosenbrock()
>>> float(problem.loss(problem.minimizers[0])) == problem.minimum
True
"""

from gdjax.problems.base import Problem
from gdjax.problems.classic import branin, himmelblau, rosenbrock, six_hump_camel, styblinski_tang
from gdjax.problems.clusters import lennard_jones, thomson
from gdjax.problems.losses import logistic_loss, predict, softmax_loss, squared_error
from gdjax.problems.regression import least_squares, logistic_regression, noisy, regression_data
from gdjax.problems.terrain import absolute, double_well, plateau, quadratic, valley
from gdjax.problems.worst import adam_counterexample, huber_worst_case, nesterov_worst_case, nonsmooth_worst_case

__all__ = [
    "Problem",
    "absolute",
    "adam_counterexample",
    "branin",
    "double_well",
    "himmelblau",
    "huber_worst_case",
    "least_squares",
    "lennard_jones",
    "logistic_loss",
    "logistic_regression",
    "nesterov_worst_case",
    "noisy",
    "nonsmooth_worst_case",
    "plateau",
    "predict",
    "quadratic",
    "regression_data",
    "rosenbrock",
    "six_hump_camel",
    "softmax_loss",
    "squared_error",
    "styblinski_tang",
    "thomson",
    "valley",
]
