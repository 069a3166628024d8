"""One rank's confirmed saves. Its shared memory holds only the newest, which a warning may show to be bad."""

from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.common.save_protocol import Stage, unpack
from watchdog.core.checks.bad_saves import BadSaves
from watchdog.core.samples import Heartbeat, LastSave, Sample, SaveCells

_MAX_SAVES = 128  # Far more than a job makes between a fault and its warning.


class ConfirmedSave(Sample, frozen=True):
    """A save that every rank confirmed."""

    call: int  # Of `should_save()`.
    step: int | None
    beats: int
    at: float
    bad_kind: str = ""  # The kind of warning because of which it may hold bad weights.
    bad_saves: int = 0  # If it does: how many saves in a row do, up to this one. The others are not kept.


class SaveHistory:
    """The recent saves, oldest first. Bad ones are merged, so that they never push the last good one out."""

    def __init__(self, saves: Iterable[ConfirmedSave] = ()) -> None:
        self.saves = list(saves)

    @property
    def newest_call(self) -> int:
        return self.saves[-1].call if self.saves else 0

    @property
    def bad_kind(self) -> str:
        """The kind of warning because of which the newest save may hold bad weights, or ""."""
        return self.saves[-1].bad_kind if self.saves else ""

    def record(self, cells: SaveCells) -> None:
        """Record the confirmed save in a rank's cells, if it is new."""
        if cells.confirmed_at is not None and not (self.saves and cells.confirmed_at <= self.saves[-1].at):
            # A later round replaces the chosen call. If only a new daemon sees the save, assume the latest call.
            is_own_round = unpack(cells.order)[1] == Stage.CONFIRMED and cells.beats == cells.confirmed_beats
            call = cells.call if is_own_round else cells.calls
            self._add(ConfirmedSave(call, cells.confirmed_step, cells.confirmed_beats, cells.confirmed_at))

    def record_stop(self, cells: SaveCells, now: float) -> None:
        """Record the save after which a rank is stopping. It may exit before the confirmation reaches its cells."""
        self._add(ConfirmedSave(cells.calls, cells.step, cells.beats, now))

    def _add(self, save: ConfirmedSave) -> None:
        if save.call > self.newest_call:
            self.saves.append(save)
            del self.saves[:-_MAX_SAVES]

    def mark(self, bad: BadSaves) -> None:
        """Mark the bad saves that follow the last good one. They stay bad, even if the warning is forgotten."""
        run: list[ConfirmedSave] = []
        while self.saves and (kind := self.saves[-1].bad_kind or bad.kind_at(self.saves[-1].call)):
            run.append(replace(self.saves.pop(), bad_kind=kind))
        if run:
            self.saves.append(replace(run[0], bad_saves=sum(save.bad_saves or 1 for save in run)))

    def last_good(self, heartbeat: Heartbeat, now: float) -> LastSave | None:
        """Return the newest save that is not marked. Steps are counted by label, or failing that by beat."""
        if (save := next((save for save in reversed(self.saves) if not save.bad_kind), None)) is None:
            return None
        steps_since = max(0, heartbeat.beats - save.beats)  # The sample may be older than the save.
        if save.step is not None and heartbeat.step is not None and 0 <= heartbeat.step - save.step < 2**62:
            steps_since = heartbeat.step - save.step
        return LastSave(save.step, round(max(0, now - save.at), 2), steps_since, self.saves[-1].bad_saves)
