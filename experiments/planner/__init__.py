"""Times candidate layouts on generated losses, and fits the model by which a CPU's plans are chosen."""
