"""Each classical claim about gradient descent, measured with gdjax's public API."""
