"""Checkpoints and saved tables. No other code knows a file format."""
