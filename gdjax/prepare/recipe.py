"""Moved to `compile.mapping`."""

from gdjax.compile.mapping import at_rows as at_rows
