"""The node collectors, their runner, and their latest samples. Start at `node_collector.py` to add one."""
