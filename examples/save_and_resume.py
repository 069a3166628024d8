"""DDP training that saves whenever meshdog asks, and resumes from its newest complete checkpoint.

    meshdog run -- torchrun --nproc-per-node=2 save_and_resume.py
    sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=4:00:00 requeue.sbatch python save_and_resume.py

Stop it with `meshdog save --stop`, a SIGTERM or a time limit, and start it again. With the same number of ranks, it
ends with the weights of an unbroken run, bit for bit. It uses NCCL if there are GPUs, and otherwise gloo.
It needs numpy, without which torch cannot save a distributed checkpoint.
"""

import argparse
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, TensorDataset

import watchdog

SAMPLES, FEATURES, BATCH = 4096, 16, 32


def join_job() -> torch.device:
    """Create the process group, and return this rank's device."""
    env = os.environ
    if "RANK" not in env:  # srun has started this rank, without torchrun.
        env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_NTASKS"])
        env.setdefault("MASTER_ADDR", subprocess.check_output(["scontrol", "show", "hostnames"], text=True).split()[0])
        env.setdefault("MASTER_PORT", "29500")
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(env["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
    return device


def batches(steps: range) -> Iterator[list[int]]:
    """Yield this rank's samples for each step. They depend only on the step, so the loader has no state to save."""
    for step in steps:
        drawn = torch.randint(SAMPLES, (dist.get_world_size(), BATCH), generator=torch.Generator().manual_seed(step))
        yield drawn[dist.get_rank()].tolist()


def save(folder: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / f"step-{step}")


def resume(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the newest complete checkpoint, and return its step, or 0 if there is none."""
    # torch writes .metadata once every rank has written its part, so a save that was cut short has none.
    step = max((int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata")), default=0)
    if step:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=folder / f"step-{step}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return step


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", type=Path, default="checkpoints", help="a folder that all nodes share")
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()

    device = join_job()
    torch.manual_seed(0)
    data = TensorDataset(points := torch.randn(SAMPLES, FEATURES), points.sin().sum(1, keepdim=True))
    layers = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    # DDP reorders its gradients after its first backward pass, which changes how their sums are rounded. Make that pass
    # here, or the first step after a resume would differ from an unbroken run's.
    model(points[:BATCH].to(device)).sum().backward()
    optimizer.zero_grad()

    resumed = resume(options.folder, model, optimizer)
    if dist.get_rank() == 0:
        print(f"Training from step {resumed}.", flush=True)
    steps = range(resumed + 1, options.steps + 1)
    loader = DataLoader(data, batch_sampler=batches(steps), num_workers=2)
    for step, (inputs, targets) in zip(steps, loader, strict=True):
        nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()

        watchdog.beat(step)
        if request := watchdog.should_save(every="15m"):
            with request:  # If the job is to stop, leaving this block exits with 75.
                save(options.folder, step, model, optimizer)

    if dist.get_rank() == 0:
        options.folder.mkdir(parents=True, exist_ok=True)
        torch.save(layers.state_dict(), options.folder / "weights.pt")
        print(f"Finished at step {options.steps}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
