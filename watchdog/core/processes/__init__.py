"""Decisions about processes: which is a rank, how it exited, which to signal, and when to end a launcher."""
