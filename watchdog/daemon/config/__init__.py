"""The daemon's settings: where they come from, how they are parsed, and how they are reloaded."""
