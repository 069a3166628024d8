"""Turns a rank's heartbeats and resource usage into timers: when it last made progress, worked or waited."""
