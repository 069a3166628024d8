"""The gossip protocol for one job on one node. Pass in messages and the time, and send what is left in `outbox`.

Joining takes three messages, so that a replayed packet cannot change anything. A node sends a *join request* to a seed
address. The seed replies with a *challenge*, which holds its random member id. The node then pings that id.
"""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core.fmt import spans
from watchdog.core.limits import Limits
from watchdog.core.mesh.agreement import Agreement
from watchdog.core.mesh.attempts import BACKLOG_S, LocalAttempt
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.mesh.failure_detector import FailureDetector
from watchdog.core.mesh.indirect_probes import IndirectProbes
from watchdog.core.mesh.job_state import JobState
from watchdog.core.mesh.members import overlap
from watchdog.core.mesh.packets import fit
from watchdog.core.mesh.peer_history import PeerHistory
from watchdog.core.mesh.shared_name import SharedName
from watchdog.core.mesh.wire import MAX_SPANS, Address, Directive, Gossip, Member, MemberState, Refused
from watchdog.core.samples import Activity
from watchdog.core.verdicts import Cause, Finding, Verdict

_FORWARD_FANOUT = 6  # A node forwards a new verdict to this many members.
_FIRST_FANOUT = 64  # The most members to notify of an event that all nodes may report at once, such as a crash.
_MOST_AT_ONCE = 256  # Sending to more would hold the event loop for too long. Gossip takes it to the rest.
_BROADCASTS_PER_MESSAGE = 6
_JOINS_PER_ROUND = 4  # Join requests go to this many of the likeliest seeds, and to as many random other seeds.
_MAX_HOST_NAMES = 6
_FORGET_AFTER_S = 600  # Long enough for a member that was replaced to wake up and still be recognised.
_OWN_FREEZE_S = 1.0  # Ticks come several times a second, so a longer gap means that this daemon was not running.
_SYNC_INTERVAL_S = (0.5, 60.0)  # The shortest, while a job forms; and the longest, while syncs bring little.


class JobGossip:
    """Keeps one node's `JobState` in agreement with its peers', by SWIM-style gossip. It does no I/O itself."""

    def __init__(self, job: str, state: JobState, now: float) -> None:
        self.job, self.state = job, state  # `job` is the `JobKey.label`.
        self._members, self._attempts = state.members, state.attempts
        self.peers = PeerHistory()
        self.name = SharedName()
        self.detector = FailureDetector(state.members, state.rng, now)
        self.hosts: tuple[str, ...] = ()  # The names that the job's nodes have for its rendezvous host.
        self.seeds: list[Address] = []  # Where to send join requests, the likeliest first.
        self.outbox: list[tuple[Address, Gossip]] = []
        # A peer whose member table differs. The caller fetches its entries over TCP and passes them to `finish_sync`.
        self.sync_with: Member | None = None
        self.node_lost_s = Limits().node_lost
        self._agreement = Agreement(state.attempts, state.members, self.peers)
        self._indirect_probes = IndirectProbes()
        self._seq = 0
        self._ticked_at = self._drop_until = self._join_at = self._joining_since = self._forget_at = now
        self._sync_at, self._sync_interval_s = now, _SYNC_INTERVAL_S[0]

    @property
    def is_replaced(self) -> bool:
        """Return whether processes here are left over from an earlier attempt, and another node runs their ranks."""
        has_leftovers = any(assignment.origin for assignment in self._attempts.current.living())
        return has_leftovers and bool(self._agreement.duplicates_of(self._members.me))

    def random_id_for(self, member_id: str, attempt: LocalAttempt) -> str:
        """Return one of the attempt's random ids that this member is likely to know."""
        peer = self.peers.get(member_id)
        return peer.attempt_random_id if peer and peer.attempt_random_id in attempt.random_ids else attempt.id.random_id

    def contact_peers_soon(self, now: float) -> None:
        """Send join requests and a probe at the next tick, because this node's ranks or seeds have changed."""
        self._join_at = self._joining_since = now
        self.detector.probe_soon(now)

    def record_tick(self, now: float) -> None:
        """Record that the daemon runs. If it has been frozen, distrust the probes and messages from before."""
        if now - self._ticked_at > _OWN_FREEZE_S:
            self._drop_until = now + BACKLOG_S
            self.detector.record_freeze()
        self._ticked_at = now

    def tick(self, now: float) -> None:
        """Queue the pings and join requests that are due."""
        self.record_tick(now)
        self._update_own_entry()
        for ping in self.detector.tick(self.node_lost_s, now):
            target = ping.probe_target
            self._send(ping.to, now, wants_answer=not target, probe_target=target, with_hosts=ping.is_retry)
        if now >= self._join_at:
            self._join(now)
        if now >= self._forget_at:
            self._forget_at = now + _FORGET_AFTER_S / 10
            self._members.forget_replaced(now - _FORGET_AFTER_S)

    def _update_own_entry(self) -> None:
        current, me = self._attempts.current, self._members.me
        ranks, running = spans(current.assignments)[:MAX_SPANS], bool(current.living())
        if (ranks, running, self.state.observes_here) != (me.ranks, me.running, me.observe):
            self._members.update_me(ranks=ranks, running=running, observe=self.state.observes_here)

    def _join(self, now: float) -> None:
        """While some ranks are on no known node, contact the seeds and the absent members, less and less often."""
        if not self.state.incomplete:
            return
        absent_ids = list(self._members.absent_ids())
        self._join_at = now + min(0.2 + (now - self._joining_since) / 20, 1 if absent_ids else 5)
        likeliest, rest = self.seeds[:_JOINS_PER_ROUND], self.seeds[_JOINS_PER_ROUND:]
        for address in (*likeliest, *self.state.rng.sample(rest, min(len(rest), _JOINS_PER_ROUND))):
            self.outbox.append((address, fit(self._message("", now, wants_answer=True, hosts=self.hosts))))
        for member_id in self.state.rng.sample(absent_ids, min(len(absent_ids), 2)):
            self._send(member_id, now, wants_answer=True, with_hosts=True)

    def announce_to(self, address: Address, now: float) -> None:
        """Send a message that asks for nothing, and only shows that this node has the job."""
        self.outbox.append((address, fit(self._message("", now))))

    def issue(self, finding: Finding, about: LocalAttempt, now: float, waits_for_evidence: bool = False) -> None:
        """Issue a verdict against an attempt and send it to the peers, unless the attempt has a better one."""
        if attempt := self._attempts.condemn(self.state.verdict_for(finding, about, waits_for_evidence), now):
            # One node issues the verdict of a roll call, but every node may report a crash at the same time.
            most = _FIRST_FANOUT if finding.cause < Cause.INFERRED else _MOST_AT_ONCE
            self._spread(attempt, self._up_to(most), now)

    def adopt(self, verdict: Verdict, now: float) -> None:
        """Apply a verdict from a peer's answer to a roll call, if its attempt is known here."""
        if attempt := self._attempts.condemn(verdict, now):
            self._spread(attempt, (), now)

    def _up_to(self, count: int) -> Iterable[str]:
        """Return the ids of all members, or in a larger job of `count` random ones that are alive."""
        return self.detector.sample(count) if len(self._members.by_id) > count else self._members.by_id

    def start_directive(self, kind: str, seconds: float, now: float, payload: str = "") -> None:
        """Start a directive, and send it to the peers at once. Zero seconds ends the one of that kind."""
        self.state.directives.start(kind, seconds, now, payload)
        for member_id in self._up_to(_MOST_AT_ONCE):
            self._send(member_id, now)

    def set_cancelled(self, cancelled: bool, now: float) -> None:
        """Set whether this node was recently signalled to end the job, and send any change to the peers."""
        if cancelled != self._members.me.cancelled:
            self._members.update_me(cancelled=cancelled)
            for member_id in self.detector.sample(_FIRST_FANOUT):
                self._send(member_id, now)

    def leave(self, now: float) -> None:
        """Send a leave message, so that no peer takes this node for lost. It goes three times, as it gets no ack."""
        self._update_own_entry()
        self._members.update_me(state=MemberState.LEFT)
        member_ids = list(self._members.by_id)
        for member_id in self.state.rng.sample(member_ids, min(len(member_ids), _FIRST_FANOUT)) * 3:
            self._send(member_id, now)

    def finish_sync(self, source: Member, members: Iterable[Member], now: float) -> None:
        """Merge the entries that were fetched from a peer's table, and set the earliest time for the next sync."""
        new = sum(self._members.merge(member.via(source.address), now, broadcast=False) for member in members)
        shortest_s, longest_s = _SYNC_INTERVAL_S
        is_far_behind = new > _BROADCASTS_PER_MESSAGE
        self._sync_interval_s = shortest_s if is_far_behind else min(self._sync_interval_s * 2, longest_s)
        self._sync_at = now + self._sync_interval_s

    def receive(self, message: Gossip, address: Address, now: float) -> None:
        """Handle a peer's message. Raise `Refused` if it is a replay, or may be one."""
        sender_id = message.sender.id
        # Drop our own packets, and those that queued up while this daemon was frozen: they would seem to be fresh.
        if sender_id == self.state.member_id or now - self._ticked_at > _OWN_FREEZE_S or now < self._drop_until:
            return
        if message.to != self.state.member_id:
            self._challenge(message, address, now)
        elif not self._is_another_job(message):
            is_latest = self.peers.record(message, now)
            self.hosts = self._hosts_with(message)
            self._agreement.detect_relaunch(message, now)
            refuted = self._receive_membership(message, address, is_latest, now)
            if sender_id in self._members.by_id:
                self._receive_job_state(message, refuted, now)

    def _hosts_with(self, message: Gossip) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.hosts + message.hosts))[:_MAX_HOST_NAMES]

    def _challenge(self, message: Gossip, address: Address, now: float) -> None:
        """Reply with our member id to a message that lacks it. The message may be a replay, so change no job state."""
        self.peers.record_join(message)
        if message.wants_answer and not self._is_another_job(message):
            # Include the sender's names for the rendezvous host: it could not match ours if that is `localhost`.
            hosts = self._hosts_with(message)
            challenge = self._message(message.sender.id, now, hosts=hosts, is_challenge=True, former_id=message.to)
            self.outbox.append((address, fit(challenge)))
        if message.to:
            raise Refused("stale")

    def _is_another_job(self, message: Gossip) -> bool:
        """Return whether an unknown sender runs one of our live ranks, and so is another job with the same label."""
        current, sender = self._attempts.current, message.sender
        if message.closed or not sender.running or sender.id in self._members.by_id or current.verdict:
            return False
        return overlap(sender.ranks, spans(assignment.rank for assignment in current.living()))

    def _receive_membership(self, message: Gossip, address: Address, is_latest: bool, now: float) -> bool:
        """Update the member table and the probes. Return whether this node was suspected and has refuted that."""
        members, sender_id, incarnation = self._members, message.sender.id, self._members.me.incarnation
        if (known := members.by_id.get(sender_id)) is None or message.sender.incarnation > known.incarnation:
            members.merge(replace(message.sender, address=address), now)
        if is_latest and (known := members.by_id.get(sender_id)) is not None and known.address != address:
            members.by_id[sender_id] = replace(known, address=address)
        for member in message.broadcasts:
            members.merge(member.via(address), now)
            if member.state is MemberState.SUSPECT:
                self.detector.record_suspicion(member)
        if (former := members.by_id.get(message.former_id)) is not None and former.address == address:
            members.merge(replace(former, state=MemberState.LEFT), now)  # The daemon at this address has restarted.
        self.detector.record_ack(sender_id, now)
        if message.indirect_ack:
            self.detector.record_ack(message.indirect_ack, now)
        self._serve_indirect_probes(message, now)
        tables_differ = message.echo is not None and not members.compare_digest(message.digest)
        if tables_differ and now >= self._sync_at and sender_id in members.by_id:
            self._sync_at, self.sync_with = math.inf, members.by_id[sender_id]  # One sync at a time.
        if refuted := members.me.incarnation != incarnation:
            self.detector.raise_awareness()
        return refuted

    def _serve_indirect_probes(self, message: Gossip, now: float) -> None:
        """Send an indirect ack to the members that asked us to ping the sender, and ping its `probe_target`."""
        sender_id, target = message.sender.id, message.probe_target
        for requester in self._indirect_probes.pop_requesters(sender_id, now):
            self._send(requester, now, indirect_ack=sender_id)
        if target in self._members.by_id and self._indirect_probes.begin(sender_id, target, now):
            self._send(target, now, wants_answer=True)

    def _receive_job_state(self, message: Gossip, refuted: bool, now: float) -> None:
        """Merge the sender's beats, directives, attempt and verdict, and reply if there is a reason to."""
        sender_id = message.sender.id
        if message.is_challenge:  # Ask again first: the sender has not yet compared its attempt with ours.
            self._send(sender_id, now, wants_answer=True, with_hosts=True)
            return
        self.state.beats = max(self.state.beats, message.beats)
        for directive in (Directive(PAUSE, *message.pause), *message.directives):
            self.state.directives.merge(directive, now)
        self._agreement.detect_leftovers(message, now)
        self._agreement.detect_replacement(message, now)
        if attempt := self._agreement.merge(message, self.state.status.activity is Activity.MOVING, now):
            self._spread(attempt, [other for other in self.detector.sample(_FORWARD_FANOUT) if other != sender_id], now)
        if message.sender.state is MemberState.LEFT:
            return
        is_same_attempt = message.attempt.random_id in self._attempts.current.random_ids
        if is_same_attempt and message.name is not None:
            self.name.merge(self._attempts.current, message.name, now)
        if is_same_attempt and message.warnings_digest not in (0, self.state.warnings_digest):
            self.state.other_warnings = (self._members.by_id[sender_id], message.warnings_digest)
        must_ask = self._agreement.must_ask(message, now)
        verdict = self._agreement.verdict_to_send(message, now)
        request = message if message.wants_answer else None
        if request or must_ask or verdict or refuted or sender_id in self._members.not_alive_since:
            self._send(sender_id, now, wants_answer=must_ask, request=request, verdict=verdict)

    def _spread(self, attempt: LocalAttempt, member_ids: Iterable[str], now: float) -> None:
        """Queue an attempt's new verdict for the daemon to act on, and send it to these members."""
        self.state.new_verdicts.append(attempt)
        for member_id in member_ids:
            self._send(member_id, now, verdict=attempt.verdict)

    def _send(
        self,
        member_id: str,
        now: float,
        wants_answer: bool = False,
        request: Gossip | None = None,
        verdict: Verdict | None = None,
        probe_target: str = "",
        indirect_ack: str = "",
        with_hosts: bool = False,
    ) -> None:
        """Queue a message to a member, as the answer to `request` if that is given.

        `with_hosts` lets a daemon that has restarted, and so has another member id, find the job that is meant.
        """
        by_id = self._members.by_id
        if member_id not in by_id:
            return
        # These entries go before the other broadcasts. A suspected member gets its own, so that it can refute at once.
        ids = [member_id] if member_id in self._members.not_alive_since else []
        ids += [other_id for other_id in (probe_target, indirect_ack) if other_id in by_id]
        if request is not None:
            ids += [other.id for other in self._agreement.duplicates_to_send(request, now)[:2] if other.id in by_id]
        message = self._message(
            member_id,
            now,
            wants_answer=wants_answer,
            echo=request.sent if request else None,
            closed_s=self._agreement.closed_s(request, now) if request else None,
            broadcasts=(*(by_id[other] for other in ids), *self._members.take_broadcasts(_BROADCASTS_PER_MESSAGE)),
            verdict=verdict,
            probe_target=probe_target,
            indirect_ack=indirect_ack,
            hosts=self.hosts if with_hosts else (),
        )
        self.outbox.append((by_id[member_id].address, fit(message)))

    def _message(self, to: str, now: float, **fields: object) -> Gossip:
        """Return a message with the state that every message carries, and these other fields."""
        current, condemned = self._attempts.current, self._agreement.last_condemned
        living = current.living()
        directives = self.state.directives.to_send(now)
        pause = directives.pop(PAUSE, None)  # It has a field of its own, which earlier releases read.
        self._seq += 1
        return Gossip(
            job=self.job,
            sender=self._members.me,
            to=to,
            seq=self._seq,
            sent=now,
            attempt=current.id,
            age_s=now - min((assignment.started_at for assignment in living), default=now),
            beats=self.state.beats,
            trained=self.state.trained or current.advanced,
            advanced=current.advanced,
            digest=self._members.digest,
            status=self.state.status,
            closed=current.closed_at is not None,
            verdict_tag=condemned.verdict.tag if condemned and condemned.verdict else "",
            origin=next((assignment.origin.id.random_id for assignment in living if assignment.origin), ""),
            pause=(pause.serial, pause.left_s) if pause else (0, 0),
            directives=tuple(directives.values()),
            warnings_digest=self.state.warnings_digest,
            name=self.name.to_send(current, now),
            **fields,  # type: ignore[arg-type]
        )
