"""Takes the stacks that a rank's hook cannot give: those of its workers, and its own while it is frozen."""

from collections import Counter
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from collectors import stacks
from collectors.families import ProcessTree
from collectors.processes import Process
from watchdog.core.processes.shown_commands import python_program
from watchdog.core.samples import ProcessState, RankReport, Thread
from watchdog.core.stack_reading import is_the_jobs_own, threads_that_matter

_MAX_WORKERS = 64
_MAX_THREADS_OF_A_WORKER = 2


class WorkerStacks:
    """The stacks that were last taken from one rank's process tree."""

    def __init__(self, tree: ProcessTree, arguments: list[str]) -> None:
        """`arguments` are the rank's own, which its forks have too."""
        self._tree, self._arguments = tree, arguments
        self._taken: dict[Process, list[Thread]] = {}  # The main thread comes first.
        self._programs: dict[Process, str] = {}

    def _workers(self) -> list[Process]:
        return sorted(self._tree.descendants)[:_MAX_WORKERS]

    async def take(
        self, head_too: bool, by_signal: Callable[[Process], Awaitable[list[Thread]]], timeout_s: float
    ) -> None:
        """Take the workers' stacks, and with `head_too` the rank's own. If `by_signal` gives none, try py-spy."""
        self._taken, self._programs = {}, {}
        self._tree.refresh()
        states = {process: state for process in self._workers() if (state := process.state())}
        for process, state in states.items():
            if state.state != "disk-sleep":  # Reading the arguments of a process that is stuck there could block.
                self._programs[process] = python_program(process.arguments(), self._arguments)
        # Time may run out, so take the unusual ones first. Idle workers all sleep in the same kernel function.
        counts = Counter(state.wait_channel for state in states.values())
        workers = sorted(states, key=lambda process: counts[states[process].wait_channel])
        for process in [self._tree.head, *workers] if head_too else workers:
            self._taken[process] = await by_signal(process) or await stacks.spy(process, timeout_s)

    def added_to(self, report: RankReport) -> RankReport:
        def stacked(process: Process, state: ProcessState) -> ProcessState:
            taken = self._taken.get(process)
            return replace(state, stack=taken[0].stack if taken else (), program=self._programs.get(process, ""))

        def child(process: Process, state: ProcessState) -> ProcessState:
            others = threads_that_matter(self._taken.get(process, [])[1:])
            own = [thread for thread in others if is_the_jobs_own(thread.stack)][:_MAX_THREADS_OF_A_WORKER]
            return replace(stacked(process, state), threads=tuple(own))

        workers = [child(worker, state) for worker in self._workers() if (state := worker.state())]
        head = stacked(self._tree.head, report.process) if report.process else None
        living = tuple(worker for worker in workers if worker.state != "zombie")
        threads = threads_that_matter(self._taken.get(self._tree.head, [])[1:]) or report.threads
        return replace(report, process=head, workers=living, threads=threads)
