"""`minimize` and `sweep`: their arguments, axes and tables of results."""
