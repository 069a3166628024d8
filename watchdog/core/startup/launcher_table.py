"""The coordinator's side of the launcher check-in, by which a job's sidecars meet before any rank exists."""

import itertools
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from watchdog.core.startup.nccl_network import Check
from watchdog.core.verdicts import Finding

_MAX_LAUNCHERS = 1 << 17
_MAX_IDS_PER_KEY = 64
_Text = Annotated[str, Meta(max_length=64)]
_Key = tuple[str, int | None]


class Launcher(Struct, frozen=True, omit_defaults=True):
    """One launcher's check-in."""

    id: _Text
    node: _Text
    port: int
    index: int | None = field(name="place", default=None)  # Its node rank or task number, if it has one.
    state: Literal["waiting", "training", "gone", "failed"] = "waiting"
    finding: Finding | None = None
    incident: _Text = ""
    checks: tuple[Check, ...] = ()  # Only `meshdog doctor` sends these.
    observe: bool = False
    has_restarts: bool = False  # It was started with `--restarts`.
    has_peers: bool = False  # It has restarts, and has started a rank of a job with several.
    is_leaving: bool = False  # It has restarts, but has failed with no verdict, and so will not vote on one.

    @property
    def key(self) -> _Key:
        """Return the launcher's index, or else its node's name. A duplicate or a replacement has the same key."""
        return (self.node, None) if self.index is None else ("", self.index)


class CheckInReply(Struct, frozen=True, omit_defaults=True):
    """The coordinator's reply to a check-in."""

    present: int  # How many launchers have checked in.
    nodes: tuple[str, ...] = ()  # Some nodes that have checked in. Empty once there are enough launchers.
    missing: tuple[int, ...] = ()  # Some of the indexes that have not checked in.
    finding: Finding | None = None  # The failure of a launcher that the job needs.
    incident: _Text = ""
    checks: tuple[Check, ...] | None = None  # The result of `meshdog doctor`, once it is complete.
    observe: bool = False  # Some node is in observe mode, so all must be.
    addresses: tuple[tuple[str, int], ...] = ()  # Some launchers' addresses, for electing the sender of an alert.
    coordinator: Launcher | None = None
    # The rest is sent only to launchers that have restarts.
    without_restarts: _Text = ""  # The node of a launcher that allows no restart.
    departed: _Text = ""  # The node of a launcher that has left.
    has_peers: bool = False  # Some launcher's ranks have peers, so the launchers are not independent.
    may_have_peers: bool = False  # Some launcher is still starting, and no training has begun.


class LauncherTable:
    """The launchers that have checked in, and the first failure that leaves the job with too few."""

    def __init__(self, min_launchers: int, max_launchers: int, incident: str) -> None:
        self._incident = incident  # The id under which every node records the verdict if launchers stay missing.
        self.launchers: dict[_Key, Launcher] = {}
        self.failure: Launcher | None = None
        self.checks: tuple[Check, ...] | None = None  # The result of `meshdog doctor`. Once set, every reply has it.
        self.ids_sent_checks: set[str] = set()  # The ids of the launchers that have been sent `checks`.
        self._min_launchers, self._max_launchers = min_launchers, max_launchers
        self._failed: set[_Key] = set()
        self._running_ids: dict[_Key, set[str]] = {}
        self._not_notified: set[_Key] = set()  # Launchers that have not checked in since the failure.
        self._replacement_ids: set[str] = set()
        self._without_restarts = self._departed = ""
        self._has_peers = False
        self._waiting: set[_Key] = set()
        self._training = self._observed = False  # Whether any launcher has reported training, or observe mode.

    @property
    def all_notified(self) -> bool:
        """Return whether every launcher has been sent the failure, or training has begun and none needs it."""
        return self._training or (len(self.launchers) >= self._min_launchers and not self._not_notified)

    def check_in(self, launcher: Launcher) -> CheckInReply:
        """Record a check-in, and return the reply to it."""
        key = launcher.key
        before = self.launchers.get(key)
        if before is not None and before.id != launcher.id and self.failure is not None:
            self._replacement_ids.add(launcher.id)  # This launcher started after the failure, so do not end it.
        if before is not None or len(self.launchers) < _MAX_LAUNCHERS:
            self.launchers[key] = launcher
        self._training |= launcher.state == "training"
        self._observed |= launcher.observe
        self._note_restarts(launcher)
        if self._count_failure(launcher) and self.failure is None:
            self.failure = launcher
            self._not_notified = {other.key for other in self.launchers.values() if other.state == "waiting"}
        self._not_notified.discard(key)
        if self.checks is not None:
            self.ids_sent_checks.add(launcher.id)
        reply = replace(self._reply_to(launcher), observe=self._observed, checks=self.checks)
        return self.add_restart_facts(reply) if launcher.has_restarts else reply

    def add_restart_facts(self, reply: CheckInReply) -> CheckInReply:
        """Return the reply with the fields that are sent only to launchers that have restarts."""
        is_starting = not self._training and (bool(self._waiting) or len(self.launchers) < self._min_launchers)
        reply = replace(reply, has_peers=self._has_peers, may_have_peers=is_starting)
        return replace(reply, without_restarts=self._without_restarts, departed=self._departed)

    def _note_restarts(self, launcher: Launcher) -> None:
        """Record what decides whether the launchers can restart together."""
        self._has_peers |= launcher.has_peers
        self._without_restarts = self._without_restarts or ("" if launcher.has_restarts else launcher.node)
        self._departed = self._departed or (launcher.node if launcher.is_leaving else "")
        if launcher.state == "waiting" and launcher.key in self.launchers:
            self._waiting.add(launcher.key)
        else:
            self._waiting.discard(launcher.key)

    def _count_failure(self, launcher: Launcher) -> bool:
        """Update which launchers have failed, and return whether this one's failure leaves the job too few.

        The job can do without a duplicate that was started by mistake, a spare node, or an elastic job's extra node.
        """
        key = launcher.key
        running = self._running_ids.setdefault(key, set()) if key in self.launchers else set()
        if launcher.state in ("failed", "gone"):
            running.discard(launcher.id)
        elif len(running) < _MAX_IDS_PER_KEY:
            running.add(launcher.id)
        if launcher.state != "failed" or running:
            self._failed.discard(key)
            return False
        self._failed.add(key)
        return max(self._max_launchers, len(self.launchers)) - len(self._failed) < self._min_launchers

    def _reply_to(self, launcher: Launcher) -> CheckInReply:
        if self.failure is not None and not self._training and launcher.id not in self._replacement_ids:
            return CheckInReply(len(self.launchers), finding=self.failure.finding, incident=self.failure.incident)
        if len(self.launchers) >= self._min_launchers:
            return CheckInReply(len(self.launchers), incident=self._incident)  # Sent in case a node expects more.
        indexes = range(self._min_launchers) if launcher.index is not None else ()
        missing = [index for index in indexes if ("", index) not in self.launchers]
        nodes = sorted({other.node for other in itertools.islice(self.launchers.values(), 8)})
        return CheckInReply(len(self.launchers), tuple(nodes), tuple(missing[:64]), incident=self._incident)
