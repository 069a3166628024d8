"""Training steps on NCCL, which scripts get from `trainer`. Each ends by waiting for the GPU, as logging a loss does.

`reduce_step`, `send_step` and `batch_step` are steps. The others build a model, on every rank, and return its step.
"""

import torch
import torch.distributed as dist
from cuda_helpers import gpu_work, vector
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

__all__ = [
    "batch_step",
    "ddp_step",
    "fsdp_2d_step",
    "graph_step",
    "model_step",
    "pipeline_dp_step",
    "reduce_step",
    "send_step",
]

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


def _blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)) for _ in range(2))).cuda()


def fsdp_2d_step(hybrid=False):
    """FSDP2 on a mesh of "dp" by "tp". With four ranks, "tp" has [0, 1] and [2, 3], and "dp" has [0, 2] and [1, 3].

    The layers are tensor-parallel over "tp" and sharded over "dp". With `hybrid` (HSDP), they are sharded over "tp"
    and replicated over "dp" instead.
    """
    mesh = init_device_mesh("cuda", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model, sharding = _blocks(), mesh if hybrid else mesh["dp"]
    for block in model:
        if not hybrid:
            parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(block, mesh=sharding)
    return model_step(fully_shard(model, mesh=sharding))


def pipeline_dp_step():
    """Schedule1F1B on a mesh of "pp" by "dp". With four ranks, 0 and 1 are the first stage, and feed 2 and 3."""
    mesh = init_device_mesh("cuda", (dist.get_world_size() // 2, 2), mesh_dim_names=("pp", "dp"))
    pipeline, model = mesh["pp"], fully_shard(_blocks(), mesh=mesh["dp"])
    device = torch.device("cuda", torch.cuda.current_device())
    stage = PipelineStage(model, pipeline.get_local_rank(), pipeline.size(), device, group=pipeline.get_group())
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=lambda output, target: (output - target).sum())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        gpu_work(STEP_S)
        optimizer.zero_grad()
        inputs = [_batch()] if stage.is_first else []
        schedule.step(*inputs, target=_batch() if stage.is_last else None)
        optimizer.step()
        torch.cuda.synchronize()

    return step


def graph_step(capture_error_mode="global", while_capturing=lambda: None):
    """Take three steps, and capture a fourth with its collectives and optimizer. The step only replays that graph."""
    model = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train():
        gpu_work(STEP_S)
        optimizer.zero_grad()
        model(_batch()).sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            train()
    with torch.cuda.graph(graph, stream=side, capture_error_mode=capture_error_mode):
        train()
        while_capturing()

    def step():
        graph.replay()
        torch.cuda.synchronize()

    step.keeps_alive = optimizer  # The graph writes to the parameters' memory, but holds no reference to them.
    return step
