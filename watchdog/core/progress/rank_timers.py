"""One rank's timers: when it last made progress, worked, and how long it has been left behind."""

import math
from collections import deque

from watchdog.core.limits import Limits
from watchdog.core.progress.meters import WorkMeter
from watchdog.core.samples import Counters, Heartbeat, RankReport, Sample, Usage

_WORK = tuple(field for field in Usage.__struct_fields__ if field != "kernel_io_s")  # That is a wait.
_SILENT_TICK_S = 0.5
_MOVES_PER_STRIDE = 4  # Without its peers a rank can still finish a collective, leave a phase and enter the next.
_STEPS_KEPT = 5
_LONG_STALL_S = 2
_SLOWEST_TICK_S = 0.2
_WATCHED_AFTER_A_RESTART_S = 10


class SavedTimers(Sample, frozen=True):
    """A quiet rank's timers, for the next run of the daemon."""

    saved_at: float
    progress: tuple[int, ...]  # The counts whose change is progress.
    ticks: int
    progress_at: float
    beat_at: float
    worked_at: float
    outside_at: float
    usage: Usage
    held: bool = False


class RankTimers:
    def __init__(self, now: float) -> None:
        self.heartbeat = Heartbeat()
        self.progress_at = self.beat_at = self.ticked_at = self.synced_at = self._counted_at = self._heard_at = now
        self.step_s = self.gap_s = 0.0  # Of recent steps: their length, and their longest time without progress.
        self._moves = deque([now], _MOVES_PER_STRIDE)
        self._steps: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._lulls: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._lull_s = 0.0
        self.work, self.activity = WorkMeter(_WORK), WorkMeter()
        self.traffic, self._kernel_io = WorkMeter(("socket_bytes", "gpu_memory_s")), WorkMeter(("kernel_io_s",))
        self.outside_at = -math.inf  # When it last waited for something outside the job.
        self.is_parent = False
        self._usage: tuple[Usage, float] | None = None
        self.longest_gap_s = 0.0
        self.held = False
        self._overtaken_at: float | None = None
        self._overtaken_s = self._longest_lull_s = 0.0

    @property
    def behind_s(self) -> float:
        # Without the longest lull: the first beat after a shared pause must not count the pause.
        return self._overtaken_s - self._longest_lull_s

    @property
    def moved_at(self) -> float:
        """Unlike `progress_at`, only the rank's own progress sets it."""
        return self._moves[-1]

    @property
    def has_stepped(self) -> bool:
        """Between two readings. The first reading alone may show beats of long ago."""
        return bool(self._steps)

    @property
    def has_synced(self) -> bool:
        return len(self._moves) == _MOVES_PER_STRIDE

    @property
    def mute(self) -> bool:
        return not (self.heartbeat.beats or self.heartbeat.collective_changes)

    @property
    def waited_s(self) -> float:
        """How long it had been blocked without progress at its hook's last tick. Dying may take seconds more."""
        quiet_s, heartbeat = max(self.ticked_at - self.progress_at, 0), self.heartbeat
        return quiet_s if heartbeat.waiting else min(quiet_s, heartbeat.still_s or 0)

    def ticking(self) -> bool:
        """As of the last reading: time in which the daemon did not look says nothing of the rank."""
        return self._heard_at - self.ticked_at < _SILENT_TICK_S

    def read_heartbeat(self, heartbeat: Heartbeat, now: float) -> bool:
        """Whether the rank has beaten."""
        before, self.heartbeat = self.heartbeat, heartbeat
        self._heard_at = now
        if heartbeat.ticks != before.ticks:
            self.ticked_at = now
        if heartbeat.socket_ticks != before.socket_ticks:
            self.outside_at = now
        if heartbeat.collective_changes != before.collective_changes:
            self._counted_at = now
        if heartbeat.beats != before.beats or _progress(heartbeat) != _progress(before):
            if before.beats:
                self.longest_gap_s = max(self.longest_gap_s, now - self.progress_at)
                self._lull_s = max(self._lull_s, now - self.progress_at)
            self._moves.append(now)
            self.synced_at = max(self.synced_at, self._moves[0])
            self.restart(now)
        if heartbeat.beats != before.beats:
            if before.beats:
                self._note_step(now - self.beat_at)
            self.beat_at = self.synced_at = now
        return heartbeat.beats != before.beats

    def _note_step(self, step_s: float) -> None:
        self._steps.append(step_s)
        self._lulls.append(self._lull_s)
        self._lull_s = 0
        if len(self._steps) > 1:  # The first alone may be one of compiling.
            middle = (len(self._steps) - 1) // 2
            self.step_s, self.gap_s = sorted(self._steps)[middle], sorted(self._lulls)[middle]

    def hold(self, held: bool, now: float) -> None:
        """Coming back from a stop counts as progress: a resumed job starts with full budgets."""
        if self.held and not held:
            self.resume(now)
        self.held = held

    def note_parent(self, is_parent: bool, now: float) -> None:
        """The start of its first child rank, and the end of its last, count as progress."""
        if is_parent != self.is_parent:
            self.is_parent = is_parent
            self.resume(now)

    def note_unknown(self, now: float) -> None:
        """What the rank uses could not be read. That counts as work, since unknown never earns a short timeout."""
        for meter in (self.work, self.activity, self.traffic):
            meter.worked_at = now
        if self.heartbeat.phase is None:
            self._catch_up()

    def resume(self, now: float) -> None:
        self.synced_at = now
        self.restart(now)

    def restart(self, now: float) -> None:
        self.progress_at, self._usage = now, None
        self._catch_up()

    def use(self, usage: Usage, limits: Limits, now: float) -> None:
        if self._usage is not None:
            before, then = self._usage
            quick_s = min(limits.stall, limits.deadlock)
            self.work.add(before, usage, now - then, min(limits.stall, limits.teardown, limits.startup), now)
            self.activity.add(before, usage, now - then, quick_s, now)
            self.traffic.add(before, usage, now - then, quick_s, now)
            self._kernel_io.add(before, usage, now - then, quick_s, now)
            self.outside_at = max(self.outside_at, self._kernel_io.worked_at)
            if self.work.worked_at == now and self.heartbeat.phase is None:
                self._catch_up()
        self._usage = (usage, now)

    def others_beat(self, now: float) -> None:
        if self.mute and not (self.heartbeat.phase or self.heartbeat.done or self.heartbeat.shutting_down):
            self.resume(now)  # It has no progress of its own to be timed by.
            return
        if self._overtaken_at is not None:
            self._overtaken_s += now - self._overtaken_at
            self._longest_lull_s = max(self._longest_lull_s, now - self._overtaken_at)
        self._overtaken_at = now

    def skip(self, lost_s: float, now: float) -> None:
        """The daemon itself stood still for this long, which must count against nobody."""
        if lost_s > _LONG_STALL_S:  # The other nodes may have been suspended too, and wake later.
            self.synced_at = now
        self.progress_at = min(self.progress_at + lost_s, now)
        self.beat_at = min(self.beat_at + lost_s, now)
        self.ticked_at = min(self.ticked_at + lost_s, now)
        self.outside_at = min(self.outside_at + lost_s, now)
        for meter in (self.work, self.activity, self.traffic):
            meter.worked_at = min(meter.worked_at + lost_s, now)
        if self._usage is not None:  # What was used meanwhile still counts as work.
            self._usage = (self._usage[0], min(self._usage[1] + lost_s, now))
        if self._overtaken_at is not None:
            self._overtaken_at = min(self._overtaken_at + lost_s, now)

    def save(self, now: float) -> SavedTimers | None:
        if self._usage is None:
            return None
        heartbeat, ages = self.heartbeat, (self.progress_at, self.beat_at, self.work.worked_at, self.outside_at)
        return SavedTimers(now, _counts(heartbeat), heartbeat.ticks, *ages, self._usage[0], self.held)

    def restore(self, saved: SavedTimers, limits: Limits, now: float) -> None:
        """Go on from an earlier daemon's timers, unless the rank has made progress since.

        The time between the daemons counts only if the hook ran through it: the job may have been suspended.
        """
        if saved.progress != _counts(self.heartbeat) or not saved.progress_at <= saved.saved_at <= now:
            return
        if saved.held and saved.ticks != self.heartbeat.ticks:
            return  # It was stopped, and has been continued.
        self.held, gap_s = saved.held, now - saved.saved_at
        skipped_s = max(0, gap_s - (self.heartbeat.ticks - saved.ticks) * _SLOWEST_TICK_S)
        self.progress_at, self.beat_at = saved.progress_at + skipped_s, saved.beat_at + skipped_s
        self._usage = (saved.usage, saved.saved_at)

        def continued(seen_at: float) -> float:
            """Not all work leaves a total behind, so what went on until the gap is taken to have gone on in it."""
            return now if seen_at > max(saved.progress_at, saved.saved_at - limits.stall / 2) else seen_at + skipped_s

        self.outside_at = continued(saved.outside_at)
        # This daemon must see some idling for itself.
        earliest = now - limits.stall + min(limits.stall / 4, _WATCHED_AFTER_A_RESTART_S)
        for meter in (self.work, self.activity, self.traffic):
            meter.worked_at = max(continued(saved.worked_at), earliest if earliest > self.progress_at else -math.inf)

    def report(self, rank: int, now: float) -> RankReport:
        """The part of a report that the timers and the last heartbeat give."""
        heartbeat = self.heartbeat
        return RankReport(
            rank=rank,
            step=heartbeat.step,
            beats=heartbeat.beats,
            quiet_s=now - self.progress_at,
            beat_age_s=now - self.beat_at,
            synced_age_s=now - self.synced_at,
            earlier_beat_age_s=now - self.beat_at + self._steps[-1] if self._steps else math.inf,
            mute=self.mute,
            step_s=self.step_s,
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
        )

    def _still_s(self, now: float) -> float | None:
        """The hook's figure is as old as its last tick. No tick is owed for longer than `_SILENT_TICK_S`."""
        still_s = self.heartbeat.still_s
        return still_s + min(now - self.ticked_at, _SILENT_TICK_S) if still_s else still_s

    def counters(self, now: float) -> Counters | None:
        heartbeat = self.heartbeat
        if not heartbeat.collective_changes:
            return None
        ages = now - self._counted_at, now - self.ticked_at
        return Counters(heartbeat.enqueued, heartbeat.completed, heartbeat.pending, *ages)

    def _catch_up(self) -> None:
        self._overtaken_at, self._overtaken_s, self._longest_lull_s = None, 0.0, 0.0


def _counts(heartbeat: Heartbeat) -> tuple[int, ...]:
    return heartbeat.beats, *map(int, _progress(heartbeat))


def _progress(heartbeat: Heartbeat) -> tuple[int, ...]:
    """Of any kind but a beat."""
    return (
        heartbeat.collective_changes,
        heartbeat.replays,
        heartbeat.phase_changes,
        heartbeat.done,
        heartbeat.shutting_down,
        heartbeat.debugger,
        heartbeat.groups_destroyed,
        heartbeat.between_tasks,
    )
