"""One run, all pure: its problem, step, stopping, history and result."""
