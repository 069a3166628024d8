"""The command of `meshdog run`, with all that it has started."""

import asyncio
import contextlib
import signal
from functools import partial

from collectors.families import ProcessTable, ProcessTree
from collectors.processes import Process, find, read_usage
from watchdog.core.progress.meters import WorkMeter
from watchdog.daemon.actions.kill import once_readable
from watchdog.daemon.base.tasks import clock, until
from watchdog.sidecar.launch_spec import is_torchrun_for_several_nodes

_MEASURE_S = 0.25
_SEARCH_S = 1
_VERIFY_S, _KILL_AGAIN_S = 5, 0.02


class ChildCommand:
    def __init__(self, pid: int, supervisor: Process, spared: set[Process], now: float) -> None:
        self.process = find(pid) if pid else None
        self.status: int | None = None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.signalled = False  # Somebody has asked it to end, so its end is no failure.
        self._table = ProcessTable()
        self._family = ProcessTree(supervisor, self._table, spared)  # Orphans become the supervisor's.
        self._meter = WorkMeter()
        self._usage, self._measured_at, self._active_at = read_usage(()), now, now
        self._agents: dict[Process, bool] = {}
        self._search_at = now

    def note_status(self, status: int) -> None:
        if self.status is None:
            self.status = status
            self.ended.set_result(None)

    def _living(self) -> list[Process]:
        self._table.expire()
        self._family.refresh()
        return [each for each in self._family.descendants if each.is_alive()]

    def agents(self, now: float) -> dict[Process, bool]:
        """Each torchrun in it that needs other nodes, and whether that has started workers."""
        if now >= self._search_at:
            self._search_at = now + _SEARCH_S
            try:
                found = [each for each in self._living() if is_torchrun_for_several_nodes(each.arguments())]
                self._agents = {each: bool(self._table.children(each)) for each in found}
            except OSError:
                self.stir(now)
        return self._agents

    def stir(self, now: float) -> None:
        self._active_at = now

    def idle_s(self, limit_s: float, now: float) -> float:
        if now - self._measured_at >= min(max(_MEASURE_S, limit_s / 20), 5):
            try:
                usage = read_usage(self._living())
            except OSError:  # Unknown is not idle.
                self.stir(now)
                return 0
            self._meter.add(self._usage, usage, now - self._measured_at, limit_s, now)
            self._usage, self._measured_at = usage, now
        return self._measured_at - max(self._active_at, self._meter.worked_at)

    async def end(self, grace_s: float) -> None:
        """All of it at once: a shell passes no signal on, and would start its next line."""
        for process in sorted(await once_readable(self._living), key=lambda each: each.started):
            await once_readable(partial(process.send, signal.SIGTERM))
            await once_readable(partial(process.send, signal.SIGCONT))
        if not await until(self._has_gone, grace_s):
            deadline = clock() + _VERIFY_S
            while await once_readable(self._kill) and clock() < deadline:
                await asyncio.sleep(_KILL_AGAIN_S)

    def _has_gone(self) -> bool:
        with contextlib.suppress(OSError):
            return not self._living()
        return False

    def _kill(self) -> bool:
        living = self._living()
        for process in living:
            process.send(signal.SIGKILL)
        return bool(living)
