"""Reads GPUs and their Xids through a child process that calls NVML (see `nvml_reader.py`).

A child that hangs is waited for and never killed, because killing such a process has been reported to freeze a GPU.
"""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from watchdog.core.hardware import Absent, Gpu, GpuReading, XidEvent

_ABSENCES = {
    "LibraryNotFound": "there is no libnvidia-ml.so.1",
    "DriverNotLoaded": "the NVIDIA driver is not loaded",
    "NoGpus": "the driver shows no GPU",
    "NoPermission": "this user may not use the GPUs",
    "OperatingSystem": "the operating system refuses access to the GPUs",
}
_FAILURES = {
    "LibRmVersionMismatch": "the library and the kernel driver differ in version; reboot, or reload the driver"
}
# The child gets the daemon's `sys.path`, because its working directory may hold a user's `collectors`.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from watchdog.own_collectors import use_own_collectors;"
    " use_own_collectors(); from collectors.nvml_reader import main; main()"
)


class _Message(msgspec.Struct):
    """One line of JSON from the child: a GPU read at `at`, an Xid, the number of GPUs, or why NVML did not start."""

    gpu: Gpu | None = None
    at: float = 0
    xid: XidEvent | None = None
    count: int | None = None
    error: str = ""


class NvmlProcess:
    """The daemon's side of the child process. It passes each GPU and Xid to the callbacks as they arrive."""

    def __init__(self, on_gpu: Callable[[Gpu], None], on_xid: Callable[[XidEvent], None]) -> None:
        self._on_gpu, self._on_xid = on_gpu, on_xid
        self._child: asyncio.subprocess.Process | None = None
        self._receiver: asyncio.Task[None] | None = None
        self._gpus: dict[int, tuple[Gpu, float]] = {}
        self._asked_at: dict[int, float] = {}  # For each GPU, when its oldest unanswered request was made.
        self._count: int | None = None
        self._error = ""
        self._releasing = False
        self._received = asyncio.Event()

    def gpus(self, now: float, stale_s: float) -> list[Gpu]:
        """Return each GPU's latest answer. If its next answer is `stale_s` overdue, its readings are marked stale."""
        late = {index for index, asked_at in self._asked_at.items() if now - asked_at >= stale_s}
        return [
            replace(gpu, age_s=now - at, readings=_stale(gpu) if index in late else gpu.readings)
            for index, (gpu, at) in sorted(self._gpus.items())
        ]

    @property
    def is_released(self) -> bool:
        """Whether the child has exited after `release`, and so has closed the GPUs."""
        return self._releasing and not self._has_child

    @property
    def _has_child(self) -> bool:
        return self._receiver is not None and not self._receiver.done()

    def overdue_s(self, now: float) -> float:
        """Return the age of the oldest unanswered request, or 0 if there is none."""
        return now - min(self._asked_at.values(), default=now)

    async def read(self, wait_s: float) -> None:
        """Request a reading of every GPU, starting the child if needed, and wait up to `wait_s` for the answers.

        Raise `Absent` if the node has no usable NVML, or OSError if the child has failed.
        """
        now = time.monotonic()
        for index in range(max(len(self._gpus), 1)):
            self._asked_at.setdefault(index, now)
        if self._receiver is None or self.is_released:
            await self._start()
        self._send_request()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._wait_for_answers(), wait_s)
        if self._receiver is not None and self._receiver.done():
            self._raise_for_exit()

    async def _wait_for_answers(self) -> None:
        while self._asked_at and self._has_child:
            self._received.clear()
            await self._received.wait()

    async def _start(self) -> None:
        self._count, self._error, self._releasing = None, "", False
        self._child = child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _START, *filter(None, sys.path)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not interrupt the child inside the driver.
        )
        self._receiver = asyncio.ensure_future(self._receive(child))
        self._receiver.add_done_callback(lambda _: self._received.set())

    def _send_request(self) -> None:
        stdin = self._child and self._child.stdin
        if stdin and self._count and not stdin.is_closing() and not stdin.transport.get_write_buffer_size():
            stdin.write(b"\n")

    async def _receive(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdout is not None
        while not child.stdout.at_eof():
            with contextlib.suppress(ValueError, msgspec.DecodeError):  # The library may print lines of its own.
                message = msgspec.json.decode(await child.stdout.readline(), type=_Message)
                if not self._releasing:
                    self._handle(message)
            self._received.set()
        await child.wait()

    def _handle(self, message: _Message) -> None:
        self._error = message.error or self._error
        if message.count is not None:
            self._count, now = message.count, time.monotonic()
            self._asked_at = {index: self._asked_at.get(index, now) for index in range(message.count)}
            self._gpus = {index: self._gpus.get(index, (Gpu(index), now)) for index in range(message.count)}
            self._send_request()
        if message.xid is not None:
            self._on_xid(message.xid)
        if (gpu := message.gpu) is not None:
            if not gpu.uuid:  # A lost GPU no longer reports its identity, so keep the earlier one.
                gpu = replace(self._gpus[gpu.index][0], readings=gpu.readings, processes=None)
            self._gpus[gpu.index] = (gpu, message.at)
            self._asked_at.pop(gpu.index, None)
            self._on_gpu(replace(gpu, age_s=time.monotonic() - message.at))

    def _raise_for_exit(self) -> None:
        """Forget the child, which has exited, and raise the reason unless it exited cleanly on request."""
        assert self._child is not None
        status, self._receiver = self._child.returncode, None
        asked_to_exit = self._child.stdin is not None and self._child.stdin.is_closing() and status == 0
        if not self._gpus:
            self._asked_at.clear()
        if self._error in _ABSENCES:
            raise Absent(_ABSENCES[self._error])
        if self._error:
            raise OSError(_FAILURES.get(self._error, f"NVML could not start: {self._error}"))
        if not asked_to_exit:
            raise OSError(f"the process that calls NVML ended with status {status}")

    def ask_to_exit(self) -> None:
        """Close the child's input. The next child starts only after this one exits, so hung ones never pile up."""
        if self._child is not None and self._child.stdin is not None:
            self._child.stdin.close()

    def release(self) -> None:
        """Ask the child to exit, and forget its GPUs, which may be reset or gone by the next `read`."""
        self.ask_to_exit()
        self._releasing = True
        self._gpus.clear()
        self._asked_at.clear()

    async def close(self, timeout_s: float) -> None:
        self.ask_to_exit()
        if self._receiver is not None:
            await asyncio.wait([self._receiver], timeout=timeout_s)


def _stale(gpu: Gpu) -> dict[str, GpuReading]:
    readings = gpu.readings or {"utilization_ratio": GpuReading("stale")}
    return {
        name: old if old.state == "unsupported" else GpuReading("stale", old.value) for name, old in readings.items()
    }
