"""The former names in sums.py."""

from gdjax.rules.prox.sums import Summand as Layer  # noqa: F401
from gdjax.rules.prox.sums import TermSum as Stack  # noqa: F401
from gdjax.rules.prox.sums import scaled_term as amplified  # noqa: F401
