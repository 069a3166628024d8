"""Decisions about processes: which one is a rank, how it exited, and which ones a kill may signal."""
