"""One run as pure functions: its problem, step, loops, stopping, history and result; and `Job`, a set of such runs."""
