"""Saving at one step: what asks for a save, the rounds that agree on it, and this node's ranks' part in them."""
