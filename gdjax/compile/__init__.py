"""From traced functions to executables."""
