"""Keeps the hook's thread, file descriptors and built-in modules apart from the trainer's."""
