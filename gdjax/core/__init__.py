"""Tracing and fingerprints, jaxpr evaluation and analysis, weak references, and the partition of parameters."""
