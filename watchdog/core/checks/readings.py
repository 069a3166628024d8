"""The readings that hooks send and nodes exchange, and what a daemon keeps of one rank's."""

from typing import Annotated

from msgspec import Meta, field
from msgspec.structs import replace

from watchdog.common import check_protocol
from watchdog.common.check_protocol import HASH_CHARS, MAX_CHECKS, MAX_NAMED_PARAMETERS
from watchdog.core.limits import MAX_WORLD_SIZE
from watchdog.core.samples import Int64, Sample

_Count = Annotated[int, Meta(ge=0, lt=2**62)]
_Rank = Annotated[int, Meta(ge=0, le=2**31)]
_Word = Annotated[str, Meta(max_length=16)]


class Reading(Sample, frozen=True, array_like=True, gc=False):
    """One rank's reading for one check. Sent as an array, so new fields go at the end."""

    index: _Count
    digest: _Count
    step: Int64 | None = None  # The label of the last beat, or for losses of the last loss.
    losses: _Count = 0  # How many different losses with many digits the digest covers.
    collectives: _Count = 0  # How many the group had issued.
    save_calls: _Count = 0  # Calls of `should_save()` so far.
    updates: _Count = 0  # At a beat: optimizer steps so far.
    gradient: _Count = 0  # The digest of a few gradients in the step that followed, or 0.
    step_is_counted: bool = False  # `step` is the hook's own count.

    @property
    def scripts_step(self) -> int | None:
        return None if self.step_is_counted else self.step


class Series(Sample, frozen=True, array_like=True, gc=False):
    """One rank's readings for one check, oldest first."""

    check: _Word
    kind: _Word  # See `CheckKind`.
    rank: _Rank
    size: _Rank  # How many ranks the check's group has.
    readings: tuple[Reading, ...]
    source: _Word = ""  # See `Source`.


class Nonfinite(Sample, frozen=True):
    """The first of a rank's losses that were NaN or infinite."""

    index: _Count
    step: Int64 | None = None
    is_nan: bool = True
    save_calls: _Count = 0  # Calls of `should_save()` before the last finite loss.
    is_over: bool = False  # Its losses have been finite for a while.
    rank: _Rank = 0  # The daemon fills it in.


class NodeReadings(Sample, frozen=True):
    """The readings of one node's ranks."""

    node: str = ""
    series: tuple[Series, ...] = ()
    nonfinite: tuple[Nonfinite, ...] = ()


class Hashes(Sample, frozen=True):
    """The parameters behind one reading, each with its own hash."""

    names: tuple[str, ...]
    hashes: str

    def differing_from(self, other: "Hashes") -> list[str]:
        parts = (slice(number * HASH_CHARS, (number + 1) * HASH_CHARS) for number in range(len(self.names)))
        return [name for name, part in zip(self.names, parts, strict=True) if self.hashes[part] != other.hashes[part]]


class HookReading(Sample, frozen=True):
    """A reading as a hook sends it, with what its `Series` and `Hashes` need."""

    check: _Word
    kind: _Word
    rank: _Rank  # According to torch.
    size: _Rank
    next_rank: _Rank  # The group's next member, whose node compares this reading with its own.
    index: _Count
    digest: _Count
    source: _Word = ""
    step: Int64 | None = None
    losses: _Count = 0
    collectives: _Count = 0
    save_calls: _Count = 0
    updates: _Count = 0
    gradient: _Count = 0
    step_is_counted: bool = False
    hashes: Annotated[str, Meta(max_length=HASH_CHARS * MAX_NAMED_PARAMETERS)] = ""
    # Only with the first reading of a check on each connection.
    names: Annotated[tuple[Annotated[str, Meta(max_length=200)], ...], Meta(max_length=MAX_NAMED_PARAMETERS)] = ()

    @property
    def reading(self) -> Reading:
        return Reading(*(getattr(self, name) for name in Reading.__struct_fields__))


class HookReadings(Sample, frozen=True):
    """What a hook has not sent before."""

    readings: list[HookReading] = field(default_factory=list)
    nonfinite: Nonfinite | None = None


class RankReadings:
    """What one rank's hook has sent."""

    def __init__(self) -> None:
        self.changes = 0  # Rises whenever something arrives.
        self._by_check: dict[str, list[HookReading]] = {}  # In the order of their last readings.
        self._nonfinite: Nonfinite | None = None

    def add(self, sent: HookReadings) -> None:
        self.changes += 1
        self._nonfinite = sent.nonfinite
        for reading in sent.readings:
            kept = self._by_check[reading.check] = self._by_check.pop(reading.check, [])
            if not kept or reading.index > kept[-1].index:  # After a reconnection, the hook sends all again.
                check_protocol.keep(kept, replace(reading, names=()) if kept else reading)
            if len(self._by_check) > MAX_CHECKS:
                del self._by_check[next(iter(self._by_check))]

    def series(self, rank: int) -> list[Series]:
        """Return the series. If torch gives this process another rank, its groups are not the job's, so return none."""
        return [
            Series(check, first.kind, rank, first.size, tuple(reading.reading for reading in kept), first.source)
            for check, kept in self._by_check.items()
            if (first := kept[0]).rank == rank and first.size <= MAX_WORLD_SIZE
        ]

    def next_rank(self, check: str) -> int:
        return self._by_check[check][0].next_rank

    def nonfinite(self, rank: int) -> Nonfinite | None:
        return self._nonfinite and replace(self._nonfinite, rank=rank)

    def hashes(self, check: str, index: int) -> Hashes | None:
        kept = self._by_check.get(check, [])
        return next((Hashes(kept[0].names, reading.hashes) for reading in kept if reading.index == index), None)
