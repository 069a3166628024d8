"""Step times as the hooks would send them, made from a model of synchronous training."""

import random

from msgspec.structs import replace

from watchdog.core.slowdowns.measurement import Measurement
from watchdog.core.slowdowns.step_times import RankTimes, StepTimes

STEP_S = 0.1


def nothing(rank, step):
    return 0


def rank_times(size=4, steps=100, work=nothing, inputs=nothing, collections=nothing, sync_every=1, **fields):
    """Each function gives the seconds that a rank adds to a step. With `sync_every`, Python runs ahead of a GPU."""
    jitter, by_rank, behind_s = random.Random(1), [[] for _ in range(size)], 0
    for step in range(steps):
        parts = [(work(n, step) + jitter.uniform(0, 0.002), inputs(n, step), collections(n, step)) for n in range(size)]
        longest_s = max(map(sum, parts))
        behind_s += STEP_S + longest_s
        host_s = 0.001 if (step + 1) % sync_every else behind_s
        behind_s -= host_s
        for times, own in zip(by_rank, parts, strict=True):
            seconds = (host_s, longest_s - sum(own), 0, *own[1:])
            times.append(StepTimes(step, True, *(round(value * 1e6) for value in seconds)))
    fields = {"on_gpu": sync_every > 1, "waits_are_exact": True} | fields
    return [RankTimes(tuple(times), rank=rank, **fields) for rank, times in enumerate(by_rank)]


def pipeline_times(stages, micro_batches=4, replicas=1, steps=60):
    """`stages` has each stage's seconds for one micro-batch. Neighbouring ranks run the same stage."""
    step_us, found = round((sum(stages) + (micro_batches - 1) * max(stages)) * 1e6), []
    for rank in range(len(stages) * replicas):
        wait_us, first = step_us - round(micro_batches * stages[rank // replicas] * 1e6), rank - rank % replicas
        groups = ((first, first + replicas, 1), (rank % replicas, len(stages) * replicas, replicas))
        times = tuple(StepTimes(step, True, step_us, 0, wait_us) for step in range(steps))
        found.append(RankTimes(times, rank=rank, groups=groups if replicas > 1 else ()))
    return found


def with_sends(times, rank, seconds, micro_batches=4):
    """Put a pipeline on GPUs. `seconds(step)` is how long this rank's sends overlap with its work, and how long not."""

    def on_gpu(step, overlap_s=0, waiting_s=0):
        send_us, transfer_us = round((overlap_s + waiting_s) * 1e6), step.transfer_us + round(overlap_s * 1e6)
        return replace(step, transfer_us=transfer_us, send_us=send_us, transfers=micro_batches)

    steps = [[on_gpu(step, *seconds(step.beat) * (one.rank == rank)) for step in one.steps] for one in times]
    return [replace(one, steps=tuple(own), on_gpu=True) for one, own in zip(times, steps, strict=True)]


def analyse(times, size=None):
    measurement = Measurement(size or len(times))
    measurement.add(times)
    return measurement.analyse()
