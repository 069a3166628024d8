"""Takes the readings by which daemons check that a job trains rightly. `common/check_protocol.py` has the terms.

The training thread starts each reading, and never waits for a GPU. The hook's thread finishes and sends it.
"""
