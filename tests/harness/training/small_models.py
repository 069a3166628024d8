"""Small models in each kind of parallelism, and a loop that trains them, for four gloo ranks."""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: F401
from trainer import RANK

import watchdog

WIDTH = 8


class Net(nn.Module):
    def __init__(self, seed=0, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(seed)
        self.norm, self.up, self.down = norm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, inputs):
        return self.down(self.up(self.norm(inputs)).tanh())


@functools.cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fsdp(net, **options):
    return fully_shard(net, mesh=mesh(dp=4), **options)


def hsdp(net):
    """Ranks 0 and 2 hold copies of one shard, and ranks 1 and 3 of the other."""
    fully_shard(net.up, mesh=mesh(copies=2, shards=2))
    return fully_shard(net, mesh=mesh(copies=2, shards=2))


def tensor_parallel(net, ranks=None, sequence=False):
    """`down.bias` becomes a replicated DTensor. The norm stays plain, unless it is sequence-parallel."""
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if sequence:
        plan |= {"norm": SequenceParallel(sequence_dim=0), "up": ColwiseParallel(input_layouts=Shard(0))}
    return parallelize_module(net, ranks or mesh(tp=4), plan)


def two_dimensional(net, sequence=False):
    """Ranks 0 and 1 are one tensor-parallel group, and ranks 2 and 3 the other."""
    ranks = mesh(dp=2, tp=2)
    return fully_shard(tensor_parallel(net, ranks["tp"], sequence), mesh=ranks["dp"])


def replicated(tensor):
    return nn.Parameter(DTensor.from_local(tensor, mesh(tp=4), [Replicate()]))


def local(tensor):
    """Return this rank's values of a parameter, to read or to change in place."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def watched(model, **options):
    watchdog.watch(model, **options)
    return model


def batch(step, seed=RANK):
    return torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(1000 * step + seed))


def loss_of(output):
    return (output.float() - 1).square().mean()


def adam(*models):
    return torch.optim.AdamW([parameter for model in models for parameter in model.parameters()], lr=0.01)


def backward(model, inputs, scale=lambda loss: loss):
    loss = loss_of(model(inputs))
    watchdog.log_loss(loss)
    scale(loss).backward()


def sgd_by_hand(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


def fit(model, steps, optimizer=None, seed=RANK, update=None):
    """`update` takes the step's number, and replaces the optimizer's step."""
    optimizer = optimizer or adam(model)
    for step in steps:
        backward(model, batch(step, seed))
        if update:
            update(step)
        else:
            optimizer.step()
        optimizer.zero_grad()
        watchdog.beat(step)
    return model
