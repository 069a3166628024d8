"""A Flyte task on two nodes. Its pods share no home folder, so meshdog's key comes from a secret."""

import torch
import torch.distributed as dist
from flytekit import Secret, task
from flytekitplugins.kfpytorch import Elastic

import watchdog


@task(
    task_config=Elastic(nnodes=2, nproc_per_node=8, max_restarts=0),
    secret_requests=[Secret(group="meshdog", key="key", env_var="MESHDOG_KEY")],
    retries=2,
)
def train(steps: int) -> None:
    watchdog.init(daemon=True)
    dist.init_process_group("gloo")
    for step in range(steps):
        dist.all_reduce(loss := torch.rand(1))
        if loss.isnan():
            watchdog.abort("the loss is NaN", restart=False)  # With restart=False, Flyte does not retry the task.
        watchdog.beat(step)
    watchdog.done()
    dist.destroy_process_group()
