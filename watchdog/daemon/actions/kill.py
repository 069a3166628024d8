"""The staged kill: let protected phases finish, SIGTERM, SIGKILL after `grace`, then verify."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from typing import TypeVar

from collectors.processes import Process
from watchdog.core import fmt
from watchdog.core.processes import kill_plan
from watchdog.core.processes.kill_plan import KillTarget
from watchdog.daemon.base.tasks import clock, spawn, until
from watchdog.daemon.ranks.rank import Host, Rank

T = TypeVar("T")
_VERIFY_S = 5.0
_RETRY_S = 0.2


async def end_ranks(ranks: list[Rank], host: Host, restart: Callable[[], bool]) -> list[str]:
    """Returns what a person should know of how it went. While /proc cannot be read, each stage waits."""
    began = clock()

    def is_protected(rank: Rank) -> bool:
        return kill_plan.is_protected(rank.report(clock()), rank.limits, clock() - began)

    # No rank is signalled meanwhile: its launcher would answer by ending the protected one.
    await until(lambda: not any(is_protected(rank) for rank in ranks if rank.timers.heartbeat.phase), float("inf"))
    kill_notes = [
        f"rank {rank.assignment.rank} was interrupted in phase {phase.name}"
        for rank in ranks
        if (phase := rank.timers.heartbeat.phase) is not None
    ]
    if not restart():
        await once_readable(lambda: _signal_launchers(ranks))
    await once_readable(lambda: _take_census(ranks, host))
    termination = _Termination(ranks, host)
    grace_s = max(rank.limits.grace for rank in ranks)
    if not await once_readable(termination.advance) and not await until(termination.try_to_advance, grace_s):
        deadline = None
        while await once_readable(lambda: _kill(ranks, host)) and clock() < (
            deadline := deadline or clock() + _VERIFY_S
        ):
            await asyncio.sleep(0.02)
    survivors = await once_readable(lambda: [each.state() for each in kill_plan.to_kill(map(_target, ranks))])
    return kill_notes + [
        f"pid {state.pid} ({fmt.printable(state.command)}) outlived SIGKILL, {state.state}"
        f" in {state.wait_channel or 'the kernel'}"
        for state in survivors
        if state is not None
    ]


async def once_readable(call: Callable[[], T]) -> T:
    """Return the result of `call`, which is repeated for as long as it raises OSError."""
    while True:
        with contextlib.suppress(OSError):
            return call()
        await asyncio.sleep(_RETRY_S)


def end_launchers(ranks: list[Rank]) -> None:
    spawn(once_readable(lambda: _signal_launchers(ranks)))


def _signal_launchers(ranks: list[Rank]) -> None:
    for launcher in {found for rank in ranks if (found := launcher_of(rank))}:
        launcher.send(signal.SIGTERM)


def launcher_of(rank: Rank) -> Process | None:
    near = rank.ancestors[: kill_plan.LAUNCHER_DEPTH]
    return kill_plan.launcher_among((each, each.arguments(), each.belongs_to(rank.uid)) for each in near)


def _take_census(ranks: list[Rank], host: Host, orphans: bool = False) -> None:
    host.processes.expire()
    for rank in ranks:
        if orphans:
            rank.tree.adopt_orphans(rank.hook.shares_memory)
        else:
            rank.tree.refresh()


def _target(rank: Rank, with_descendants: bool = True) -> KillTarget[Process]:
    def may_signal(process: Process) -> bool:
        return process.is_alive() and process.belongs_to(rank.uid)

    return KillTarget(
        rank.process if may_signal(rank.process) else None,
        tuple(filter(may_signal, rank.tree.descendants)) if with_descendants else (),
        has_exited=not rank.alive,
        has_failed=rank.has_failed,
    )


def _kill(ranks: list[Rank], host: Host) -> bool:
    """Whether anything was left to kill."""
    _take_census(ranks, host, orphans=True)
    left = kill_plan.to_kill([_target(rank) for rank in ranks])
    for process in left:
        process.send(signal.SIGKILL)
    return bool(left)


class _Termination:
    """Sends SIGTERM to each process once, when it is due."""

    def __init__(self, ranks: list[Rank], host: Host) -> None:
        self._ranks, self._host = ranks, host
        self._began = clock()
        self._signalled: set[Process] = set()
        self._swept: set[Rank] = set()

    def advance(self) -> bool:
        """Whether all are gone."""
        if dead := [rank for rank in self._ranks if not rank.alive and rank not in self._swept]:
            _take_census(dead, self._host, orphans=True)
            self._swept.update(dead)
        targets = [_target(rank, with_descendants=not rank.alive) for rank in self._ranks]
        for process in kill_plan.to_terminate(targets, clock() - self._began):
            if process not in self._signalled:
                process.send(signal.SIGTERM)  # First, so that a stopped rank takes no further step.
                self._signalled.add(process)
                process.send(signal.SIGCONT)
        return all(target.has_exited and not target.descendants for target in targets)

    def try_to_advance(self) -> bool:
        with contextlib.suppress(OSError):
            return self.advance()
        return False
