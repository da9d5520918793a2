"""`minimize` and `sweep`, with their keyword checks, the placement of a lone run, and `minimize` under a trace."""
