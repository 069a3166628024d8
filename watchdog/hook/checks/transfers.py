"""Carries small tensors from the training thread to the hook's thread, without either waiting for a GPU.

A GPU's tensor is copied to pinned memory that holds a marker, and has arrived once the marker is gone. So the hook's
thread makes no CUDA call, which could break another thread's graph capture.
"""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

from watchdog.hook.isolation.unpatched import thread

Receiver = Callable[[Any], None]
_CELL_BYTES = 8
_MARKER = b"\xa5\xff" * 4  # As a 16-bit or 32-bit float, this is a NaN that no GPU produces.
_BUFFER_BYTES = 1 << 19
_MAX_WAITING = 1 << 16


class Transfers:
    """A queue of values, some of them still on their way from a GPU. If it is full, a value is dropped."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[bytes | float | range, Receiver]] = deque()  # A range is a part of the buffer.
        self._pinned: Any = None
        self._memory = memoryview(b"")
        self._written = self._read = 0  # Positions in the ring buffer, which only rise.
        self._lock = thread.allocate_lock()

    def add(self, value: bytes | float, receiver: Receiver) -> None:
        """Queue a value that is known already."""
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append((value, receiver))

    def add_tensor(self, torch: Any, tensor: Any, receiver: Receiver) -> None:
        """Queue the bytes of a contiguous tensor of one dimension, which is on the CPU or on a CUDA device."""
        size = tensor.numel() * tensor.element_size()
        if tensor.is_cpu:
            self.add(ctypes.string_at(tensor.data_ptr(), size), receiver)
        elif len(self._waiting) < _MAX_WAITING and self._lock.acquire(blocking=False):
            try:
                self._copy_from_gpu(torch, tensor, size, receiver)
            finally:
                self._lock.release()

    def _copy_from_gpu(self, torch: Any, tensor: Any, size: int, receiver: Receiver) -> None:
        cells = -(-size // _CELL_BYTES)
        room = _BUFFER_BYTES - self._written % _BUFFER_BYTES
        start = self._written + (room if cells * _CELL_BYTES > room else 0)
        if (end := start + cells * _CELL_BYTES) - self._read > _BUFFER_BYTES:
            return
        if self._pinned is None:
            self._allocate(torch, tensor.device)
        offset = start % _BUFFER_BYTES
        self._memory[offset : offset + cells * _CELL_BYTES] = _MARKER * cells
        self._pinned[offset : offset + size].view(tensor.dtype).copy_(tensor, non_blocking=True)
        self._written = end
        self._waiting.append((range(start, start + size), receiver))

    def _allocate(self, torch: Any, device: Any) -> None:
        with torch.cuda.device(device), torch.inference_mode(False):
            pinned = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        # Never freed: that calls CUDA, which would abort a forked child, or a process whose GPU has failed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pinned))
        self._memory = memoryview((ctypes.c_char * _BUFFER_BYTES).from_address(pinned.data_ptr())).cast("B")
        self._pinned = pinned

    def deliver(self) -> None:
        """Pass the values that have arrived to their receivers, in the order in which they were added."""
        for _ in range(len(self._waiting)):
            value, receiver = self._waiting[0]
            if isinstance(value, range):
                offset, padded = value.start % _BUFFER_BYTES, len(value) + -len(value) % _CELL_BYTES
                if _MARKER in self._memory[offset : offset + padded].tobytes():
                    return
                # Read it again, since the GPU may have written a cell in the middle of that read.
                end = value.start + padded
                value = self._memory[offset : offset + len(value)].tobytes()
                self._read = end
            self._waiting.popleft()
            receiver(value)


def is_capturing(torch: Any) -> bool:
    """Return whether this thread is capturing a CUDA graph, in which case no work may be added."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_plain(torch: Any, tensor: Any) -> bool:
    """Return whether a tensor holds its own values, densely, on the CPU or on a CUDA device."""
    return bool(
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        # FSDP frees a tensor's memory and keeps its shape. Reading it then would crash.
        and 0 < tensor.nbytes <= tensor.untyped_storage().nbytes()
    )
