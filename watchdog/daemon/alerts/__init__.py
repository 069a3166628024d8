"""Telling people and programs of incidents: once for the whole mesh, and never in the way of a kill."""
