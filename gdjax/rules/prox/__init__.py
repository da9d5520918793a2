"""Constraints and penalties, by their proximal maps."""
