"""The muster: before any rank exists, sidecars report to one of their number, which keeps this list."""

import itertools
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from watchdog.core.startup.nccl_network import Check
from watchdog.core.verdicts import Finding

_MAX_LAUNCHERS = 1 << 17
_MAX_IN_A_SEAT = 64
_Text = Annotated[str, Meta(max_length=64)]


class Launcher(Struct, frozen=True, omit_defaults=True):
    id: _Text
    node: _Text
    port: int
    place: int | None = None  # Its node rank or task number, where it is given one.
    state: Literal["waiting", "training", "gone", "failed"] = "waiting"
    finding: Finding | None = None
    incident: _Text = ""
    checks: tuple[Check, ...] = ()  # The doctor's.
    observe: bool = False

    @property
    def seat(self) -> tuple[str, int | None]:
        return (self.node, None) if self.place is None else ("", self.place)


class CheckInReply(Struct, frozen=True, omit_defaults=True):
    present: int
    nodes: tuple[str, ...] = ()  # Some of those that have come.
    missing: tuple[int, ...] = ()  # Some of the places that nobody has taken.
    finding: Finding | None = None
    incident: _Text = ""
    checks: tuple[Check, ...] | None = None
    observe: bool = False  # Some node only observes, so all do.
    addresses: tuple[tuple[str, int], ...] = ()  # Of some that have come, to agree with on who sends an alert.


class LauncherTable:
    def __init__(self, least: int, most: int, incident: str) -> None:
        """`incident` is the id under which all will record it, should some never come."""
        self._incident = incident
        self.launchers: dict[tuple[str, int | None], Launcher] = {}
        self.failure: Launcher | None = None
        self._least, self._most = least, most
        self._failed: set[tuple[str, int | None]] = set()
        self._standing: dict[tuple[str, int | None], set[str]] = {}  # By seat, those that have not failed.
        self._untold: set[tuple[str, int | None]] = set()
        self._later: set[str] = set()
        self._training = self._observed = False

    @property
    def all_told(self) -> bool:
        return self._training or (len(self.launchers) >= self._least and not self._untold)

    def hear(self, launcher: Launcher) -> CheckInReply:
        self._observed |= launcher.observe
        return replace(self._hear(launcher), observe=self._observed)

    def _is_fatal(self, launcher: Launcher) -> bool:
        """Not a second launch that was made by mistake, a spare node, or one that an elastic job can do without."""
        seat = launcher.seat
        standing = self._standing.setdefault(seat, set()) if seat in self.launchers else set()
        if launcher.state in ("failed", "gone"):
            standing.discard(launcher.id)
        elif len(standing) < _MAX_IN_A_SEAT:
            standing.add(launcher.id)
        if launcher.state != "failed" or standing:
            self._failed.discard(seat)
            return False
        self._failed.add(seat)
        return max(self._most, len(self.launchers)) - len(self._failed) < self._least

    def _hear(self, launcher: Launcher) -> CheckInReply:
        seat = launcher.seat
        before = self.launchers.get(seat)
        if before is not None and before.id != launcher.id and self.failure is not None:
            self._later.add(launcher.id)  # It replaces one that was ended, so the failure is not its own.
        if before is not None or len(self.launchers) < _MAX_LAUNCHERS:
            self.launchers[seat] = launcher
        self._training |= launcher.state == "training"
        if self._is_fatal(launcher) and self.failure is None:
            self.failure = launcher
            self._untold = {each for each, other in self.launchers.items() if other.state == "waiting"}
        self._untold.discard(seat)
        if self.failure is not None and not self._training and launcher.id not in self._later:
            return CheckInReply(len(self.launchers), finding=self.failure.finding, incident=self.failure.incident)
        if len(self.launchers) >= self._least:
            return CheckInReply(len(self.launchers), incident=self._incident)  # The asker may expect more of them.
        places = range(self._least) if launcher.place is not None else ()
        missing = [place for place in places if ("", place) not in self.launchers]
        nodes = sorted({each.node for each in itertools.islice(self.launchers.values(), 8)})
        return CheckInReply(len(self.launchers), tuple(nodes), tuple(missing[:64]), incident=self._incident)
