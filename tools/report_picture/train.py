"""A small DDP job that saves, hangs once in its DataLoader, and has one rank whose later shards are slow to read."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

import watchdog

STEPS, SAVE_EVERY, HANG_STEP, SLOW_FROM_STEP = 560, 100, 250, 360
STEP_S, SLOW_READ_S, SAVE_S = 0.2, 0.33, 2
CHECKPOINT, HAS_HUNG = Path("checkpoint.pt"), Path("has-hung")


class Shards(Dataset):
    """One batch for each step."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def __getitem__(self, step: int) -> list[float]:
        if self.rank == 1 and step == HANG_STEP and not HAS_HUNG.exists():
            HAS_HUNG.touch()
            time.sleep(3600)
        if self.rank == 3 and step >= SLOW_FROM_STEP:
            time.sleep(SLOW_READ_S)
        return torch.randn(16).tolist()


def main() -> None:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
    optimizer, resumed = torch.optim.SGD(model.parameters(), lr=0.01), 0
    if CHECKPOINT.exists():
        resumed, weights = torch.load(CHECKPOINT)
        model.load_state_dict(weights)
    loader = DataLoader(Shards(dist.get_rank()), None, sampler=range(resumed + 1, STEPS + 1), num_workers=1)
    for step, batch in enumerate(loader, resumed + 1):
        time.sleep(STEP_S)  # A real model would take this long.
        model(torch.tensor(batch)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        watchdog.beat(step)
        if step % SAVE_EVERY == 0:
            with watchdog.phase("save", protect=True):
                time.sleep(SAVE_S)
                if dist.get_rank() == 0:
                    torch.save((step, model.state_dict()), CHECKPOINT)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
