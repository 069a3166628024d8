"""The messages between nodes. `Gossip` goes over UDP, and each `Request` over TCP.

This format is released: daemons of different versions share a mesh. `packets` encodes and signs the messages.
"""

from enum import Enum, IntEnum
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from watchdog.core.checks.readings import NodeReadings, Series
from watchdog.core.checks.review_plan import Reason
from watchdog.core.checks.warnings import CheckWarning
from watchdog.core.limits import MAX_WORLD_SIZE
from watchdog.core.retries.votes import Vote
from watchdog.core.samples import NodeStatus, RankReport
from watchdog.core.saves.orders import SaveOrder
from watchdog.core.slowdowns.orders import TimingOrder
from watchdog.core.startup.launcher_table import Launcher
from watchdog.core.startup.nccl_network import ConnectionTarget
from watchdog.core.startup.rank_conflicts import RankClaim
from watchdog.core.verdicts import AttemptId, Finding, Verdict

MAX_SPANS = 32
MAX_PIDS = 16
MAX_LEASE_KEYS = 64
MAX_JOB_NAME = 256
MAX_DIRECTIVES = 4  # Besides the pause.
BUCKETS = 64  # A member table has this many checksums, so that a sync fetches only the parts that differ.

Address = tuple[str, int]
Name = Annotated[str, Meta(max_length=64)]
Count = Annotated[int, Meta(ge=0, lt=2**62)]
_Rank = Annotated[int, Meta(ge=0, lt=MAX_WORLD_SIZE)]
Spans = Annotated[tuple[tuple[_Rank, _Rank], ...], Meta(max_length=MAX_SPANS)]  # Ranges of ranks, with both ends.


class Refused(Exception):
    """Raised to drop a message. The argument is the reason, as one word that becomes a metric's label."""


class Message(Struct, frozen=True, omit_defaults=True):
    """The base of the messages and their parts. Fields that have their default value are not sent."""


class MemberState(IntEnum):
    """A member's state, as in SWIM. Within one incarnation, a higher value overrides a lower one."""

    ALIVE = 0
    SUSPECT = 1
    LOST = 2
    LEFT = 3  # It sent a leave message, or a restarted daemon now answers at its address.


class Member(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """An entry in the member table: one daemon's part in one job. Sent as an array, so new fields go at the end."""

    id: Name  # Random for each job on each run of a daemon.
    incarnation: Count  # Only the member itself raises it: to change this entry, or to refute a suspicion.
    node: Name
    ranks: Spans = ()  # The member's ranks in its current attempt, alive or not.
    running: bool = False  # At least one of the member's ranks is alive.
    observe: bool = False  # The member asks for observe mode.
    address: tuple[Name, Annotated[int, Meta(ge=0, lt=2**16)]] = ("", 0)  # Set by the receiver of its packet.
    state: MemberState = MemberState.ALIVE
    accuser: Name = ""  # The id of the member that declared it suspect or lost.
    cancelled: bool = False  # Its sidecar was recently signalled to end the job.
    restarts: Count = 0  # Its `meshdog run --restarts`.
    relays: bool = False  # It takes `Relay` and `Survey`, which a daemon of an earlier release refuses.

    @property
    def present(self) -> bool:
        """Return whether the member is alive or only suspect. One that is lost or has left is called absent."""
        return self.state <= MemberState.SUSPECT

    def via(self, sender: Address) -> "Member":
        """Return this entry as received from `sender`: a loopback address in it means the sender's machine."""
        if self.address[0].startswith(("127.", "::1")) and not sender[0].startswith(("127.", "::1")):
            return replace(self, address=(sender[0], self.address[1]))
        return self


class Pids(Message, frozen=True, array_like=True):
    """The pids of a daemon's live ranks, for another daemon on the same machine to check. Part of `Gossip`."""

    namespace: Name  # Identifies the boot and the namespaces in which the pids are valid.
    processes: Annotated[tuple[tuple[Count, int], ...], Meta(max_length=MAX_PIDS)]  # Each pid with its start time.


class Directive(Message, frozen=True, array_like=True):
    """An instruction for the whole job, such as a pause. Part of `Gossip`."""

    kind: Annotated[str, Meta(max_length=16)]
    serial: Count  # Of two directives of one kind, the higher serial wins.
    left_s: Annotated[float, Meta(ge=0)]  # 0 once it has ended.
    payload: Annotated[str, Meta(max_length=32)] = ""


class JobName(Message, frozen=True, array_like=True, order=True):
    """What one rank calls its job. Part of `Gossip`."""

    rank: _Rank
    text: Annotated[str, Meta(max_length=MAX_JOB_NAME)]


class Gossip(Message, frozen=True, array_like=True):
    """The only datagram. Any member sends it, with its own state, as a ping, ack, join request or challenge.

    If `wants_answer` is set, the answer is a `Gossip` with `echo`, or a challenge if `to` is not the receiver's id.
    It is sent as an array, so new fields go at the end, where older readers ignore them.
    """

    job: Name  # The `JobKey.label`.
    sender: Member  # The sender's own entry.
    to: Name  # The receiver's member id. Empty in a join request.
    seq: Count  # Rises with each of the sender's messages, so that replays can be detected.
    sent: float  # The sender's clock. Only the sender reads it, when it comes back as `echo`.
    attempt: AttemptId  # The sender's current attempt.
    age_s: float = 0  # The age of the sender's oldest live rank of this job, or 0 if it has none.
    beats: Count = 0  # A counter that rises whenever any rank of the job beats.
    trained: bool = False  # A rank of the attempt has beaten on the sender's node, or `advanced` is set.
    advanced: bool = False  # A rank on some node has been seen to step twice in the attempt.
    digest: int = 0  # The checksum of the sender's member table.
    status: NodeStatus = NodeStatus()  # What the sender's ranks are doing.
    wants_answer: bool = False  # Set in a ping or a join request.
    echo: float | None = None  # In an answer (an ack): the `sent` of the message that it answers.
    broadcasts: tuple[Member, ...] = ()  # Entries of the sender's member table, mostly those that changed recently.
    verdict_tag: Name = ""  # The tag of the sender's latest verdict, so that the receiver can see if it lacks one.
    pause: tuple[Count, Annotated[float, Meta(ge=0)]] = (0, 0)  # The pause directive's serial and `left_s`.
    closed: bool = False  # The attempt has a verdict, or all its processes on the sender's node have exited.
    closed_s: float | None = None  # In an answer: only a process older than this belongs to the closed `attempt`.
    origin: Name = ""  # If the sender's processes are left over from an earlier attempt, that attempt's random id.
    verdict: Verdict | None = None  # A verdict that is new, or that the receiver lacks.
    probe_target: Name = ""  # In an indirect ping: the id of the member that the receiver is asked to ping.
    indirect_ack: Name = ""  # The result of an indirect ping: the id of the member that has just answered.
    hosts: tuple[Name, ...] = ()  # Names of the rendezvous host. With `job`, they identify the job if `to` does not.
    is_challenge: bool = False  # This replies to a message that lacked the sender's member id.
    former_id: Name = ""  # In a challenge: the `to` of the message that caused it. That id has left this address.
    pids: Pids | None = None  # The sender's live ranks. Sent only to a daemon on the same machine.
    directives: Annotated[tuple[Directive, ...], Meta(max_length=MAX_DIRECTIVES)] = ()  # All but the pause.
    warnings_digest: Count = 0  # The checksum of the attempt's warnings about readings, or 0 if it has had none.
    name: JobName | None = None  # Only for a short while after the sender has learnt of another name.

    @property
    def has_live_ranks(self) -> bool:
        """Whether the sender had any. Its `running` alone is out of date from its last rank's exit to its next tick."""
        return self.sender.running and self.age_s != 0


class OpenWarning(Message, frozen=True):
    """A warning that has not been resolved, with its incident's id. Part of `AnnounceWarnings`."""

    id: str
    finding: Finding


class Request(Message, frozen=True):
    """The base of the requests over TCP. Each gets one answer, which is None if its job or attempt is unknown.

    Each subclass's tag and field names are released. The tags are pinned with `tag=`, so a class may be renamed but its
    tag may not. Pin a field with `field(name=...)` if you rename it.
    """

    to: str  # The receiver's member id, or empty if the request identifies the job in another way.
    sender: str  # The sender's member id.
    attempt_random_id: str = field(name="nonce")  # Empty if the request is not about one attempt.


class Purpose(str, Enum):
    """Why a roll call is made, which decides how much the reports hold."""

    STATUS = "status"  # For a command or a page that shows the job.
    JUDGE = "judge"  # For the judge, which may issue a verdict.
    STACKS = "stacks"  # For the stacks that can be taken without a signal.
    STACKS_BY_SIGNAL = "autopsy"  # The job is condemned, so stacks may be taken by signal.
    EVIDENCE = "evidence"  # For the report that was taken before the kill.


# `unknown_values` refers to this class and to its field `purpose` by name.
class RollCall(Request, frozen=True, tag="RollCall"):
    """Sent by any node that needs a report on every rank of an attempt. The answer is a `NodeReport`."""

    purpose: Purpose
    urgent: bool = False  # A rank has just failed, so report in full even on ranks that made progress a moment ago.
    missing: tuple[str, ...] = ()  # The ids of silent members, whose last status and reachability the caller wants.
    with_readings: bool = False  # The caller wants the last few readings too.
    # If set, the answer is `NodeTimes`. It is a field because an earlier release would refuse a new kind of request.
    timing: TimingOrder | None = None
    is_preliminary: bool = False  # Slow readings may be left out, since the caller asks again before any verdict.


class FetchEvidence(Request, frozen=True, tag="FetchEvidence"):
    """Sent to a verdict's issuer by each node that has received the verdict. The answer is an `EvidenceBundle`."""


class AnnounceWarnings(Request, frozen=True, tag="Announce"):
    """Sent to all members by the node that makes the roll calls, with the job's open warnings. The answer is True."""

    warnings: tuple[OpenWarning, ...]


class FetchMembers(Request, frozen=True, tag="FetchCards"):
    """Sent to a peer whose member table differs: the pull half of memberlist's push/pull.

    The answer is the peer's `Member` entries in every bucket whose checksum differs from the one given here.
    """

    buckets: Annotated[tuple[int, ...], Meta(min_length=BUCKETS, max_length=BUCKETS)]


class FindJob(Request, frozen=True, tag="Knock"):
    """Sent to a daemon from which no gossip arrives, to find out why. The answer is its member id in this job."""

    job: str
    hosts: tuple[str, ...]


class Handoff(Request, frozen=True, tag="Bequest"):
    """Sent to a few peers by a sidecar that is about to exit, with its exited ranks' reports. The answer is True."""

    ranks: tuple[RankReport, ...]


class CompareRanks(Request, frozen=True, tag="Compare"):
    """Sent to the seeds by a node whose job has not started to train, with the ranks that it runs.

    The answer is a list of texts, one for each duplicate rank or differing world size that the receiver knows of.
    """

    label_without_size: str = field(name="kin")
    hosts: tuple[str, ...]
    claims: Annotated[tuple[RankClaim, ...], Meta(max_length=2)]


class CheckIn(Request, frozen=True, tag="Muster"):
    """Sent to the coordinator by `meshdog run` or `meshdog doctor` at launch. The answer is a `CheckInReply`."""

    launch: str  # A label that all the launchers of one job share.
    launcher: Launcher


class DescribeNode(Request, frozen=True, tag="Describe"):
    """Sent by a node that checks the network. The answer is `NodeFacts`: interfaces, settings and versions."""


class TryTargets(Request, frozen=True, tag="Reach"):
    """Sent by a node that checks the network. The answer lists the targets that the receiver cannot reach."""

    targets: Annotated[tuple[ConnectionTarget, ...], Meta(max_length=1024)]


class Echo(Request, frozen=True, tag="Echo"):
    """Sent to test whether an address can be reached. The answer is True if the member `to` is there."""


class LeaseRequest(Request, frozen=True, tag="AlertClaim"):
    """Sent by a node that wants to be the one to send an alert, or that has sent it.

    The answer is "go", "wait", "done" or "open": see `sender_lease`.
    """

    keys: Annotated[tuple[Annotated[str, Meta(max_length=128)], ...], Meta(min_length=1, max_length=MAX_LEASE_KEYS)]
    position: int = 0  # The sender's position in the `SenderOrder`. If two nodes ask at once, the lower wins.
    port: Annotated[int, Meta(ge=0, lt=2**16)] = 0  # The sender's mesh port, to which a later `done` request goes.
    done: bool = False  # The alert has been sent.


class AskForSave(Request, frozen=True, tag="AskForSave"):
    """Sent to the node of rank 0, and repeated with the same id while the answer, a `SaveResult`, is pending."""

    id: Name
    reason: Name
    stop: bool = False


class OrderSave(Request, frozen=True, tag="OrderSave"):
    """Sent to every node by the node of rank 0, at each stage of a save. The answer has a `RankSave` for each rank."""

    order: SaveOrder


class RestartVote(Request, frozen=True, tag="RestartVote"):
    """Sent to the leader, again and again, by each `meshdog run` after a verdict. The answer is a `VoteReply`."""

    restart: Count  # The number of the restart.
    seq: Count  # Rises with each of the sender's votes.
    vote: Vote
    hold_s: Annotated[float, Meta(ge=0)] = 0  # How long the leader may wait for a decision before it answers.


class SendReadings(Request, frozen=True, tag="SendReadings"):
    """Sent to the node of the next rank in a check's group, with new readings to compare. The answer is True."""

    series: tuple[Series, ...]


class AskForReview(Request, frozen=True, tag="AskForReview"):
    """Sent to an earlier node in the order of ids, which reviews the job or passes it on. The answer is if it will."""

    reasons: tuple[Reason, ...]


class FetchReadings(Request, frozen=True, tag="FetchReadings"):
    """Sent to all members by the node that reviews the job. The answer is a `ReadingsReport`."""

    reasons: tuple[Reason, ...]
    warnings_digest: Count  # As in `Gossip`.


class ReadingsReport(Message, frozen=True):
    """All that a node keeps of its ranks' readings."""

    readings: NodeReadings
    ranks: tuple[tuple[_Rank, _Rank], ...] = ()  # The ranks that it speaks for, whether or not they have readings.
    warnings: tuple[CheckWarning, ...] = ()  # Its latest of each kind, unless the caller has the same.
    is_late: bool = False  # A hook did not answer in time, so its last readings may be missing.


class FetchHashes(Request, frozen=True, tag="FetchHashes"):
    """Sent to two nodes whose readings differ, to name the parameters. The answer is that reading's `Hashes`."""

    rank: int
    check: str
    index: int


class AnnounceChecks(Request, frozen=True, tag="AnnounceChecks"):
    """Sent to all members by a node that has raised or resolved a warning about readings. The answer is True."""

    warnings: tuple[CheckWarning, ...]


class FetchWarnings(Request, frozen=True, tag="FetchWarnings"):
    """Sent to a node whose gossip has another `warnings_digest`. The answer is its `CheckWarning` of each kind."""


Relayable = RollCall | AnnounceWarnings | OrderSave | FetchReadings | AnnounceChecks | Echo
_Seconds = Annotated[float, Meta(ge=0, le=600)]


class Relay(Request, frozen=True, tag="Relay"):
    """Sent to a member of a large job, to have it ask some others. The answer is a `RelayReply`.

    It is repeated with the same `id`, and without the request and its members, until the last reply has come.
    """

    id: Name
    request: Relayable | None = None  # The relay changes only its `to`.
    members: tuple[Name, ...] = ()  # The ids of the members to ask. The relay always answers for itself too.
    timeout_s: _Seconds = 0  # For one call to one of them.
    retry_s: _Seconds = 0  # For how long to repeat such a call.
    left_s: _Seconds = 0  # After this, nobody wants the answers, so the request must not be passed on.
    fetched: Count = 0  # How many `PackedAnswers` the sender has.


class PackedAnswers(Message, frozen=True, array_like=True):
    """Several members' answers, compressed together. Relays pass them up without decoding them."""

    members: tuple[Name, ...]
    data: bytes  # For each member its answer, or None if it refused.


class RelayReply(Message, frozen=True):
    """The answers that a relay has got since its last reply."""

    answers: tuple[PackedAnswers, ...] = ()
    is_last: bool = False


class Survey(Request, frozen=True, tag="Survey"):
    """Sent down a tree in place of a large job's routine roll call. The answer is a `Summary`.

    `sender` stays the node that makes the survey. The receiver also asks the members whose ids lie in a range.
    """

    first: Name = ""
    last: Name = ""  # Empty if the receiver answers only for itself.
    above: Annotated[
        tuple[Name, ...], Meta(max_length=32)
    ] = ()  # The relays that it came through, which need no asking.
    left_s: _Seconds = 0  # The time that the receiver has for the others.


class TimeSuspect(Request, frozen=True, tag="TimeSuspect"):
    """Sent to the node of rank 0 if a survey shows a rank that may be a straggler. The answer is True."""

    rank: _Rank


CheckRequest = SendReadings | AskForReview | FetchReadings | FetchHashes | AnnounceChecks | FetchWarnings
_JobRequest = RollCall | FetchEvidence | AnnounceWarnings | FetchMembers | Handoff | AskForSave | OrderSave
_DiagnosticRequest = FindJob | CompareRanks | DescribeNode | TryTargets | Echo
_TreeRequest = Relay | Survey | TimeSuspect
AnyRequest = _JobRequest | _DiagnosticRequest | CheckIn | LeaseRequest | RestartVote | CheckRequest | _TreeRequest
