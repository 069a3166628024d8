"""Has the hooks time their steps now and then, to find out why a job is slower than it could be."""
