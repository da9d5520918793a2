"""Where and when runs advance: run groups, their stores, the scheduler, workers, hosts and the progress bar."""
