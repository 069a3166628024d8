"""Compares the ranks' readings across nodes, and raises `diverged`, `same_data` and `nonfinite`."""
