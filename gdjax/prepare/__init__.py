"""From a call's arguments and axes to checked, traced groups of runs."""
