"""Measures where the time of each step goes, for as long as the daemon asks for that."""
