"""What training scripts on NCCL get from `trainer`. All but the two counts work on a real GPU and on the stand-in."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch

__all__ = ["cuda_calls", "cuda_waits", "gpu_work", "hooks_thread", "illegal_access", "vector"]


def choose_gpu(rank, world_size):
    """Deal the ranks round-robin over the GPUs, and return this rank's device."""
    count = torch.cuda.device_count()
    if world_size > count:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL refuses two ranks of one host on one GPU.
    torch.cuda.set_device(device := torch.device("cuda", rank % count))
    return device


def vector(size=4):
    return torch.zeros(size, device="cuda")


@functools.cache
def _clock_hz():
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return getattr(properties, "clock_rate", 2_000_000) * 1000  # Older torch does not say; this is about an H100's.


def gpu_work(seconds):
    """Queue a kernel that runs for this long, and return at once."""
    torch.cuda._sleep(int(seconds * _clock_hz()))


def illegal_access():
    """Queue a kernel that writes to unmapped memory, which leaves the context with CUDA's sticky error 700."""
    tensor = vector(0)
    unmapped = torch._C._construct_storage_from_data_pointer(4096, tensor.device, 16)
    tensor.set_(unmapped).fill_(1)


def hooks_thread():
    """Return the native id of the hook's thread."""
    return next(int(task.name) for task in Path("/proc/self/task").iterdir() if _name_of(task) == "meshdog\n")


def _name_of(task):
    with contextlib.suppress(OSError):
        return (task / "comm").read_text()


def cuda_calls(native_thread_id):
    """Return how many CUDA calls a thread of this process has made. Only the stand-in counts them."""
    return ctypes.CDLL(None).stand_in_gpu_calls(native_thread_id)


def cuda_waits(native_thread_id):
    """Return how many of a thread's CUDA calls were of a kind that waits for the GPU. Only the stand-in counts them."""
    return ctypes.CDLL(None).stand_in_gpu_waits(native_thread_id)
