"""What the judge concludes, and the order that lets every node settle on the same conclusion."""

from collections.abc import Iterable
from enum import Enum, Flag, IntEnum, auto
from typing import Annotated

from msgspec import Meta, Struct

from watchdog.core.samples import RankReport
from watchdog.core.states import JobStatus

SETTLE_S = 2.0  # For this long a verdict may be replaced by a better one. Gossip needs far less to reach every node.
SEVERITIES = ("critical", "warning", "info", "silent")


class Trait(Flag):
    """The ways in which kinds of incident are treated differently."""

    JOB_WARNING = auto()  # It ends nothing, and comes from a roll call.
    HARDWARE_WARNING = auto()  # It ends nothing, and is about the node that raised it.
    STALL_TIME = auto()  # The wait before the verdict counts as time lost to stalls.
    MAY_RECOVER = auto()  # In observe mode the job may train on, and is then judged anew.
    RETRY = auto()  # The hook marks the failure as worth a retry, for a launcher that asks.
    DUMP_STACKS = auto()  # The stacks of workers and frozen ranks are taken before the kill.
    ASK_NCCL = auto()  # NCCL's own report is taken before the kill, if `nccl_ras` is on.
    HARDWARE_NOTES = auto()  # GPU and link faults at that time may explain it, and are added.
    NOT_CANCELLED = auto()  # It counts even if the scheduler had asked the job to end.
    CRITICAL = auto()  # Its alerts have the severity `critical`.
    NOT_THE_NODE = auto()  # It does not count against the culprit's node in `meshdog incidents --blamed`.


_STANDSTILL = Trait.STALL_TIME | Trait.MAY_RECOVER | Trait.DUMP_STACKS


class Kind(str, Enum):
    """Every kind of verdict and warning, with its traits. docs/verdicts.md says what each means."""

    CRASH = "crash", Trait.HARDWARE_NOTES
    ABORT = "abort", Trait.RETRY | Trait.NOT_CANCELLED | Trait.NOT_THE_NODE
    MANUAL = "manual", Trait.DUMP_STACKS | Trait.NOT_CANCELLED | Trait.NOT_THE_NODE
    GPU_FAULT = "gpu_fault", Trait.RETRY | Trait.DUMP_STACKS | Trait.NOT_CANCELLED | Trait.CRITICAL
    LEFT_EARLY = "left_early", Trait.STALL_TIME | Trait.DUMP_STACKS
    DESYNC = "desync", _STANDSTILL | Trait.ASK_NCCL
    NODE_LOST = "node_lost", Trait.STALL_TIME | Trait.MAY_RECOVER | Trait.RETRY | Trait.CRITICAL
    HANG = "hang", _STANDSTILL | Trait.RETRY | Trait.ASK_NCCL | Trait.HARDWARE_NOTES
    STARTUP = "startup", _STANDSTILL | Trait.RETRY | Trait.ASK_NCCL | Trait.HARDWARE_NOTES
    TEARDOWN = "teardown", _STANDSTILL
    STALL = "stall", Trait.JOB_WARNING | Trait.NOT_THE_NODE
    STRAGGLER = "straggler", Trait.JOB_WARNING
    STEP_SKEW = "step_skew", Trait.JOB_WARNING | Trait.NOT_THE_NODE
    UNWATCHED = "unwatched", Trait.JOB_WARNING | Trait.NOT_THE_NODE
    GPU_WARNING = "gpu_warning", Trait.HARDWARE_WARNING
    LINK_WARNING = "link_warning", Trait.HARDWARE_WARNING

    _traits: Trait

    def __new__(cls, name: str, traits: Trait) -> "Kind":
        kind = str.__new__(cls, name)
        kind._value_, kind._traits = name, traits
        return kind

    def has(self, traits: Trait) -> bool:
        """Return whether it has any of these traits."""
        return bool(self._traits & traits)


def kinds_with(traits: Trait) -> tuple[Kind, ...]:
    """Return the kinds that have any of these traits. A kind equals its name, so `name in kinds_with(...)` works."""
    return tuple(kind for kind in Kind if kind.has(traits))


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
    if kind in kinds_with(Trait.HARDWARE_WARNING):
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
        if self.infrastructure or self.kind.has(Trait.CRITICAL):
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

    @property
    def phase(self) -> str | None:
        """Return the name of the phase, if this is a phase's budget."""
        return self.name.removeprefix("phase ") if self.name.startswith("phase ") else None


class Decision(Struct, frozen=True):
    """One rule's answer. Its finding becomes the verdict when its budget has run out, or if it has none."""

    state: JobStatus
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
