"""A ClearML task on two nodes. Set MESHDOG_KEY in the agents' environment."""

import torch
import torch.distributed as dist
from clearml import Task

import watchdog

task = Task.init(project_name="examples", task_name="meshdog")
task.launch_multi_node(2, queue="gpus", wait=True)
watchdog.init(daemon=True)  # Call this after launch_multi_node(), which sets RANK and MASTER_ADDR.

dist.init_process_group("gloo")
for step in range(1000):
    dist.all_reduce(torch.rand(1))
    watchdog.beat(step)
watchdog.done()
dist.destroy_process_group()
