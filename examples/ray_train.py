"""Ray Train with 16 workers. Run it with MESHDOG_KEY set."""

import os

import ray
import torch
import torch.distributed as dist
from ray.train import ScalingConfig
from ray.train.torch import TorchTrainer

import watchdog


def train() -> None:
    watchdog.init(daemon=True)
    for step in range(1000):
        dist.all_reduce(torch.rand(1))
        watchdog.beat(step)
    watchdog.done()  # Ray kills the worker afterwards. Without this call, that would look like a crash.


ray.init(runtime_env={"env_vars": {"MESHDOG_KEY": os.environ["MESHDOG_KEY"]}})
TorchTrainer(train, scaling_config=ScalingConfig(num_workers=16)).fit()
