"""The failure detector: SWIM's probes and suspicions, with Lifeguard's awareness of this node's own health.

Unlike in SWIM, a node declares a member lost only if its own probes went unanswered throughout the suspicion. If any
node's timer could do so, a lossy network would lose a member whenever a refutation spread slower than the suspicion.
"""

import math
import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from watchdog.core.mesh.members import Members
from watchdog.core.mesh.wire import Member, MemberState

PROBE_INTERVAL_S = 0.3  # One member is probed per interval, so this sets a node's steady traffic at any job size.
_RETRY_S = 0.2  # Short, so that many pings must be lost in a row before a member is suspected.
_DIRECT_TRIES = 3  # Later tries add indirect pings.
_INDIRECT_PINGS = 3
_SUSPECT_AFTER_S = 1.4  # Time for three direct tries and four with indirect pings.
_SUSPICION_S = 2.0  # Time for a refutation to spread, for each factor of ten in the number of nodes.
_UNCONFIRMED_FACTOR = 3  # A suspicion lasts this many times as long if no other node confirms it.
_CONFIRMATIONS = 2  # With this many, a suspicion is at its shortest.
_MAX_PROBES = 8
_MAX_AWARENESS = 4
_UNSCALED_NODE_LOST_S = 12  # With a shorter `node_lost` timeout, the waits shrink in proportion to fit into it.


@dataclass(frozen=True)
class Ping:
    """A ping for `JobGossip` to send. `to` and `probe_target` are member ids."""

    to: str
    probe_target: str = ""  # If set, this is an indirect ping: it asks `to` to ping that member for us.
    is_retry: bool = False


@dataclass
class _Probe:
    """The pings to one member that have had no answer yet."""

    began: float
    next_at: float
    tries: int = 0
    suspected_at: float | None = None
    confirmers: set[str] = field(default_factory=set)  # The ids of other members that suspect it too.


class FailureDetector:
    """Chooses which members to ping, and marks those that do not answer as suspect and then as lost."""

    def __init__(self, members: Members, rng: random.Random, now: float) -> None:
        self.awareness = 0  # Rises with signs that this node is itself at fault, and makes it slower to suspect others.
        self._members, self._rng = members, rng
        self._probes: dict[str, _Probe] = {}  # By member id.
        self._probe_list: list[str] = []  # The members still to be probed in this round, shuffled.
        self._size_at_shuffle = 0
        self._probe_at = self._received_at = now

    @property
    def is_retrying(self) -> bool:
        """Return whether some member has missed a ping and is being pinged again."""
        return any(probe.tries > 1 for probe in self._probes.values())

    def probe_soon(self, now: float) -> None:
        """Start the next routine probe at the next tick."""
        self._probe_at = now

    def probe(self, member_id: str, now: float) -> bool:
        """Start probing a member. Return False if it is absent or being probed, or too many probes are open."""
        member = self._members.by_id.get(member_id)
        if member is None or not member.present or member_id in self._probes or len(self._probes) >= _MAX_PROBES:
            return False
        self._probes[member_id] = _Probe(now, now)
        return True

    def record_ack(self, member_id: str, now: float) -> None:
        """End the probe of a member. Any message from it counts as an ack, and so does an indirect ack."""
        self._received_at = now
        if self._probes.pop(member_id, None) is not None:
            self.awareness = max(self.awareness - 1, 0)

    def raise_awareness(self) -> None:
        self.awareness = min(self.awareness + 1, _MAX_AWARENESS)

    def record_freeze(self) -> None:
        """Drop the open probes, because this daemon was not running and may have missed their acks."""
        self._probes.clear()
        self.raise_awareness()

    def record_suspicion(self, suspect: Member) -> None:
        """Count another node's suspicion of a member as a confirmation of ours."""
        probe = self._probes.get(suspect.id)
        if probe is not None and suspect.accuser != self._members.me.id and len(probe.confirmers) < _CONFIRMATIONS:
            probe.confirmers.add(suspect.accuser)

    def tick(self, node_lost_s: float, now: float) -> list[Ping]:
        """Update the states of the members that are being probed, and return the pings that are due."""
        pings = []
        if now >= self._probe_at:
            self._probe_at = now + PROBE_INTERVAL_S * 0.95  # So that a tick that comes a little early still probes.
            if (member_id := self._next_target()) and not self.probe(member_id, now) and member_id not in self._probes:
                pings.append(Ping(member_id))  # Too many probes are open, but gossip must still reach it.
        scale = min(1, node_lost_s / _UNSCALED_NODE_LOST_S)
        for member_id, probe in list(self._probes.items()):
            member = self._members.by_id.get(member_id)
            if member is None or not member.present:
                del self._probes[member_id]
            elif now >= probe.next_at:
                probe.next_at = now + _RETRY_S * 0.95 * scale
                self._update_state(member, probe, scale, node_lost_s, now)
                pings += self._next_try(member_id, probe)
        return pings

    def _next_target(self) -> str | None:
        """Return the id of the next member to probe, and shuffle a new probe list when one is needed."""
        by_id = self._members.by_id
        # A list that was made while the job was still forming would have every node probe the same few members.
        if not self._probe_list or len(by_id) > self._size_at_shuffle * 1.1:
            self._size_at_shuffle = len(by_id)
            self._probe_list = [member.id for member in self._members.present()]
            self._rng.shuffle(self._probe_list)
        while self._probe_list:
            if (member := by_id.get(self._probe_list.pop())) is not None and member.present:
                return member.id
        return None

    def _next_try(self, member_id: str, probe: _Probe) -> list[Ping]:
        probe.tries += 1
        pings = [Ping(member_id, is_retry=probe.tries > 1)]
        if probe.tries > _DIRECT_TRIES:
            pings += [Ping(via, probe_target=member_id) for via in self.sample(_INDIRECT_PINGS) if via != member_id]
        return pings

    def sample(self, count: int) -> list[str]:
        """Return the ids of up to `count` random members whose state is alive."""
        by_id, not_alive = self._members.by_id, self._members.not_alive_since
        pool = self._probe_list if len(self._probe_list) > 16 * count else list(by_id)  # Avoid copying a large table.
        drawn = self._rng.sample(pool, min(len(pool), count + min(len(not_alive), 8 * count)))
        return [member_id for member_id in drawn if member_id in by_id and member_id not in not_alive][:count]

    def _update_state(self, member: Member, probe: _Probe, scale: float, node_lost_s: float, now: float) -> None:
        """Declare a member suspect, or lost, if its probe has gone unanswered for long enough."""
        if probe.suspected_at is None:
            timeout_s = min(_SUSPECT_AFTER_S * scale * (1 + self.awareness), node_lost_s / 4)
            if probe.tries > _DIRECT_TRIES and now - probe.began >= timeout_s:
                probe.suspected_at = now
                if self._received_at < probe.began:  # No member at all has answered, so the fault may be here.
                    self.raise_awareness()
                self._declare(member, MemberState.SUSPECT, now)
        elif member.state is MemberState.ALIVE:  # Its refutation has reached us through other members.
            del self._probes[member.id]
        elif now - probe.suspected_at >= min(self._suspicion_s(probe) * scale, node_lost_s / 2):
            self._declare(member, MemberState.LOST, now)

    def _suspicion_s(self, probe: _Probe) -> float:
        """Return Lifeguard's suspicion timeout, which grows with the job and shrinks with each confirmation."""
        others = len(self._members.by_id) - 1
        shortest_s = _SUSPICION_S * max(1, math.log10(others + 2))
        expected = min(_CONFIRMATIONS, others)
        confirmed = min(1, math.log(len(probe.confirmers) + 1) / math.log(expected + 1)) if expected else 1
        return shortest_s * (_UNCONFIRMED_FACTOR - (_UNCONFIRMED_FACTOR - 1) * confirmed)

    def _declare(self, member: Member, state: MemberState, now: float) -> None:
        """Set a member's state, and broadcast it with this node as the accuser."""
        accused = replace(member, state=state, accuser=self._members.me.id)
        if not self._members.merge(accused, now):  # Another node was first. Broadcast ours as a confirmation.
            self._members.by_id[member.id] = accused
            self._members.queue_broadcast(member.id)
