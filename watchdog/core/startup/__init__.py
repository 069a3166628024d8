"""Checks for a job that has not started training: its launchers, its rank numbers and NCCL's network."""
