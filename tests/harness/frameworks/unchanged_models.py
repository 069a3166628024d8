"""Trains DDP and FSDP2 models on four forked ranks, and never imports `watchdog`. Its arguments name what to run.

A healthy case may return something that must be the same without meshdog. Rank 0 writes those in `results`.
"""

import copy
import gc
import json
import os
import pickle
import sys
import time
import weakref
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

RANKS, FOR_EVER, FAULT_STEP = 4, 10**9, 5


def layers(width=8):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
    torch.manual_seed(1 + dist.get_rank())
    return network


def hybrid_sharded():
    """Return a model that ranks 0 and 2 hold one shard of, and ranks 1 and 3 the other."""
    network, mesh = layers(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for part in (network[0], network[2], network):
        fully_shard(part, mesh=mesh)
    return network


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()


def train(model, steps=6, at_fault=lambda optimizer: None):
    optimizer = sgd(model)
    for number in range(steps):
        step(model, optimizer)
        if number == FAULT_STEP:
            at_fault(optimizer)
    return [getattr(weight, "_local_tensor", weight).tolist() for weight in model.parameters()]


def in_a_row():
    return [train(DDP(layers())), train(hybrid_sharded()), train(DDP(layers()))]


def side_by_side():
    """Alike models at different paces, of which one is shared by pairs of ranks, and a model of each rank's own."""
    pair, _ = dist.new_subgroups(2)
    models = [DDP(layers()), DDP(layers()), DDP(layers(), process_group=pair), layers()]
    optimizers = list(map(sgd, models))
    for number in range(12):
        for pace, (model, optimizer) in enumerate(zip(models, optimizers, strict=True), 1):
            if number % pace == 0:
                step(model, optimizer)


def wrapped_again():
    """The first wrapper lives on while a second one lets pairs of ranks drift apart."""
    pair, _ = dist.new_subgroups(2)
    train(first := DDP(layers()), 1)
    return train(DDP(first.module, process_group=pair), 40)


def unwrapped():
    """Each rank goes on by itself with the module of a deleted wrapper."""
    train(DDP(network := layers()), 1)
    return train(network, 40)


def freed():
    """Return what outlives a model with the garbage collector off, and then after it has run."""
    alive = []
    for make in (lambda: DDP(layers()), hybrid_sharded):
        gc.disable()
        step(model := make(), optimizer := sgd(model))
        step(model, optimizer)
        references = [weakref.ref(part) for part in (optimizer, *model.modules(), *model.parameters())]
        del model, optimizer
        alive.append([reference() is not None for reference in references])
        gc.enable()
    gc.collect()
    return alive, [reference() is not None for reference in references]


def pickled():
    train(model := DDP(layers()))
    return sorted(vars(copy.deepcopy(model))), sorted(vars(pickle.loads(pickle.dumps(model.module))))


def forked():
    """A child of one rank trains its copy of the module."""
    step(model := DDP(layers()), optimizer := sgd(model))
    status = 0
    if dist.get_rank() == 0:
        if (pid := os.fork()) == 0:
            for _ in range(9):
                optimizer.step()
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
    for _ in range(9):
        step(model, optimizer)
    return status


def new_optimizers():
    """Return whether the models' modules are listed less often than once for each new optimizer."""
    model, listings = DDP(layers()), []
    model.modules = lambda modules=model.modules: listings.append(None) or modules()
    for _ in range(40):
        step(model, sgd(model))
    return len(listings) < 40


class MakesModules(torch.nn.Sequential):
    def forward(self, batch):
        return torch.nn.Sequential(*self)(batch)


def compiled():
    """Return the graphs, the graph breaks and the compilations of a model, and then of an optimizer's step too.

    A hook that breaks the graph makes the compiler give up on the step, but not on what the step calls.
    """
    found, counters = [], torch._dynamo.utils.counters
    for step_kind in ("eager", "given up", "compiled"):
        model = torch.compile(DDP(MakesModules(*layers())), backend="eager")
        optimizer = sgd(model)
        if step_kind == "given up":
            optimizer.register_step_pre_hook(lambda *arguments: torch._dynamo.graph_break())
        if step_kind != "eager":
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        for _ in range(6):
            step(model, optimizer)
        compilations = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER
        found.append((dict(counters["stats"]), sum(counters["graph_break"].values()), sum(compilations.values())))
    return found


def bypassed(steps=FOR_EVER):
    model = DDP(layers())
    train(model.module, steps, lambda optimizer: dist.barrier())


def briefly_bypassed():
    bypassed(20)


def extra_step():
    train(DDP(layers(width=6)), FOR_EVER, lambda optimizer: dist.get_rank() == 1 and optimizer.step())


def only_rank_0_steps():
    import watchdog

    model = DDP(layers(width=6))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        model(torch.randn(4, model.module[0].in_features)).sum().backward()
        if dist.get_rank() == 0:
            optimizer.step()
        watchdog.beat(step)
    time.sleep(3600)


def drifting_replica():
    model = hybrid_sharded()
    train(model, FOR_EVER, lambda optimizer: dist.get_rank() == 3 and model[2].bias.data.to_local().add_(0.5))


def loaded():
    return sorted(name for name in sys.modules if name.startswith("watchdog.hook.checks"))


def run(rank, size):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{os.environ['TEST_PORT']}", rank=rank, world_size=size)
    results = {}
    for name in sys.argv[1:]:
        results[name] = globals()[name]()
        dist.barrier()
        if rank == 0:
            Path("results.partial").write_text(json.dumps(results))
            os.replace("results.partial", "results")
    dist.destroy_process_group()


if __name__ == "__main__":
    size = int(os.environ.get("TEST_RANKS", RANKS))
    torch.multiprocessing.start_processes(run, (size,), size, start_method="fork")
