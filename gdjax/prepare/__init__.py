"""From a call's arguments and axes to checked, traced jobs, and the coordinates of their runs."""
