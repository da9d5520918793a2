"""Hyperparameter search: samplers of settings, their ranking, and successive halving."""
