"""Data: turning what users hold into arrays, and drawing batches from them."""
