"""The daemon's interface for people and tools: commands, HTTP routes and the status page."""
