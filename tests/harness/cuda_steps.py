"""Training steps on NCCL, which scripts get from `trainer`. Each ends by waiting for the GPU, as logging a loss does.

`reduce_step`, `send_step` and `batch_step` are steps. The others build a model, on every rank, and return its step.
"""

import torch
import torch.distributed as dist
from cuda_helpers import gpu_work, vector
from torch import nn

__all__ = ["batch_step", "ddp_step", "model_step", "reduce_step", "send_step"]

STEP_S = 0.05


def reduce_step(group=None):
    loss = vector(1)
    gpu_work(STEP_S)
    dist.all_reduce(loss, group=group)
    loss.item()


def send_step():
    """A pipeline stage with plain sends and receives, and no collective."""
    rank = dist.get_rank()
    gpu_work(STEP_S)
    if rank > 0:
        dist.recv(vector(), rank - 1)
    if rank < dist.get_world_size() - 1:
        dist.send(vector(), rank + 1)
    torch.cuda.synchronize()


def batch_step():
    """A pipeline stage in Megatron's manner: batched sends and receives, then a collective on the same group."""
    rank, batch = dist.get_rank(), []
    if rank > 0:
        batch.append(dist.P2POp(dist.irecv, vector(), rank - 1))
    if rank < dist.get_world_size() - 1:
        batch.append(dist.P2POp(dist.isend, vector(), rank + 1))
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    torch.cuda.synchronize()
    reduce_step()


def _batch():
    return vector(16).view(4, 4)


def model_step(model):
    """Return a step that trains a model of four inputs."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        gpu_work(STEP_S)
        optimizer.zero_grad()
        loss = model(_batch()).sum()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def ddp_step():
    return model_step(nn.parallel.DistributedDataParallel(nn.Linear(4, 4).cuda()))
