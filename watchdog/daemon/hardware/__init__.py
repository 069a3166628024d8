"""Runs the node's collectors, and keeps their latest samples."""
