"""Finds the GPUs that this process may use, and NCCL's settings, without calling CUDA or opening a device."""

import contextlib
import os
import posix
from collections.abc import Mapping

NVIDIA_MAJOR = 195
_MAX_VARIABLES = 64


def permitted_minors() -> list[int]:
    """Return the minor numbers of the `/dev/nvidiaN` devices that this process may open.

    `access` also checks the device cgroup, which is how Slurm hides the GPUs of other jobs.
    """
    minors = []
    with contextlib.suppress(OSError):
        for name in posix.listdir("/dev"):
            if name.startswith("nvidia") and name[6:].isdecimal() and posix.access(f"/dev/{name}", os.R_OK | os.W_OK):
                device = posix.stat(f"/dev/{name}").st_rdev
                minors += [os.minor(device)] if os.major(device) == NVIDIA_MAJOR else []
    return sorted(set(minors))[:256]


def variable_names(env: Mapping[str, str]) -> list[str]:
    """Return the names of the variables in `env` that select GPUs or configure NCCL."""
    names = sorted(name for name in env if name.startswith("NCCL_"))[:_MAX_VARIABLES]
    return [name for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER") if name in env] + names
