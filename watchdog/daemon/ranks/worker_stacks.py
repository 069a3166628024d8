"""Takes the stacks that a rank's hook cannot give: those of its workers, and its own while it is frozen."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from collectors import stacks
from collectors.families import ProcessTree
from collectors.processes import Process
from watchdog.core.samples import ProcessState, RankReport, Stack

_MAX_WORKERS = 64


class WorkerStacks:
    """The stacks that were last taken from one rank's process tree."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._taken: dict[Process, Stack] = {}

    def _workers(self) -> list[Process]:
        return sorted(self._tree.descendants)[:_MAX_WORKERS]

    async def take(self, head_too: bool, by_signal: Callable[[Process], Awaitable[Stack]], timeout_s: float) -> None:
        """Take the workers' stacks, and with `head_too` the rank's own. If `by_signal` gives none, try py-spy."""
        self._taken = {}
        self._tree.refresh()
        for process in [self._tree.head, *self._workers()] if head_too else self._workers():
            self._taken[process] = await by_signal(process) or await stacks.spy(process, timeout_s)

    def added_to(self, report: RankReport) -> RankReport:
        def stacked(process: Process, state: ProcessState) -> ProcessState:
            return replace(state, stack=self._taken.get(process, ()))

        workers = [stacked(worker, state) for worker in self._workers() if (state := worker.state())]
        head = stacked(self._tree.head, report.process) if report.process else None
        return replace(report, process=head, workers=tuple(worker for worker in workers if worker.state != "zombie"))
