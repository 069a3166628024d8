"""Installing the daemon as a systemd service."""
