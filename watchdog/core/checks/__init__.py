"""Decides whether a job that runs is training wrongly. `common/check_protocol.py` has the terms."""
