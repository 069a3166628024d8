"""Reads the state of `torch.distributed`: process groups, and their collectives from the Flight Recorder."""
