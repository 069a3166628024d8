"""The logic that makes decisions. It is pure: it does no I/O, and uses no clock, thread or global randomness."""
