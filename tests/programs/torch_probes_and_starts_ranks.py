"""An unchanged torch script may take a few steps, and then wait for the ranks that it starts."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing
from _torch_training import fit


def run_rank(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.environ['TMPDIR']}/store", rank=rank, world_size=2)
    weights = fit(float(os.environ["MESHDOG_TIMEOUT_STALL"]) + 1.2).param_groups[0]["params"][0].detach()
    dist.all_reduce(weights)
    if rank == 0:
        print(weights, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    fit()
    torch.multiprocessing.spawn(run_rank, nprocs=2)
