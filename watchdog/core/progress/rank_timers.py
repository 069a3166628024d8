"""One rank's timers: when it last made progress, when it last worked, and how long it has lagged behind the others."""

import math
from collections import deque
from statistics import median_low

from watchdog.common import shm_layout
from watchdog.core.limits import Limits
from watchdog.core.progress.meters import WorkMeter
from watchdog.core.progress.recurring_gaps import RecurringGaps
from watchdog.core.samples import Counters, Heartbeat, RankReport, Sample, Usage

# Time in kernel I/O counts as waiting outside the job, not as work.
_WORK_FIELDS = tuple(field for field in Usage.__struct_fields__ if field != "kernel_io_s")
_SILENT_TICK_S = 0.5  # The hook ticks every 0.1 s, so this is five missed ticks.
_SILENT_SLOW_TICK_S = 0.8  # The same margin for a hook that ticks slowly.
_LONG_TIMEOUT_S = 60  # Next to this, it does not matter that a slow hook sees the last progress 0.3 s later.
# By itself a rank can make progress three times: finish a collective, leave a phase and enter the next.
# So progress for a fourth time shows that the other ranks have made progress too.
_MOVES_PER_SYNC = 4
SHORT_TIMEOUT_S = 5  # With a timeout shorter than this, reading a rank less often would noticeably delay the verdict.
_STEPS_KEPT = 5  # How many steps the medians are taken over.
_LONG_FREEZE_S = 2  # If the daemon was frozen for longer, the whole job may have been suspended.
# A restarted daemon measures a rank for up to this long before the `stall` timeout can run out.
_WATCH_AFTER_RESTART_S = 10


class SavedTimers(Sample, frozen=True):
    """A quiet rank's timers, stored so that a restarted daemon can continue them."""

    saved_at: float
    progress: tuple[int, ...]  # The heartbeat's counts. A change in any of them is progress.
    ticks: int
    progress_at: float
    beat_at: float
    worked_at: float
    outside_at: float
    usage: Usage
    held: bool = False  # The process was stopped.


class RankTimers:
    """Turns one rank's heartbeats and usage samples into the ages in its `RankReport`.

    `RankReport` defines progress and work. Every `..._at` is a time on the daemon's monotonic clock.
    """

    def __init__(self, now: float) -> None:
        self.heartbeat = Heartbeat()
        self.progress_at = self.beat_at = self.ticked_at = self.synced_at = self._counted_at = self._read_at = now
        self._frozen_until = now  # The end of the daemon's last freeze.
        self.step_s = self.usual_gap_s = 0.0  # Medians over recent steps: the length, and the longest gap.
        self._moves = deque([now], _MOVES_PER_SYNC)  # The times of its latest progress.
        self._steps: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._gaps: deque[float] = deque(maxlen=_STEPS_KEPT)  # The longest gap in each recent step.
        self._step_gap_s = 0.0  # The longest gap so far in this step.
        self._recurring_gaps = RecurringGaps()
        self.work, self.activity = WorkMeter(_WORK_FIELDS), WorkMeter()
        self.traffic, self._kernel_io = WorkMeter(("socket_bytes", "gpu_memory_s")), WorkMeter(("kernel_io_s",))
        self.outside_at = -math.inf  # When it last waited for something outside the job.
        self.is_parent = False
        self.hook_is_slow = False  # The hook has been allowed to tick slowly.
        self._usage: tuple[Usage, float] | None = None
        self.longest_gap_s = 0.0  # The longest gap in progress that has ended, since the rank's first beat.
        self.stopped = False  # The process is stopped, frozen or traced.
        self._others_beat_at: float | None = None  # When another rank last beat while this one lagged.
        self._lag_s = self._others_gap_s = 0.0

    @property
    def behind_s(self) -> float:
        """How long other ranks have kept beating while this one made no progress.

        The longest gap between their beats is left out, because the whole job may have shared that gap.
        """
        return self._lag_s - self._others_gap_s

    @property
    def moved_at(self) -> float:
        """When the rank itself last made progress. Unlike `progress_at`, `restart` and `resume` do not change it."""
        return self._moves[-1]

    @property
    def has_stepped(self) -> bool:
        """Whether the rank has beaten between two readings. The first reading alone may show beats from long ago."""
        return bool(self._steps)

    @property
    def has_synced(self) -> bool:
        """Whether the rank has been seen to make progress `_MOVES_PER_SYNC` times, counting its start as one."""
        return len(self._moves) == _MOVES_PER_SYNC

    @property
    def no_progress_signal(self) -> bool:
        """Whether the rank has never beaten, and its collectives are not visible."""
        return not (self.heartbeat.beats or self.heartbeat.collective_changes)

    @property
    def waited_s(self) -> float:
        """How long the rank had been blocked without progress at its hook's last tick. It may die seconds later."""
        quiet_s, heartbeat = max(self.ticked_at - self.progress_at, 0), self.heartbeat
        return quiet_s if heartbeat.waiting else min(quiet_s, heartbeat.still_s or 0)

    def is_in_usual_gap(self, limits: Limits, now: float) -> bool:
        """Return whether the rank is only in the gap that each of its steps has, with no timeout near."""
        quiet_s, heartbeat = now - self.moved_at, self.heartbeat
        if quiet_s >= 1.5 * self.usual_gap_s or heartbeat.phase is not None or not self.hook_is_ticking():
            return False
        idle_s = min(limits.stall, limits.uneven, limits.busy, limits.teardown)
        return limits.shortest_s >= SHORT_TIMEOUT_S and quiet_s < min(idle_s / 8, limits.node_lost / 2)

    def allows_slow_ticks(self, limits: Limits) -> bool:
        """Return whether the hook may tick slowly: the rank has taken steps, and its timeouts are long."""
        heartbeat, phase = self.heartbeat, self.heartbeat.phase
        if not self.step_s or heartbeat.done or heartbeat.shutting_down or limits.shortest_s < SHORT_TIMEOUT_S:
            return False
        phase_s = limits.busy if phase is None else phase.timeout_s(limits.busy)
        return min(limits.stall, limits.uneven, limits.busy, phase_s) >= _LONG_TIMEOUT_S

    def hook_is_ticking(self) -> bool:
        """Return whether the hook's thread was running at the last reading. Time since that reading proves nothing."""
        return self._read_at - self.ticked_at < (_SILENT_SLOW_TICK_S if self.hook_is_slow else _SILENT_TICK_S)

    def read_heartbeat(self, heartbeat: Heartbeat, now: float) -> bool:
        """Update the timers from a new heartbeat. Return whether the rank has beaten since the last one."""
        before, self.heartbeat = self.heartbeat, heartbeat
        moved_at, self._read_at = self._time_of_progress(before, heartbeat, now), now
        if heartbeat.ticks != before.ticks:
            self.ticked_at = now
        has_moved = _progress(heartbeat) != _progress(before)
        if heartbeat.socket_ticks != before.socket_ticks:
            self.outside_at = moved_at if has_moved else now  # The wait may have come before the progress.
        if heartbeat.collective_changes != before.collective_changes:
            self._counted_at = now
        if has_moved:
            if before.beats:
                self.longest_gap_s = max(self.longest_gap_s, moved_at - self.progress_at)
                self._step_gap_s = max(self._step_gap_s, moved_at - self.progress_at)
                self._recurring_gaps.record(self.progress_at, moved_at)
            self._moves.append(moved_at)
            self.synced_at = max(self.synced_at, self._moves[0])
            self.restart(moved_at)
        if heartbeat.beats != before.beats:
            if before.beats:
                self._record_step(moved_at - self.beat_at)
            self.beat_at = self.synced_at = moved_at
        return heartbeat.beats != before.beats

    def _time_of_progress(self, before: Heartbeat, after: Heartbeat, now: float) -> float:
        """Return the earliest time by which all progress between two heartbeats is known to have been made.

        That is when the hook saw it, so a timeout need not wait for the daemon's tick too. The hook's time counts only
        between the two readings, because its clock may differ, and not if the daemon was frozen meanwhile.
        """
        seen_at, earliest = after.progress_seen_at, max(self._read_at, self.progress_at, self._frozen_until)
        if seen_at is None or _flags(before) != _flags(after) or now - self._read_at > _LONG_FREEZE_S:
            return now
        return seen_at if earliest < seen_at < now else now

    def _record_step(self, step_s: float) -> None:
        self._steps.append(step_s)
        self._gaps.append(self._step_gap_s)
        self._step_gap_s = 0
        if len(self._steps) > 1:  # The first step may include compiling, so do not rely on it alone.
            self.step_s, self.usual_gap_s = median_low(self._steps), median_low(self._gaps)

    def set_stopped(self, stopped: bool, now: float) -> None:
        """Record whether the process is stopped. Being continued counts as progress, so its timeouts start again."""
        if self.stopped and not stopped:
            self.resume(now)
        self.stopped = stopped

    def set_parent(self, is_parent: bool, now: float) -> None:
        """Record whether the rank has started ranks of another job. A change counts as progress."""
        if is_parent != self.is_parent:
            self.is_parent = is_parent
            self.resume(now)

    def record_unknown_usage(self, now: float) -> None:
        """Record that the rank's usage could not be read. That counts as work: a short timeout needs evidence."""
        for meter in (self.work, self.activity, self.traffic):
            meter.worked_at = now
        if self.heartbeat.phase is None:
            self._clear_lag()

    def resume(self, now: float) -> None:
        """Reset the timers as if the rank had just made synced progress."""
        self.synced_at = now
        self.restart(now)

    def restart(self, now: float) -> None:
        """Reset the timers as if the rank had just made progress."""
        self.progress_at, self._usage = now, None
        self._clear_lag()

    def record_usage(self, usage: Usage, limits: Limits, now: float) -> None:
        """Update the work meters from a new sample of the rank's usage."""
        if self._usage is not None:
            before, then = self._usage
            quick_s = min(limits.stall, limits.deadlock)
            self.work.add(before, usage, now - then, min(limits.stall, limits.teardown, limits.startup), now)
            self.activity.add(before, usage, now - then, quick_s, now)
            self.traffic.add(before, usage, now - then, quick_s, now)
            self._kernel_io.add(before, usage, now - then, quick_s, now)
            self.outside_at = max(self.outside_at, self._kernel_io.worked_at)
            if self.work.worked_at == now and self.heartbeat.phase is None:
                self._clear_lag()
        self._usage = (usage, now)

    def record_others_beat(self, now: float) -> None:
        """Record that another rank has beaten, and this one has not."""
        heartbeat = self.heartbeat
        if self.no_progress_signal and not (heartbeat.phase or heartbeat.done or heartbeat.shutting_down):
            self.resume(now)  # It shows no progress of its own, so use that of the others.
            return
        if self._others_beat_at is not None:
            self._lag_s += now - self._others_beat_at
            self._others_gap_s = max(self._others_gap_s, now - self._others_beat_at)
        self._others_beat_at = now

    def skip_freeze(self, frozen_s: float, now: float) -> None:
        """Move the timers forward by the time that the daemon itself was frozen, so that it counts against no rank."""
        self._frozen_until = now
        if frozen_s > _LONG_FREEZE_S:  # The other nodes may have been suspended too, and wake later.
            self.synced_at = now
        self.progress_at = min(self.progress_at + frozen_s, now)
        self.beat_at = min(self.beat_at + frozen_s, now)
        self.ticked_at = min(self.ticked_at + frozen_s, now)
        self.outside_at = min(self.outside_at + frozen_s, now)
        for meter in (self.work, self.activity, self.traffic):
            meter.worked_at = min(meter.worked_at + frozen_s, now)
        if self._usage is not None:  # What was used meanwhile still counts as work.
            self._usage = (self._usage[0], min(self._usage[1] + frozen_s, now))
        if self._others_beat_at is not None:
            self._others_beat_at = min(self._others_beat_at + frozen_s, now)

    def save(self, now: float) -> SavedTimers | None:
        """Return the timers to store, or None if the rank's usage has not been sampled since its last progress."""
        if self._usage is None:
            return None
        heartbeat, times = self.heartbeat, (self.progress_at, self.beat_at, self.work.worked_at, self.outside_at)
        return SavedTimers(now, _progress(heartbeat), heartbeat.ticks, *times, self._usage[0], self.stopped)

    def restore(self, saved: SavedTimers, limits: Limits, now: float) -> None:
        """Continue from the timers that an earlier daemon saved, unless the rank has made progress since.

        The time between the two daemons counts only as far as the hook ticked through it, because the job may have been
        suspended.
        """
        if saved.progress != _progress(self.heartbeat) or not saved.progress_at <= saved.saved_at <= now:
            return
        if saved.held and saved.ticks != self.heartbeat.ticks:
            return  # It was stopped, and has been continued.
        self.stopped, downtime_s = saved.held, now - saved.saved_at
        skipped_s = max(0, downtime_s - (self.heartbeat.ticks - saved.ticks) * shm_layout.TICK_S)
        self.progress_at, self.beat_at = saved.progress_at + skipped_s, saved.beat_at + skipped_s
        self._usage = (saved.usage, saved.saved_at)

        def continued(seen_at: float) -> float:
            """Return a saved time of activity, adjusted for the downtime.

            Not all work shows in a total, so assume that activity which lasted until the downtime continued.
            """
            return now if seen_at > max(saved.progress_at, saved.saved_at - limits.stall / 2) else seen_at + skipped_s

        self.outside_at = continued(saved.outside_at)
        # Do not let the `stall` timeout run out before this daemon has itself seen the rank idle for a while.
        earliest = now - limits.stall + min(limits.stall / 4, _WATCH_AFTER_RESTART_S)
        for meter in (self.work, self.activity, self.traffic):
            meter.worked_at = max(continued(saved.worked_at), earliest if earliest > self.progress_at else -math.inf)

    def report(self, rank: int, now: float) -> RankReport:
        """Return a report with the fields that come from the timers and the last heartbeat."""
        heartbeat = self.heartbeat
        return RankReport(
            rank=rank,
            step=heartbeat.step,
            beats=heartbeat.beats,
            quiet_s=now - self.progress_at,
            beat_age_s=now - self.beat_at,
            synced_age_s=now - self.synced_at,
            earlier_beat_age_s=now - self.beat_at + self._steps[-1] if self._steps else math.inf,
            no_progress_signal=self.no_progress_signal,
            step_s=self.step_s,
            recurring_gap_s=self._recurring_gaps.length_s(self.progress_at),
            work_age_s=now - self.work.worked_at,
            activity_age_s=now - self.activity.worked_at,
            traffic_age_s=now - self.traffic.worked_at,
            behind_s=self.behind_s,
            ticks=heartbeat.ticks,
            waiting_ticks=heartbeat.waiting_ticks,
            waiting=heartbeat.waiting,
            phase=heartbeat.phase,
            done=heartbeat.done,
            shutting_down=heartbeat.shutting_down,
            automatic=heartbeat.automatic,
            counters=self.counters(now),
            still_s=self._still_s(now),
            beats_are_collectives=heartbeat.beats_are_collectives and heartbeat.automatic,
            outside_age_s=now - self.outside_at,
            debugger=heartbeat.debugger,
            unattended=heartbeat.unattended,
            groups_destroyed=heartbeat.groups_destroyed,
            between_tasks=heartbeat.between_tasks,
            is_parent=self.is_parent,
            sleeps=heartbeat.asleep_s > 0,
        )

    def _still_s(self, now: float) -> float | None:
        """Return the hook's `still_s` plus the time since its last tick, up to `_SILENT_TICK_S`."""
        still_s = self.heartbeat.still_s
        return still_s + min(now - self.ticked_at, _SILENT_TICK_S) if still_s else still_s

    def counters(self, now: float) -> Counters | None:
        """Return the rank's counts of collectives, or None if its collectives are not visible."""
        heartbeat = self.heartbeat
        if not heartbeat.collective_changes:
            return None
        ages = now - self._counted_at, now - self.ticked_at
        return Counters(heartbeat.enqueued, heartbeat.completed, heartbeat.pending, *ages)

    def _clear_lag(self) -> None:
        self._others_beat_at, self._lag_s, self._others_gap_s = None, 0.0, 0.0


def _progress(reading: Heartbeat) -> tuple[int, ...]:
    """Return all the values whose change counts as progress, as integers for `SavedTimers`."""
    return reading.beats, reading.collective_changes, reading.replays, reading.phase_changes, *map(int, _flags(reading))


def _flags(reading: Heartbeat) -> tuple[bool, ...]:
    return reading.done, reading.shutting_down, reading.debugger, reading.groups_destroyed, reading.between_tasks
