"""Executes groups of runs, and holds what became of them."""
