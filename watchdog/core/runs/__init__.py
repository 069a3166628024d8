"""The record of each run of a job, and the report that accounts for its time."""
