"""Incidents, in memory and on disk."""
