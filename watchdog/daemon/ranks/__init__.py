"""One watched process: its hook, its resource usage, its GPUs and its exit."""
