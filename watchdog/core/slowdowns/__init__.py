"""Finds out why steps are slow, from the times that each rank measures for its own steps."""
