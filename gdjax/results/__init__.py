"""Executes run groups, and holds their results: `Runs`, its summary, frames, minima, reruns and saving."""
