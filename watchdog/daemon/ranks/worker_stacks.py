"""The stacks that a rank's hook cannot give: its workers', and its own while it is frozen."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from collectors import stacks
from collectors.families import ProcessTree
from collectors.processes import Process
from watchdog.core.samples import ProcessState, RankReport, Stack

_MAX_WORKERS = 64


class WorkerStacks:
    def __init__(self, family: ProcessTree) -> None:
        self._family = family
        self._taken: dict[Process, Stack] = {}

    def _workers(self) -> list[Process]:
        return sorted(self._family.descendants)[:_MAX_WORKERS]

    async def take(self, head_too: bool, by_signal: Callable[[Process], Awaitable[Stack]], timeout_s: float) -> None:
        self._taken = {}
        self._family.refresh()
        for process in [self._family.head] * head_too + self._workers():
            self._taken[process] = await by_signal(process) or await stacks.spy(process, timeout_s)

    def added_to(self, report: RankReport) -> RankReport:
        def stacked(process: Process, state: ProcessState) -> ProcessState:
            return replace(state, stack=self._taken.get(process, ()))

        workers = [stacked(each, state) for each in self._workers() if (state := each.state())]
        return replace(
            report,
            process=stacked(self._family.head, report.process) if report.process else None,
            workers=tuple(worker for worker in workers if worker.state != "zombie"),
        )
