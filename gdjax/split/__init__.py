"""Establishes, from its traced operations, how a loss can be evaluated a chunk of rows at a time."""
