"""Times gdjax beside what an expert would write by hand."""
