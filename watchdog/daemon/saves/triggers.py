"""Asks for a save when an interval has passed or a time limit is near, and warns if a save will not fit."""

import asyncio
import math
from collections.abc import Callable

from watchdog.core.samples import SaveCells
from watchdog.core.saves import time_limits
from watchdog.core.saves.orders import SaveResult
from watchdog.daemon.base.tasks import clock, spawn
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks.rank import Rank
from watchdog.daemon.saves import slurm
from watchdog.daemon.saves.requests import SaveRequests

_BACK_OFF_S = (2.0, 600.0)  # After a failure, the first and the longest wait. A round that fails may hold the job up.
_LATER_S = 5  # Other nodes ask only if the leader has not, for example because its release cannot.
_ASK_SLURM_S = 60  # The limit may be changed while the job runs.
_FRESH_S = 2  # An answer from Slurm must be this recent to stop a job by.


class SaveTriggers:
    """The automatic requests of one attempt on this node. It is created at the first call of `should_save()`."""

    def __init__(self, job: Job, requests: SaveRequests, warn: Callable[[str, str], None], first: Rank) -> None:
        self._job, self._requests, self._warn = job, requests, warn
        self._began, self._interval_from = first.assignment.started_at, clock()
        self._not_before: dict[str, float] = {}  # By reason.
        self._back_off_s, self._has_saved_for_limit = _BACK_OFF_S[0], False
        self._calls, self._called_at, self._longest_step_s = 0, math.inf, 0.0
        identity = first.hook.identity
        self._slurm_job = identity.slurm_job if requests.is_leader and identity.slurm_job.isdecimal() else ""
        self._slurm_ends_at = slurm.ends_at_by_variable(identity.slurm_end_time) if self._slurm_job else math.inf
        self._slurm_asked_at, self._kill_wait_s = -math.inf, math.inf
        self._asking: asyncio.Task[None] | None = None

    def record_result(self, reason: str, result: SaveResult) -> None:
        if not result.problem:
            self._interval_from, self._back_off_s = clock(), _BACK_OFF_S[0]
            self._has_saved_for_limit |= reason == "time_limit"
        elif reason in ("interval", "time_limit"):
            self._not_before[reason] = clock() + self._back_off_s
            self._back_off_s = min(self._back_off_s * 4, _BACK_OFF_S[1])

    def tick(self, saving: list[tuple[Rank, SaveCells]], now: float) -> None:
        job, (rank, cells) = self._job, saving[0]
        self._measure_step(cells, now)
        every_s = min((other.every_s for _, other in saving if other.every_s), default=math.inf)
        since_s = now - max(self._interval_from, cells.confirmed_at or -math.inf)
        if since_s >= every_s + (0 if self._requests.is_leader else _LATER_S) and not cells.is_ordered:
            self._ask("interval", False, now)
        if self._slurm_job and now - self._slurm_asked_at > _ASK_SLURM_S:
            self._ask_slurm()
        left_s = min(job.host.time_limit_at, self._slurm_ends_at) - now
        if left_s <= 0 and now < job.host.time_limit_at:  # Slurm ends the job itself. Nothing enforces `--time-limit`.
            return
        save_s = max(other.longest_save_s for _, other in saving)
        self._check_time_limit(left_s, save_s, cells.needs_sigusr1, now)
        if self._requests.is_leader and not cells.is_ordered and left_s > 0:
            limits = (math.inf if self._has_saved_for_limit else left_s, job.limits.save, self._kill_wait_s)
            for name, text in time_limits.misfits(rank.timers.step_s, save_s, *limits).items():
                self._warn(name, text)

    def _check_time_limit(self, left_s: float, save_s: float, has_own_signal: bool, now: float) -> None:
        """Ask for a save if the time limit is near. If the job is not to stop yet, one save is enough."""
        job, length_s = self._job, now + left_s - self._began
        if left_s > time_limits.lead_s(self._longest_step_s, save_s, length_s, job.limits.save):
            self._has_saved_for_limit = False
            return
        by_slurm = now < self._slurm_ends_at < job.host.time_limit_at
        stop = not by_slurm or time_limits.may_stop(left_s, length_s, job.state.observe, has_own_signal)
        if (stop or not self._has_saved_for_limit) and self._may_ask("time_limit", now):
            if by_slurm and now - self._slurm_asked_at > _FRESH_S:
                self._ask_slurm()
            else:
                self._ask("time_limit", stop, now)

    def _measure_step(self, cells: SaveCells, now: float) -> None:
        """Track the longest time between two calls. Skip saves, and the first step, which may include compiling."""
        if cells.calls != self._calls:
            self._longest_step_s = max(self._longest_step_s, now - self._called_at)
            self._calls, self._called_at = cells.calls, now if self._calls else math.inf
        if self._job.state.is_saving:
            self._called_at = math.inf

    def _may_ask(self, reason: str, now: float) -> bool:
        is_open = any(request.reason == reason for request in self._requests.open)
        return now >= self._not_before.get(reason, -math.inf) and not is_open

    def _ask(self, reason: str, stop: bool, now: float) -> None:
        if self._may_ask(reason, now):
            self._requests.add(reason, stop)

    def _ask_slurm(self) -> None:
        if self._asking is None or self._asking.done():
            self._asking = spawn(self._read_slurm())

    async def _read_slurm(self) -> None:
        is_first = math.isinf(self._slurm_asked_at)
        ends_at = await slurm.ends_at(self._slurm_job)
        self._slurm_ends_at, self._slurm_asked_at = self._slurm_ends_at if ends_at is None else ends_at, clock()
        if is_first and ends_at is None and math.isinf(min(self._slurm_ends_at, self._job.host.time_limit_at)):
            fix = "put squeue on the daemon's PATH, or give `meshdog run --time-limit`"
            self._warn("unknown", f"Slurm's time limit is unknown, so the job cannot be saved before it; {fix}")
        if is_first and self._job.host.holds_signals:
            self._kill_wait_s = await slurm.kill_wait_s()
