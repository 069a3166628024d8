"""What follows a verdict: whose fault it was, whether to retry, and how the nodes agree on that."""
