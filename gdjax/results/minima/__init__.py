"""Groups finished runs into distinct minima."""
