"""Training loops that are slowed by a known cause, for gloo and NCCL. Scripts import this after `trainer`.

`share` is about the part of the time that the cause wastes. With `fixed`, the loop follows meshdog's advice.
"""

import gc
import itertools
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
import trainer
from torch.utils.data import DataLoader, Dataset
from trainer import DEVICE, LAST, RANK, WORLD

import watchdog

STEP_S = 0.1
SLOW = WORLD - 2  # The rank that is slowed, if only one is.
MICRO_BATCHES = 4
ON_GPU = DEVICE.type == "cuda"
work = trainer.gpu_work if ON_GPU else time.sleep


def _extra_s(share):
    return STEP_S * share / (1 - share)


def _reduce():
    dist.all_reduce(torch.ones(4, device=DEVICE))


def healthy(share, fixed):
    """Has what must not be mistaken for a cause: jitter, a quick loader, and an evaluation on rank 0."""
    jitter = random.Random(RANK)
    for step, _ in enumerate(DataLoader(Samples(0.001))):
        work(STEP_S * jitter.uniform(0.98, 1.02))
        _reduce()
        if step == 60 and RANK == 0:
            work(share * 10)
        yield


class Samples(Dataset):
    def __init__(self, read_s):
        self.read_s = read_s

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return index


def slow_input(share, fixed, ranks=(SLOW,)):
    # A GPU works while Python reads the next batch, so only what takes longer than a step is lost.
    read_s = _extra_s(share) + STEP_S * ON_GPU if RANK in ranks else 0
    for _ in DataLoader(Samples(read_s), num_workers=2 if fixed and read_s else 0):
        work(STEP_S)
        _reduce()
        yield


def slow_input_everywhere(share, fixed):
    return slow_input(share, fixed, range(WORLD))


def garbage_collection(share, fixed):
    """Each rank collects at steps of its own, and the loss is read in every step."""
    began = time.thread_time()
    gc.collect()
    took_s = torch.tensor([time.thread_time() - began], device=DEVICE)
    dist.broadcast(took_s, 0)
    chance, dice = _extra_s(share) / took_s.item(), random.Random(0)
    if fixed:
        gc.freeze()
    for due in itertools.count(0.0, chance):
        if dice.randrange(WORLD) == RANK and int(due + chance) > int(due):
            gc.collect()
        work(STEP_S)
        _reduce()
        torch.ones(1, device=DEVICE).item()
        yield


def slow_rank(share, fixed):
    while True:
        work(STEP_S)
        if RANK == SLOW and not fixed:
            work(_extra_s(share))  # The extra work.
        _reduce()
        yield


def uneven_work(share, fixed):
    """In each step, one rank has a long batch. Fixed, the ranks share the same total equally."""
    dice = random.Random(0)
    while True:
        long_s = STEP_S + _extra_s(share)
        own_s = long_s if dice.randrange(WORLD) == RANK else (WORLD * STEP_S - long_s) / (WORLD - 1)
        work(STEP_S if fixed else own_s)
        _reduce()
        yield


def pipeline_stage(share, fixed):
    """A pipeline with a stage on each rank, of which the last is heavy. Fixed, they share the same total equally."""
    even_s = STEP_S / MICRO_BATCHES
    excess_s = 0 if fixed else _extra_s(share) * (MICRO_BATCHES + WORLD - 1) / MICRO_BATCHES / (MICRO_BATCHES - 1)
    own_s = even_s + (excess_s if LAST else -excess_s / (WORLD - 1))
    while True:
        sends = []
        for _ in range(MICRO_BATCHES):
            if RANK > 0:
                dist.recv(torch.ones(4, device=DEVICE), RANK - 1)
            work(own_s)
            if not LAST:
                sends.append(dist.isend(torch.ones(4, device=DEVICE), RANK + 1))
        for send in sends:
            send.wait()
        _reduce()
        yield


def run(loop, share, fixed=False):
    """Train until the file `finish` exists. Rank 0 keeps the mean step time in the file `step_s`.

    Only every tenth step waits for the GPU, so on NCCL Python runs ahead.
    """
    began = None
    for step, _ in enumerate(loop(share, fixed)):
        watchdog.beat(step)
        if step % 10 == 0:
            dist.all_reduce(stop := torch.full((1,), float(Path("finish").exists()), device=DEVICE))
            if stop.item():
                break
            if step == 10:
                began = time.monotonic()
            elif began and RANK == 0:
                Path("step_s").write_text(str((time.monotonic() - began) / (step - 10)))
