"""From a job's shapes to executables: signatures, cost estimates, plans, stages, programs and their cache."""
