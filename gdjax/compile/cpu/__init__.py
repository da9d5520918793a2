"""Rewrites and compiler settings that are particular to a CPU."""
