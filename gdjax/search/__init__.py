"""Which settings to try, and which to go on with."""
