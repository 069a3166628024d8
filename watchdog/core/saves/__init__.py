"""The decisions about saving at one step: how a round goes on, when a time limit needs a save, and what to report."""
