"""The messages between nodes, and how they are signed."""

import hmac
import zlib
from collections.abc import Sequence
from enum import Enum, IntEnum
from functools import lru_cache
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from watchdog.core import unknown_values
from watchdog.core.limits import MAX_WORLD_SIZE
from watchdog.core.samples import NodeStatus, RankReport
from watchdog.core.startup.launcher_table import Launcher
from watchdog.core.startup.nccl_network import Target
from watchdog.core.startup.rank_conflicts import RankClaim
from watchdog.core.verdicts import AttemptId, Finding, Verdict

MAX_DATAGRAM = 1400
MAX_UNPACKED_BYTES = 64 << 20
MAX_SPANS = 32
MAX_PIDS = 16
MAX_DIRECTIVES = 4  # Besides the pause.
BUCKETS = 64
_MAGIC, _VERSION = b"MD", 1
_MAC_BYTES = 16
_HEADER_BYTES = len(_MAGIC) + 1 + _MAC_BYTES

Address = tuple[str, int]
Name = Annotated[str, Meta(max_length=64)]
Count = Annotated[int, Meta(ge=0, lt=2**62)]
_Slot = Annotated[int, Meta(ge=0, lt=MAX_WORLD_SIZE)]
Spans = Annotated[tuple[tuple[_Slot, _Slot], ...], Meta(max_length=MAX_SPANS)]
T = TypeVar("T")


class Refused(Exception):
    """A message that is dropped. The argument is one word for the metric: why."""


class Message(Struct, frozen=True, omit_defaults=True):
    pass


class MemberState(IntEnum):
    ALIVE = 0
    SUSPECT = 1
    LOST = 2
    LEFT = 3  # It said goodbye, or a later run of its daemon answers in its place.


class Member(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What the mesh knows of one node's part in one job."""

    id: Name  # Random for each job on each run of a daemon.
    incarnation: Count  # Only its owner raises it: to change the card, or to refute an accusation.
    node: Name
    ranks: Spans = ()
    running: bool = False
    observe: bool = False
    address: tuple[Name, Annotated[int, Meta(ge=0, lt=2**16)]] = ("", 0)  # Filled in by whoever hears from it.
    state: MemberState = MemberState.ALIVE
    accuser: Name = ""
    cancelled: bool = False  # Its sidecar has lately been signalled to end.

    @property
    def present(self) -> bool:
        return self.state <= MemberState.SUSPECT

    def as_told_by(self, teller: Address) -> "Member":
        """A loopback address in a rumour is on the teller's machine."""
        if self.address[0].startswith(("127.", "::1")) and not teller[0].startswith(("127.", "::1")):
            return replace(self, address=(teller[0], self.address[1]))
        return self


class Pids(Message, frozen=True, array_like=True):
    """A daemon's live ranks, as another daemon on the same machine can find them."""

    namespace: Name  # The boot and the namespaces in which these numbers hold.
    processes: Annotated[tuple[tuple[Count, int], ...], Meta(max_length=MAX_PIDS)]  # Each pid with its start time.


class Directive(Message, frozen=True, array_like=True):
    """An instruction for the whole job, such as a pause. Of two of one kind, the higher serial wins."""

    kind: Annotated[str, Meta(max_length=16)]
    serial: Count
    left_s: Annotated[float, Meta(ge=0)]  # 0 once it has ended.
    payload: Annotated[str, Meta(max_length=32)] = ""


class Gossip(Message, frozen=True, array_like=True):
    """Sent as an array, so new fields go at the end, where older readers ignore them."""

    job: Name
    sender: Member
    to: Name  # Without the receiver's id a message could be a replay, and earns only an invitation.
    seq: Count
    sent: float  # The sender's clock, which only the sender reads, when it comes back as `echo`.
    attempt: AttemptId
    age_s: float = 0  # Of its oldest live rank.
    beats: Count = 0
    trained: bool = False  # A rank of its attempt has beaten there.
    advanced: bool = False  # As `LocalAttempt.advanced`.
    digest: int = 0  # Of its table of members.
    status: NodeStatus = NodeStatus()
    wants_answer: bool = False
    echo: float | None = None
    broadcasts: tuple[Member, ...] = ()
    verdict_tag: Name = ""  # The tag of its latest verdict.
    pause: tuple[Count, Annotated[float, Meta(ge=0)]] = (0, 0)  # The pause directive's serial and `left_s`.
    closed: bool = False
    closed_s: float | None = None  # How long ago, in an answer.
    origin: Name = ""  # The attempt from which its ranks were carried over.
    verdict: Verdict | None = None
    about: Name = ""  # Please probe this member.
    indirect_ack: Name = ""  # This member has just been heard.
    hosts: tuple[Name, ...] = ()  # What the job's rendezvous host is called.
    is_challenge: bool = False
    instead_of: Name = ""  # The id that the invited asked for, which is not at this address.
    pids: Pids | None = None  # Only to a daemon on the sender's own machine.
    directives: Annotated[tuple[Directive, ...], Meta(max_length=MAX_DIRECTIVES)] = ()  # All but the pause.


class OpenWarning(Message, frozen=True):
    id: str
    finding: Finding


class Request(Message, frozen=True):
    to: str
    sender: str
    nonce: str


class Purpose(str, Enum):
    STATUS = "status"
    JUDGE = "judge"
    STACKS = "stacks"
    STACKS_BY_SIGNAL = "autopsy"  # The job is condemned, so stacks may be taken by signal.
    EVIDENCE = "evidence"  # The report that was taken before the kill.


class RollCall(Request, frozen=True, tag="RollCall"):
    purpose: Purpose
    urgent: bool = False  # A rank has just failed, so even ranks that moved a moment ago are looked into.
    missing: tuple[str, ...] = ()  # Members whose last word the caller wants.


class FetchEvidence(Request, frozen=True, tag="FetchEvidence"):
    pass


class AnnounceWarnings(Request, frozen=True, tag="Announce"):
    warnings: tuple[OpenWarning, ...]


class FetchMembers(Request, frozen=True, tag="FetchCards"):
    buckets: Annotated[tuple[int, ...], Meta(min_length=BUCKETS, max_length=BUCKETS)]


class FindJob(Request, frozen=True, tag="Knock"):
    """Asks whether a daemon has a job, to tell why its gossip is not heard."""

    job: str
    hosts: tuple[str, ...]


class Handoff(Request, frozen=True, tag="Bequest"):
    ranks: tuple[RankReport, ...]


class CompareRanks(Request, frozen=True, tag="Compare"):
    label_without_size: str = field(name="kin")
    hosts: tuple[str, ...]
    claims: Annotated[tuple[RankClaim, ...], Meta(max_length=2)]


class CheckIn(Request, frozen=True, tag="Muster"):
    launch: str
    launcher: Launcher


class DescribeNode(Request, frozen=True, tag="Describe"):
    """Asks for a node's interfaces, settings and versions."""


class TryTargets(Request, frozen=True, tag="Reach"):
    """Asks which of these cannot be reached."""

    targets: Annotated[tuple[Target, ...], Meta(max_length=1024)]


class Echo(Request, frozen=True, tag="Echo"):
    """Asks whether that member is at this address."""


class LeaseRequest(Request, frozen=True, tag="AlertClaim"):
    """Asks to be the one that sends an alert, or says that it is done."""

    keys: Annotated[tuple[Annotated[str, Meta(max_length=128)], ...], Meta(min_length=1, max_length=64)]
    position: int = 0
    port: Annotated[int, Meta(ge=0, lt=2**16)] = 0  # At which the asker wants to hear that it is done.
    done: bool = False


_ForAJob = (
    RollCall
    | FetchEvidence
    | AnnounceWarnings
    | FetchMembers
    | FindJob
    | Handoff
    | CompareRanks
    | DescribeNode
    | TryTargets
    | Echo
)
AnyRequest = _ForAJob | CheckIn | LeaseRequest


def seal(message: object, keys: Sequence[bytes], context: bytes = b"") -> bytes:
    """Signed with the first key. `context` ties a stream's message to that stream's challenge.

    A stream's message is compressed, which is what makes alike ranks cost little more than one.
    """
    body = msgspec.msgpack.encode(message)
    body = zlib.compress(body, 1) if context else body
    return _MAGIC + bytes([_VERSION]) + _mac(keys[0], context, body) + body


def refusal() -> bytes:
    """Signed by nobody. Whoever unseals it learns that the key or the version differs."""
    return _MAGIC + bytes([_VERSION]) + bytes(_MAC_BYTES)


def unseal(packet: bytes, kind: type[T], keys: Sequence[bytes], context: bytes = b"") -> T:
    if not context and len(packet) > MAX_DATAGRAM:
        raise Refused("oversized")
    if len(packet) < _HEADER_BYTES or not packet.startswith(_MAGIC):
        raise Refused("malformed")
    if packet[len(_MAGIC)] != _VERSION:
        raise Refused("version")
    mac, body = packet[_HEADER_BYTES - _MAC_BYTES : _HEADER_BYTES], packet[_HEADER_BYTES:]
    if not any(hmac.compare_digest(mac, _mac(key, context, body)) for key in keys):
        raise Refused("key")
    try:
        return unknown_values.decode(msgspec.msgpack, _unpack(body) if context else body, kind)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError, zlib.error) as error:
        raise Refused("malformed") from error


def _unpack(body: bytes) -> bytes:
    stream = zlib.decompressobj()
    unpacked = stream.decompress(body, MAX_UNPACKED_BYTES)
    if stream.unconsumed_tail:
        raise Refused("oversized")
    return unpacked


@lru_cache(maxsize=64)
def _keyed(key: bytes) -> hmac.HMAC:
    """Setting one up costs several times what a datagram's digest does."""
    return hmac.new(key, digestmod="sha256")


def _mac(key: bytes, context: bytes, body: bytes) -> bytes:
    mac = _keyed(key).copy()
    mac.update(bytes([_VERSION, len(context)]) + context + body)
    return mac.digest()[:_MAC_BYTES]


def fit(message: Gossip) -> Gossip:
    """Shorten a message until it is one datagram. A verdict's full text follows with the evidence."""
    while len(msgspec.msgpack.encode(message)) + _HEADER_BYTES > MAX_DATAGRAM:
        if message.broadcasts:
            message = replace(message, broadcasts=message.broadcasts[: len(message.broadcasts) // 2])
        elif message.pids:
            message = replace(message, pids=None)
        elif message.verdict and (shorter := _shorten(message.verdict.finding)) != message.verdict.finding:
            message = replace(message, verdict=replace(message.verdict, finding=shorter))
        elif message.hosts:
            message = replace(message, hosts=message.hosts[:-1])
        elif message.directives:
            message = replace(message, directives=message.directives[:-1])
        else:
            break
    return message


def _shorten(finding: Finding) -> Finding:
    if len(finding.culprits) > 2 or len(finding.suspects) > 8:
        culprits = finding.culprits[: max(2, len(finding.culprits) // 2)]
        return replace(finding, culprits=culprits, suspects=finding.suspects[:8])
    if finding.notes:
        return replace(finding, notes=finding.notes[:-1])
    field = max(("detail", "advice", "headline"), key=lambda name: len(getattr(finding, name).encode()))
    text = getattr(finding, field)
    return replace(finding, **{field: text[: len(text) * 3 // 4]})
