"""Reads the stacks of the trainer's threads, and works out from them what each thread is doing."""
