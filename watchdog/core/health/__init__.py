"""Finds hardware faults in the collectors' samples, and decides which ranks and jobs they affect."""
