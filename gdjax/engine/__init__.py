"""Where and when runs advance: the plan, tiles, the scheduler, progress and checkpoints."""
