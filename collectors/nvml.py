"""GPUs and their Xids from NVML, through one child process. A child that hangs is waited for, and never killed."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from watchdog.core.hardware import Absent, Gpu, Reading, XidEvent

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
# With our own path, since the working directory may hold another `collectors`.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from watchdog.own_collectors import use_own_collectors;"
    " use_own_collectors(); from collectors.nvml_reader import main; main()"
)


class _Line(msgspec.Struct):
    gpu: Gpu | None = None
    at: float = 0
    xid: XidEvent | None = None
    count: int | None = None
    error: str = ""


class NvmlProcess:
    def __init__(self, on_gpu: Callable[[Gpu], None], on_xid: Callable[[XidEvent], None]) -> None:
        self._on_gpu, self._on_xid = on_gpu, on_xid
        self._child: asyncio.subprocess.Process | None = None
        self._listening: asyncio.Task[None] | None = None
        self._gpus: dict[int, tuple[Gpu, float]] = {}
        self._asked_at: dict[int, float] = {}  # Of the oldest question that a GPU has yet to answer.
        self._count: int | None = None
        self._error = ""
        self._releasing = False
        self._heard = asyncio.Event()

    def gpus(self, now: float, stale_s: float) -> list[Gpu]:
        """The latest of each. A GPU whose answer is `stale_s` overdue has only stale readings."""
        return [
            replace(gpu, age_s=now - at, readings=_stale(gpu) if self._is_late(index, now, stale_s) else gpu.readings)
            for index, (gpu, at) in sorted(self._gpus.items())
        ]

    def _is_late(self, index: int, now: float, stale_s: float) -> bool:
        return now - self._asked_at.get(index, now) >= stale_s

    @property
    def is_released(self) -> bool:
        """Whether the child has left after `release`, and so has closed the GPUs."""
        return self._releasing and not self._has_child

    @property
    def _has_child(self) -> bool:
        return self._listening is not None and not self._listening.done()

    def overdue_s(self, now: float) -> float:
        return now - min(self._asked_at.values(), default=now)

    async def read(self, patience_s: float) -> None:
        """Returns when every GPU has answered, or after `patience_s`. Raises Absent, or OSError with the reason."""
        now = time.monotonic()
        for index in range(max(len(self._gpus), 1)):
            self._asked_at.setdefault(index, now)
        if self._listening is None or self.is_released:
            await self._start()
        self._ask()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._answered(), patience_s)
        if self._listening is not None and self._listening.done():
            self._fail()

    async def _answered(self) -> None:
        while self._asked_at and self._has_child:
            self._heard.clear()
            await self._heard.wait()

    async def _start(self) -> None:
        self._count, self._error, self._releasing = None, "", False
        self._child = child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _START, *filter(None, sys.path)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not strike it inside the driver.
        )
        self._listening = asyncio.ensure_future(self._listen(child))
        self._listening.add_done_callback(lambda _: self._heard.set())

    def _ask(self) -> None:
        stdin = self._child and self._child.stdin
        if stdin and self._count and not stdin.is_closing() and not stdin.transport.get_write_buffer_size():
            stdin.write(b"\n")

    async def _listen(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdout is not None
        while not child.stdout.at_eof():
            with contextlib.suppress(ValueError, msgspec.DecodeError):  # The library may print lines of its own.
                line = msgspec.json.decode(await child.stdout.readline(), type=_Line)
                if not self._releasing:
                    self._hear(line)
            self._heard.set()
        await child.wait()

    def _hear(self, line: _Line) -> None:
        self._error = line.error or self._error
        if line.count is not None:
            self._count, now = line.count, time.monotonic()
            self._asked_at = {index: self._asked_at.get(index, now) for index in range(line.count)}
            self._gpus = {index: self._gpus.get(index, (Gpu(index), now)) for index in range(line.count)}
            self._ask()
        if line.xid is not None:
            self._on_xid(line.xid)
        if (gpu := line.gpu) is not None:
            if not gpu.uuid:  # A GPU that is lost can no longer say who it is.
                gpu = replace(self._gpus[gpu.index][0], readings=gpu.readings, processes=None)
            self._gpus[gpu.index] = (gpu, line.at)
            self._asked_at.pop(gpu.index, None)
            self._on_gpu(replace(gpu, age_s=time.monotonic() - line.at))

    def _fail(self) -> None:
        assert self._child is not None
        status, self._listening = self._child.returncode, None
        asked_to_leave = self._child.stdin is not None and self._child.stdin.is_closing() and status == 0
        if not self._gpus:
            self._asked_at.clear()
        if self._error in _ABSENCES:
            raise Absent(_ABSENCES[self._error])
        if self._error:
            raise OSError(_FAILURES.get(self._error, f"NVML could not start: {self._error}"))
        if not asked_to_leave:
            raise OSError(f"the process that calls NVML ended with status {status}")

    def ask_to_exit(self) -> None:
        """Ask the child to leave. The next is started only once it has, so hung ones never pile up."""
        if self._child is not None and self._child.stdin is not None:
            self._child.stdin.close()

    def release(self) -> None:
        """Ask the child to leave, and forget its GPUs, which may be reset or gone by the next `read`."""
        self.ask_to_exit()
        self._releasing = True
        self._gpus.clear()
        self._asked_at.clear()

    async def close(self, timeout_s: float) -> None:
        self.ask_to_exit()
        if self._listening is not None:
            await asyncio.wait([self._listening], timeout=timeout_s)


def _stale(gpu: Gpu) -> dict[str, Reading]:
    readings = gpu.readings or {"utilization_ratio": Reading("stale")}
    return {
        name: each if each.state == "unsupported" else Reading("stale", each.value) for name, each in readings.items()
    }
