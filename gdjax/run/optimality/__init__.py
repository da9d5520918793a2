"""The second-order test that decides whether a run has reached a local minimum."""
