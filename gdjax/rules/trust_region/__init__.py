"""Second-order rules, which minimize a quadratic model within a trust region: Newton and Levenberg-Marquardt."""

from gdjax.rules.trust_region.newton import LevenbergMarquardt, Newton

__all__ = ["LevenbergMarquardt", "Newton"]
