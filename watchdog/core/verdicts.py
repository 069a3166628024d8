"""What the judge concludes, and the order that lets every node settle on the same conclusion."""

from collections.abc import Iterable
from enum import Enum, IntEnum
from typing import Annotated

from msgspec import Meta, Struct

from watchdog.core.samples import RankReport

SETTLE_S = 2.0  # For this long a verdict may be replaced by a better one. Gossip needs far less to reach every node.
SEVERITIES = ("critical", "warning", "info", "silent")


class Kind(str, Enum):
    CRASH = "crash"
    ABORT = "abort"
    MANUAL = "manual"
    GPU_FAULT = "gpu_fault"
    LEFT_EARLY = "left_early"
    DESYNC = "desync"
    NODE_LOST = "node_lost"
    HANG = "hang"
    STARTUP = "startup"
    TEARDOWN = "teardown"
    STALL = "stall"
    STRAGGLER = "straggler"
    STEP_SKEW = "step_skew"
    UNWATCHED = "unwatched"
    GPU_WARNING = "gpu_warning"
    LINK_WARNING = "link_warning"


class Cause(IntEnum):
    """The lowest wins, whichever came first: a victim's error often arrives before the cause."""

    OPERATOR = 1
    HARDWARE = 5
    REQUEST = 10
    SIGNAL = 20
    EXCEPTION = 30
    STATUS = 40
    INFERRED = 50
    TIMEOUT = 60
    COMMUNICATION = 70


class Culprit(Struct, frozen=True):
    rank: int
    node: str | None  # None for a rank that no daemon has seen.


def blame(*ranks: RankReport) -> tuple[Culprit, ...]:
    return tuple(Culprit(rank.rank, rank.node) for rank in sorted(ranks, key=lambda each: each.rank))


def blamed_nodes(kind: str, node: str, culprit_nodes: Iterable[str | None]) -> tuple[str, ...]:
    """Of an incident. A warning about hardware is about the `node` that raised it, whoever uses that hardware."""
    if kind in (Kind.GPU_WARNING, Kind.LINK_WARNING):
        return (node,)
    return tuple(sorted(set(filter(None, culprit_nodes))))


class Finding(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    headline: str  # Free of stacks and exception text, so anybody may read it.
    culprits: tuple[Culprit, ...] = ()
    suspects: tuple[int, ...] = ()
    detail: str = ""
    notes: tuple[str, ...] = ()
    advice: str = ""
    cause: Cause = Cause.TIMEOUT
    restart: bool = True
    sure: bool = True
    budget: str = ""  # For a `stall` warning, the name of the one that runs.
    infrastructure: bool = False  # Hardware or the network is at fault, and not the job.
    cancelled: bool = False  # A person or a scheduler had asked the job to leave.
    new_kind: Annotated[str, Meta(max_length=32)] = ""  # Its real kind, where `kind` stands in for earlier releases.

    @property
    def kind_name(self) -> str:
        """Return the kind as incidents and views name it."""
        return self.new_kind if self.new_kind.isascii() and self.new_kind.isidentifier() else self.kind.value

    @property
    def summary(self) -> str:
        return f"{self.headline}: {self.detail}" if self.detail else self.headline

    def severity(self, is_warning: bool) -> str:
        if self.cancelled:
            return "silent"
        if self.infrastructure or self.kind in (Kind.GPU_FAULT, Kind.NODE_LOST):
            return "critical"
        return "warning" if is_warning else "info"


class AttemptId(Struct, frozen=True, array_like=True):
    number: Annotated[int, Meta(ge=0, lt=2**62)]
    nonce: Annotated[str, Meta(max_length=32)]  # Random, so never repeated in a later run. Also the incident's id.


class Verdict(Struct, frozen=True, omit_defaults=True):
    attempt: AttemptId
    issuer: str
    finding: Finding
    observe: bool = False
    stay: bool = False  # The issuer will ask NCCL for a report, so the kill waits for its evidence.

    @property
    def precedence(self) -> tuple[int, bool, int, str, str]:
        first = self.finding.culprits[0].rank if self.finding.culprits else 2**31
        return self.finding.cause, self.finding.restart, first, self.attempt.nonce, self.issuer

    @property
    def tag(self) -> str:
        cause, restart, first, nonce, issuer = self.precedence
        return f"{nonce}-{issuer[:6]}{cause:d}-{restart:d}{first:x}"

    @staticmethod
    def nonce_in(tag: str) -> str:
        return tag.partition("-")[0]


class Budget(Struct, frozen=True):
    """A wait that is being timed. `name` is the timeout's, or `phase NAME`."""

    name: str
    limit_s: float
    used_s: float

    @property
    def left_s(self) -> float:
        return self.limit_s - self.used_s


class Decision(Struct, frozen=True):
    """One rule's answer. Its finding becomes the verdict when its budget has run out, or if it has none."""

    state: str
    summary: str
    finding: Finding | None = None
    budget: Budget | None = None
    outer: Budget | None = None  # While work keeps renewing `budget`, the one that is really running down.

    @property
    def left_s(self) -> float:
        if self.finding is None:
            return float("inf")
        return self.budget.left_s if self.budget is not None else 0

    @property
    def verdict(self) -> Finding | None:
        return self.finding if self.left_s <= 0 else None
