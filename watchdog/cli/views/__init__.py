"""Formats the daemon's answers for a terminal."""
