"""What people and tools can ask the daemon: commands, HTTP routes and the status page."""
