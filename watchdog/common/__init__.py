"""What the hook, the daemon and the commands share. It uses only the standard library."""
