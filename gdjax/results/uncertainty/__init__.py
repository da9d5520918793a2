"""Standard errors and confidence intervals of fitted parameters."""
