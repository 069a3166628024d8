"""What the judge produces: findings, decisions and verdicts, and the order in which competing verdicts win."""

from collections.abc import Iterable
from enum import Enum, Flag, IntEnum, auto
from functools import cache
from typing import Annotated

from msgspec import Meta, Struct, field

from watchdog.core.failures import Failure
from watchdog.core.samples import LastSave, RankReport
from watchdog.core.states import JobStatus

SETTLE_S = 2.0  # For this long a verdict may be replaced by a better one. Gossip needs far less to reach every node.
PREEMPTED = "preempted"  # A `new_kind`. See `core/saves/preemption.py`.
SAVE_WARNING = "save_warning"  # A `new_kind`: a save failed, or will not fit the time that there will be.
# These `new_kind`s are warnings that a job trains wrongly, or verdicts if `end_on` has them. See `core/checks`.
CHECK_KINDS = DIVERGED, SAME_DATA, NONFINITE = "diverged", "same_data", "nonfinite"
SEVERITIES = ("critical", "warning", "info", "silent")


class Trait(Flag):
    """The ways in which kinds of incident are treated differently."""

    JOB_WARNING = auto()  # A warning about the job, found by a roll call. It ends nothing.
    HARDWARE_WARNING = auto()  # A warning about the hardware of the node that raised it. It ends nothing.
    STALL_TIME = auto()  # The wait before the verdict counts as time lost to stalls.
    MAY_RECOVER = auto()  # In observe mode the job may resume training, and is then judged again.
    RETRY = auto()  # The hook marks the failure as worth a retry, for a launcher that asks.
    DUMP_STACKS = auto()  # The stacks of workers and frozen ranks are taken before the kill.
    ASK_NCCL = auto()  # NCCL's own report is taken before the kill, if `nccl_ras` is on.
    HARDWARE_NOTES = auto()  # GPU and link faults from the same time are added to the finding, as possible causes.
    NOT_CANCELLED = auto()  # The verdict is never marked as cancelled, even if the scheduler had asked the job to end.
    CRITICAL = auto()  # The incident's alerts have the severity `critical`.


_STANDSTILL = Trait.STALL_TIME | Trait.MAY_RECOVER | Trait.DUMP_STACKS


class Kind(str, Enum):
    """Every kind of verdict and warning, with its traits. docs/verdicts.md says what each means."""

    CRASH = "crash", Trait.HARDWARE_NOTES
    ABORT = "abort", Trait.RETRY | Trait.NOT_CANCELLED
    MANUAL = "manual", Trait.DUMP_STACKS | Trait.NOT_CANCELLED
    GPU_FAULT = "gpu_fault", Trait.RETRY | Trait.DUMP_STACKS | Trait.NOT_CANCELLED | Trait.CRITICAL
    LEFT_EARLY = "left_early", Trait.STALL_TIME | Trait.DUMP_STACKS
    DESYNC = "desync", _STANDSTILL | Trait.ASK_NCCL
    NODE_LOST = "node_lost", Trait.STALL_TIME | Trait.MAY_RECOVER | Trait.RETRY | Trait.CRITICAL
    HANG = "hang", _STANDSTILL | Trait.RETRY | Trait.ASK_NCCL | Trait.HARDWARE_NOTES
    STARTUP = "startup", _STANDSTILL | Trait.RETRY | Trait.ASK_NCCL | Trait.HARDWARE_NOTES
    TEARDOWN = "teardown", _STANDSTILL
    STALL = "stall", Trait.JOB_WARNING
    STRAGGLER = "straggler", Trait.JOB_WARNING
    STEP_SKEW = "step_skew", Trait.JOB_WARNING
    UNWATCHED = "unwatched", Trait.JOB_WARNING
    GPU_WARNING = "gpu_warning", Trait.HARDWARE_WARNING
    LINK_WARNING = "link_warning", Trait.HARDWARE_WARNING

    _traits: Trait

    def __new__(cls, name: str, traits: Trait) -> "Kind":
        kind = str.__new__(cls, name)
        kind._value_, kind._traits = name, traits
        return kind

    def has(self, traits: Trait) -> bool:
        """Return whether this kind has any of these traits."""
        return bool(self._traits & traits)


KIND_NAMES = (*(kind.value for kind in Kind), PREEMPTED, SAVE_WARNING, *CHECK_KINDS)  # Every kind that users see.
WARNING_KINDS = {"gpu": Kind.GPU_WARNING, "link": Kind.LINK_WARNING}  # By the part that has a hardware fault.


@cache
def kinds_with(traits: Trait) -> tuple[Kind, ...]:
    """Return the kinds that have any of these traits. A kind equals its name, so `name in kinds_with(...)` works."""
    return tuple(kind for kind in Kind if kind.has(traits))


class Cause(IntEnum):
    """The kind of evidence behind a finding.

    If verdicts compete, the lowest cause wins, whichever came first, because a victim's error often arrives before the
    failure that caused it.
    """

    OPERATOR = 1  # `meshdog kill`.
    HARDWARE = 5  # A GPU fault.
    REQUEST = 10  # A rank called `abort()`.
    SIGNAL = 20  # A signal killed a rank.
    EXCEPTION = 30  # A rank raised an uncaught exception.
    STATUS = 40  # A rank exited with a non-zero status, without a Python shutdown.
    INFERRED = 50  # The culprit was worked out from how other ranks failed.
    TIMEOUT = 60  # A timeout ran out.
    COMMUNICATION = 70  # A communication error that nothing else explains.


class Culprit(Struct, frozen=True):
    """A rank that a finding blames."""

    rank: int
    node: str | None  # None for a rank that no daemon has seen.


def blame(*ranks: RankReport) -> tuple[Culprit, ...]:
    """Return these ranks as culprits, in rank order."""
    return tuple(Culprit(rank.rank, rank.node) for rank in sorted(ranks, key=lambda rank: rank.rank))


def blamed_nodes(kind: str, node: str, culprit_nodes: Iterable[str | None]) -> tuple[str, ...]:
    """Return the nodes that an incident blames. A hardware warning blames only the `node` that raised it."""
    if kind in kinds_with(Trait.HARDWARE_WARNING):
        return (node,)
    return tuple(sorted(set(filter(None, culprit_nodes))))


class Finding(Struct, frozen=True, omit_defaults=True):
    """What is wrong with a job, and who is to blame. It is the content of a verdict or a warning."""

    kind: Kind
    headline: str  # One line. It contains no stack and no exception text, so any user may read it.
    culprits: tuple[Culprit, ...] = ()  # The ranks to blame.
    suspects: tuple[int, ...] = ()  # The ranks that may be to blame, if no culprit stands out.
    detail: str = ""  # Private text that completes the headline: an exception, or the reason given to `abort()`.
    notes: tuple[str, ...] = ()  # Lines of evidence, such as where each rank waits.
    advice: str = ""  # What the user should do.
    cause: Cause = Cause.TIMEOUT  # Decides which of two competing verdicts wins.
    restart: bool = True  # False if the launcher should not restart the job.
    sure: bool = True  # False if the blame rests on weaker evidence, such as stacks alone.
    budget: str = ""  # In a `stall` warning, the name of the timeout that is running.
    infrastructure: bool = False  # Hardware or the network is at fault, and not the job.
    cancelled: bool = False  # A person or a scheduler had asked the job to end.
    # The real kind, if earlier releases do not know it. `kind` then holds a stand-in that they do know.
    new_kind: Annotated[str, Meta(max_length=32)] = ""
    last_save: LastSave | None = None  # When the verdict was issued.
    fault_of: Annotated[str, Meta(max_length=32)] = ""  # See `FaultOf`. If empty, it follows from the kind.
    failure: Failure = Failure()

    @property
    def is_stop(self) -> bool:
        """Whether every rank has saved, and is exiting by itself."""
        return self.new_kind == PREEMPTED and self.kind is Kind.ABORT

    @property
    def overrides_observe(self) -> bool:
        """Whether the job is ended even in observe mode, because somebody asked for that."""
        return self.kind is Kind.MANUAL or self.is_stop

    @property
    def launcher_may_restart(self) -> bool:
        """Whether the ranks may be restarted in place. After a stop, the job is for its scheduler to retry."""
        return self.restart and not self.is_stop

    @property
    def kind_name(self) -> str:
        """The name of the real kind, as incidents and views show it."""
        return self.new_kind if self.new_kind.isascii() and self.new_kind.isidentifier() else self.kind.value

    @property
    def summary(self) -> str:
        return f"{self.headline}: {self.detail}" if self.detail else self.headline

    def severity(self, is_warning: bool) -> str:
        """Return the severity of its alerts, which is one of `SEVERITIES`."""
        if self.cancelled:
            return "silent"
        if self.infrastructure or self.kind.has(Trait.CRITICAL):
            return "critical"
        return "warning" if is_warning else "info"


class AttemptId(Struct, frozen=True, array_like=True):
    """Identifies one attempt of a job on every node."""

    number: Annotated[int, Meta(ge=0, lt=2**62)]  # Rises with each restart of the job.
    random_id: Annotated[str, Meta(max_length=32)]  # Random, so no later run repeats it. It is also the incident's id.


class Verdict(Struct, frozen=True, omit_defaults=True):
    """One daemon's decision to end an attempt. Gossip takes it to the job's other nodes."""

    attempt: AttemptId  # The attempt to end.
    issuer: str  # The member id of the daemon that issued it.
    finding: Finding  # The reason.
    observe: bool = False  # Report the verdict, but kill nothing.
    # The issuer will ask NCCL for a report, which needs live ranks, so the kill waits for the issuer's evidence.
    waits_for_evidence: bool = field(name="stay", default=False)

    @property
    def precedence(self) -> tuple[int, bool, int, str, str]:
        """The sort key of competing verdicts. The lowest wins, so every node settles on the same one."""
        first = self.finding.culprits[0].rank if self.finding.culprits else 2**31
        return self.finding.cause, self.finding.restart, first, self.attempt.random_id, self.issuer

    @property
    def tag(self) -> str:
        """A short id of this verdict, by which peers check that they hold the same one."""
        cause, restart, first, random_id, issuer = self.precedence
        return f"{random_id}-{issuer[:6]}{cause:d}-{restart:d}{first:x}"

    @staticmethod
    def random_id_in(tag: str) -> str:
        """Return the attempt's random id from a verdict's `tag`."""
        return tag.partition("-")[0]


class Budget(Struct, frozen=True):
    """A timeout that is running. `name` is the timeout's name, or `phase NAME`."""

    name: str
    limit_s: float
    used_s: float

    @property
    def left_s(self) -> float:
        return self.limit_s - self.used_s

    @property
    def phase(self) -> str | None:
        """The name of the phase, if this is a phase's budget."""
        return self.name.removeprefix("phase ") if self.name.startswith("phase ") else None


class Decision(Struct, frozen=True):
    """One rule's result. Its finding becomes the verdict once its budget has run out, or at once if it has none."""

    state: JobStatus
    summary: str  # One sentence for `meshdog status`.
    finding: Finding | None = None
    budget: Budget | None = None
    outer: Budget | None = None  # If work keeps restarting `budget`: the `busy` budget, which keeps running down.

    @property
    def left_s(self) -> float:
        """The time until the verdict is due. It is infinite if there is no finding."""
        if self.finding is None:
            return float("inf")
        return self.budget.left_s if self.budget is not None else 0

    @property
    def verdict(self) -> Finding | None:
        """The finding, if it is due now."""
        return self.finding if self.left_s <= 0 else None
