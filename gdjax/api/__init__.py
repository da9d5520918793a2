"""What stands behind `minimize` and `sweep`."""
