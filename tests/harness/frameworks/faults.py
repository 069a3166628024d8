"""What the two scripts that train wrongly share. They train rightly first, and then bring on each fault when told.

A file named `same_data`, `diverged` or `nonfinite` brings on that fault, and `KIND-step` then gets its first step.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist

WIDTH = 8
DIVERGED_RANK, NONFINITE_RANK = 2, 1
SAMPLES = torch.randn(96, WIDTH, generator=torch.Generator().manual_seed(1))
_KINDS = ("same_data", "diverged", "nonfinite")


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH), torch.nn.Linear(WIDTH, 1))


def loss_of(network, batch):
    return (network(batch).float() - batch[:, :1].sin()).square().mean()


class Faults:
    def __init__(self):
        self._begun, self._batches = set(), 0

    def apply(self, network, batch, step):
        """Return the batch to train on. `step` is as the framework shows it to its user."""
        dist.broadcast(told := torch.tensor([os.path.exists(kind) for kind in _KINDS]), 0)
        new = {kind for kind, is_told in zip(_KINDS, told, strict=True) if is_told} - self._begun
        self._begun, self._batches = self._begun | new, self._batches + 1
        for kind in new if dist.get_rank() == 0 else ():
            Path(f"{kind}-step").write_text(str(step))
        if "same_data" in self._begun:
            batch = (SAMPLES[:4] * self._batches).cos()
        if "diverged" in new and dist.get_rank() == DIVERGED_RANK:
            network[2].bias.data += 0.5
        return batch * torch.nan if "nonfinite" in new and dist.get_rank() == NONFINITE_RANK else batch


def assert_same_with_and_without(train):
    """Check that `train(is_watched)` gives the same weights and compiles the same graphs either way."""
    results = []
    for is_watched in (False, True):
        torch._dynamo.reset()
        (counters := torch._dynamo.utils.counters).clear()
        weights = [weight.tolist() for weight in train(is_watched).parameters()]
        results.append((weights, counters["stats"]["unique_graphs"], dict(counters["graph_break"])))
    assert results[0] == results[1], results
    assert results[0][1] > 0


def go_on_alone(network):
    """Do what a script may rightly do after its trainer has finished: tune the model on each rank's own data."""
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    for _ in range(64):
        optimizer.zero_grad()
        loss_of(network, SAMPLES[dist.get_rank() :: 8]).backward()
        optimizer.step()
