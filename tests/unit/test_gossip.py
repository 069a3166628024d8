"""The gossip core on a fake clock and network: which processes a verdict reaches, and which it must not."""

import random
from collections import Counter

import pytest

from watchdog.core import members, wire
from watchdog.core.attempts import Holder
from watchdog.core.gossip import JobGossip
from watchdog.core.samples import Activity, Pulse
from watchdog.core.verdicts import Cause, Culprit, Finding, Kind
from watchdog.core.wire import Standing

KEYS = [b"k" * 32]


def crash(rank, cause=Cause.EXCEPTION):
    return Finding(Kind.CRASH, "it crashed", (Culprit(rank, "n"),), cause=cause)


class Network:
    def __init__(self, size, seed=0, loss=0.0):
        self.size, self.loss, self.rng, self.now = size, loss, random.Random(seed), 100.0
        self.nodes, self.sent, self.cut = {}, [], set()
        self.refused, self.bad_link = Counter(), None

    def start(self, name, slot, age=1):
        if name not in self.nodes:
            self.nodes[name] = JobGossip("job", self.size, str(name), random.Random(self.rng.random()), self.now)
            self.nodes[name].seeds = [("host", 0)]
        holder = Holder(slot, self.now - age)
        assert self.nodes[name].seat(holder, self.now)
        self.nodes[name].greet(self.now)
        return holder

    def start_all(self):
        return [self.start(slot, slot) for slot in range(self.size)]

    def end(self, name, holder):
        self.nodes[name].attempts.exited(holder, self.now)

    def issue(self, name, finding):
        self.nodes[name].issue(finding, self.nodes[name].attempts.current, self.now)

    def deliver(self, source, target, packet):
        if target in self.nodes and not {source, target} & self.cut and {source, target} != self.bad_link:
            try:
                self.nodes[target].receive(wire.unseal(packet, wire.Gossip, KEYS), ("host", source), self.now)
            except wire.Refused as refusal:
                self.refused[str(refusal)] += 1

    def run(self, seconds):
        for _ in range(int(seconds * 50)):
            self.now += 0.02
            for name, node in self.nodes.items():
                node.tick(self.now)
                outbox, node.outbox = node.outbox, []
                for (_, target), message in outbox:
                    self.sent.append((name, target, wire.seal(message, KEYS)))
                    assert len(self.sent[-1][2]) <= wire.MAX_DATAGRAM
                    if self.rng.random() >= self.loss:
                        self.deliver(*self.sent[-1])

    def verdicts(self):
        return {node.attempts.current.verdict for node in self.nodes.values()}


@pytest.mark.parametrize("warm_s", [0, 5])
@pytest.mark.parametrize("seed", range(10))
def test_racing_verdicts_settle_on_the_best_cause_everywhere_despite_loss(seed, warm_s):
    network = Network(8, seed, loss=0.3)
    holders = network.start_all()
    network.run(warm_s)
    network.issue(2, crash(2, Cause.COMMUNICATION))
    network.issue(6, crash(6))
    network.run(20)
    (verdict,) = network.verdicts()
    assert verdict.finding == crash(6)
    assert all(holder.condemned for holder in holders)


def test_a_restarted_rank_opens_an_attempt_that_the_earlier_verdict_spares():
    network = Network(2)
    old = network.start_all()
    network.run(2)
    network.end(1, old[1])
    new = network.start(1, 1)
    network.issue(0, crash(1))
    network.run(2)
    assert [each.condemned for each in (*old, new)] == [True, True, False]
    assert [node.attempts.current.attempt.number for node in network.nodes.values()] == [2, 2]


def test_a_late_verdict_still_reaches_a_process_that_was_carried_over():
    network = Network(3)
    holders = network.start_all()
    network.run(3)
    network.cut = {0}
    network.issue(0, crash(0))
    network.end(1, holders[1])
    new = network.start(1, 1, age=0)
    network.run(2)
    assert holders[2] in network.nodes[2].attempts.current.living()
    network.cut = set()
    network.run(3)
    assert (holders[2].condemned, new.condemned) == (True, False)


@pytest.mark.parametrize(("age", "condemned"), [(10, True), (1, False)])
def test_a_node_that_comes_late_shares_the_verdict_only_if_its_rank_began_before_it(age, condemned):
    network = Network(2)
    network.start(0, 0)
    network.issue(0, crash(0))
    network.run(5)
    late = network.start(1, 1, age)
    network.run(2)
    assert late.condemned == condemned


def test_a_replacement_node_is_spared_however_early_it_began():
    network = Network(2)
    network.start_all()
    network.run(2)
    del network.nodes[1]
    network.issue(0, crash(1))
    replacement = network.start(2, 1, age=50)
    network.run(2)
    assert not replacement.condemned
    assert network.nodes[2].attempts.current.attempt.number == 2


def test_the_dead_of_a_finished_run_are_not_counted_into_the_next():
    network = Network(2)
    network.end(0, network.start(0, 0))
    network.run(3)
    network.start(1, 1)
    network.run(2)
    assert network.nodes[0].attempts.current.holders == {}


def test_replaying_a_whole_condemned_run_to_restarted_daemons_does_nothing():
    network = Network(2)
    network.start_all()
    network.run(2)
    network.nodes[0].pause(1000, network.now)
    network.issue(0, crash(0))
    network.run(2)
    recording, network.nodes = list(network.sent), {}
    holders = [network.start(slot, slot, age=1000) for slot in range(2)]
    for packet in recording:
        network.deliver(*packet)
    assert not any(holder.condemned for holder in holders)
    assert all(not node.members.cards and node.paused_until < 0 for node in network.nodes.values())
    greetings = sum(not wire.unseal(packet, wire.Gossip, KEYS).to for *_, packet in recording)
    assert network.refused["stale"] == len(recording) - greetings > 0


def test_each_packet_counts_once_in_whatever_order_it_comes():
    network = Network(2)
    network.start_all()
    network.run(1)
    network.cut, first = {0}, len(network.sent)
    network.run(1)
    network.cut = set()
    for packet in reversed(network.sent[first:]):
        network.deliver(*packet)
    assert not network.refused
    for packet in network.sent:
        network.deliver(*packet)
    assert network.refused == {"replay": sum(source != target for source, target, _ in network.sent)}


def formed(size):
    network = Network(size)
    network.start_all()
    network.run(5)
    return network


def standings(network, of):
    member = network.nodes[of].id
    return {node.members.cards[member].standing for name, node in network.nodes.items() if name != of}


def test_a_silent_node_is_suspected_then_lost_and_refutes_that_when_it_returns():
    network, seen = formed(6), []
    network.cut = {3}
    for _ in range(100):
        network.run(0.1)
        seen += [max(standings(network, 3))]
    assert list(dict.fromkeys(seen)) == [Standing.ALIVE, Standing.SUSPECT, Standing.LOST]
    assert standings(network, 3) == {Standing.LOST}
    network.cut = set()
    network.run(8)
    assert all(standings(network, name) == {Standing.ALIVE} for name in network.nodes)


def test_one_bad_link_gets_nobody_suspected_since_others_probe_across_it():
    network = formed(4)
    network.bad_link = {1, 2}
    incarnations = [node.members.me.incarnation for node in network.nodes.values()]
    network.run(30)
    assert [node.members.me.incarnation for node in network.nodes.values()] == incarnations


def test_a_node_that_hears_nobody_doubts_itself_and_accuses_later_than_it_is_accused():
    network = formed(6)
    network.cut = {3}
    while standings(network, 3) != {Standing.LOST}:
        network.run(0.1)
    assert network.nodes[3].detector.awareness > 0
    assert all(card.present for card in network.nodes[3].members.cards.values())


def test_a_node_that_said_goodbye_is_never_declared_lost():
    network = formed(4)
    network.nodes[3].leave(network.now)
    network.run(0.02)
    network.cut = {3}
    network.run(20)
    assert standings(network, 3) == {Standing.LEFT}


def test_a_full_table_makes_room_only_by_forgetting_one_that_is_away(monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBERS", 2)
    table = members.Members(wire.Card("me", 0, "n"))
    assert [table.learn(wire.Card(name, 0, "n"), 0) for name in "abc"] == [True, True, False]
    table.learn(wire.Card("a", 0, "n", standing=Standing.LOST), 0)
    assert table.learn(wire.Card("c", 0, "n"), 0)
    assert (list(table.cards), table.refused) == (["b", "c"], 1)


def test_a_huge_verdict_is_shortened_to_one_datagram():
    network = Network(2)
    holders = network.start_all()
    network.run(1)
    culprits = tuple(Culprit(rank, "n" * 64) for rank in range(5000))
    network.issue(0, Finding(Kind.STARTUP, "h" * 400, culprits, detail="é" * 900, notes=("x" * 900,) * 9))
    network.run(0.1)
    assert holders[1].condemned


def test_of_two_pauses_given_on_either_side_of_a_cut_the_longer_holds():
    network = formed(2)
    network.cut = {0}
    network.nodes[0].pause(10, network.now)
    network.nodes[1].pause(3600, network.now)
    network.run(1)
    network.cut = set()
    network.run(2)
    assert all(node.paused_until - network.now > 3500 for node in network.nodes.values())


def test_processes_that_all_existed_before_any_registered_do_not_replace_each_other():
    for seed in range(100):
        network = Network(3, seed, loss=0.3)
        holders = [network.start(name, slot, age) for name, (slot, age) in enumerate([(0, 3), (1, 2), (1, 1)])]
        network.run(5)
        assert [node.attempts.current.attempt.number for node in network.nodes.values()] == [1, 1, 1], seed
        assert not any(holder.origin for holder in holders), seed


def train(network, holders, seconds=2, activity=Activity.MOVING):
    for name, holder in holders.items():
        network.nodes[name].pulse = Pulse(activity)
        for _ in range(2):
            network.nodes[name].attempts.beaten(holder, network.now)
    network.run(seconds)


def fail(network, name, holder):
    """As the daemon does it: a process that was carried over fails in the attempt that it came from."""
    node = network.nodes[name]
    about = holder.origin or node.attempts.current
    if holder.origin:
        node.attempts.send_back(holder)
    network.end(name, holder)
    node.issue(crash(holder.slot), about, network.now)
    before = len(network.sent)
    network.run(5)
    assert len(network.sent) - before < 500, "two nodes answer each other without end"


@pytest.mark.parametrize("fails_after_s", [0, 0.1, 5])
@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("fresh_daemons", [False, True])
@pytest.mark.parametrize(("had_met", "had_trained"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_frozen_node_cannot_end_the_run_that_replaced_it(had_met, had_trained, fresh_daemons, paused, fails_after_s):
    network = Network(2)
    first, old = network.start(0, 0), network.start("frozen", 1)
    network.run(2 * had_met)
    if had_trained:
        train(network, {0: first, "frozen": old}, seconds=0)
    frozen = network.nodes.pop("frozen")
    frozen.pulse = network.nodes[0].pulse = Pulse(Activity.IDLE)
    network.run(30)
    network.end(0, first)
    if fresh_daemons:
        del network.nodes[0]
    network.run(5)
    new = network.start_all()
    network.run(2)
    train(network, dict(enumerate(new)))
    for node in network.nodes.values() if paused else ():
        node.pulse = Pulse(Activity.BUSY)
    network.nodes["frozen"] = frozen
    network.run(fails_after_s)
    fail(network, "frozen", old)
    assert [holder.condemned for holder in new] == [False, False]
    fail(network, 1, new[1])
    assert new[0].condemned


def test_a_node_that_has_just_woken_does_not_displace_its_replacement():
    network = Network(2)
    train(network, dict(enumerate(network.start_all())))
    network.run(10)
    replacement = network.start("new", 1, age=1)
    network.run(2)
    assert replacement.origin is None


@pytest.mark.parametrize("renames", [False, True])
@pytest.mark.parametrize("activity", [Activity.MOVING, Activity.BUSY])
def test_a_rank_that_never_beats_keeps_its_place_when_a_duplicate_comes(activity, renames):
    network = Network(3)
    first, silent = network.start(0, 0), network.start(1, 1)
    network.run(5)
    last = network.start(2, 2)
    network.run(2)
    train(network, {0: first, 2: last}, seconds=10, activity=activity)
    network.start("extra", 1, age=5)
    network.run(2)
    network.nodes[1].members.learn(network.nodes[0].members.cards[network.nodes["extra"].id], network.now)
    if renames:  # The duplicate's name for the attempt may be the lowest, which the others then take.
        for name in (0, 2):
            attempts = network.nodes[name].attempts
            attempts.also_named(attempts.current, "0" * 10)
    network.run(5)
    assert silent.origin is None
    fail(network, 1, silent)
    assert first.condemned


def test_a_replaced_nodes_ranks_fail_together_although_they_register_one_by_one():
    network = Network(4)
    ranks = network.start_all()
    network.run(2)
    train(network, dict(enumerate(ranks)))
    extras = []
    for slot in (1, 2, 3):
        extras.append(network.start("extra", slot, age=60))
        network.run(0.5)
    fail(network, "extra", extras[-1])
    assert [holder.condemned for holder in (*extras, *ranks)] == [True] * 3 + [False] * 4


def test_a_node_that_offers_its_verdict_after_every_answer_is_not_asked_without_end(monkeypatch):
    """As daemons of earlier releases do."""
    network = Network(2)
    ranks = network.start_all()
    network.run(2)
    train(network, dict(enumerate(ranks)))
    extra = network.start("extra", 1, age=3)
    agreement = network.nodes["extra"]._agreement
    monkeypatch.setattr(
        agreement, "offer", lambda m, now: agreement._lacked(m, now) if m.wants_answer or m.echo else None
    )
    fail(network, "extra", extra)
    assert [holder.condemned for holder in ranks] == [False, False]


def test_a_replaced_node_whose_ranks_have_just_died_does_not_pass_for_the_younger():
    network = Network(2)
    ranks = network.start_all()
    network.run(2)
    train(network, dict(enumerate(ranks)), seconds=10)
    network.cut = {0, 1}
    replacement = network.start("new", 0, age=1)
    old, new = network.nodes[0], network.nodes["new"]
    network.run(1)
    new.members.learn(old.members.me, network.now)
    network.end(0, ranks[0])
    new.receive(old._message(new.id, network.now, echo=network.now), ("host", 0), network.now)
    assert replacement.origin is None


def replaced_run():
    """A trained run, and the node that held slot 1 in the run before it."""
    network = Network(2)
    old = network.start("old", 1)
    frozen = network.nodes.pop("old")
    network.run(10)
    new = network.start_all()
    network.run(2)
    train(network, dict(enumerate(new)))
    network.nodes["old"] = frozen
    return network, old, new


def test_a_verdict_sent_just_as_a_replaced_nodes_ranks_die_spares_the_run():
    network, old, new = replaced_run()
    network.cut = {"old"}
    train(network, {"old": old})
    sender = network.nodes["old"]
    network.issue("old", crash(1))
    network.end("old", old)
    fields = {"echo": network.now, "closed_s": 0, "verdict": sender.attempts.current.verdict}
    network.nodes[0].receive(sender._message(network.nodes[0].id, network.now, **fields), ("host", "old"), network.now)
    assert not new[0].condemned


def test_a_restarted_daemon_takes_no_verdict_from_the_node_that_its_own_replaced():
    network, old, _ = replaced_run()
    fail(network, "old", old)
    del network.nodes[1]
    network.cut = {0}
    rank = network.start(1, 1, age=20)
    rank.unproven = True
    network.nodes[1].seeds = [("host", "old")]
    network.run(2)
    assert not rank.condemned


def test_a_spare_nodes_new_rank_is_no_part_of_the_attempt_that_it_has_watched():
    network, old, new = replaced_run()
    network.run(2)
    fail(network, "old", old)
    network.cut = {"old"}
    network.issue(0, crash(1))
    replacement = network.start("old", 1, age=0)
    network.cut = set()
    network.run(2)
    assert [holder.condemned for holder in (*new, replacement)] == [True, True, False]
