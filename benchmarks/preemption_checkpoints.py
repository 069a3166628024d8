"""Loads the checkpoint from which each framework would resume, for `preemption.py`."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from harness.frameworks.training import ACCUMULATE


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that loads."""

    step: int
    is_complete: bool


def read_lightning(folder: Path) -> Checkpoint | None:
    """It is complete if it was made between two steps, because no gradient or fetched batch is saved."""
    with contextlib.suppress(Exception):
        saved = torch.load(max(folder.glob("*.ckpt"), key=lambda path: path.stat().st_mtime))
        seen = saved["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["seen"]
        return Checkpoint(saved["global_step"], seen == saved["global_step"] * ACCUMULATE)
    return None


def read_transformers(folder: Path) -> Checkpoint | None:
    """It is complete if it has the random number generators of both ranks, and is not marked as unfinished."""
    with contextlib.suppress(Exception):
        last = max(folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
        safetensors.torch.load_file(last / "model.safetensors")
        for name in ("optimizer.pt", "scheduler.pt"):
            torch.load(last / name)
        step = json.loads((last / "trainer_state.json").read_text())["global_step"]
        has_generators = all((last / f"rng_state_{rank}.pth").exists() for rank in range(2))
        return Checkpoint(step, has_generators and not (last / "checkpoint-is-incomplete.txt").exists())
    return None


READERS = {"lightning": read_lightning, "transformers": read_transformers}
