"""The gossip core on a fake clock and network: which processes a verdict reaches, and which it must not."""

import pytest
from harness.gossip_network import KEYS, Network, crash, formed

from watchdog.core.mesh import members, packets, wire
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.mesh.wire import MemberState
from watchdog.core.verdicts import Cause, Culprit, Finding, Kind


@pytest.mark.parametrize("warm_s", [0, 5])
@pytest.mark.parametrize("seed", range(10))
def test_racing_verdicts_settle_on_the_best_cause_everywhere_despite_loss(seed, warm_s):
    network = Network(8, seed, loss=0.3)
    assignments = network.start_all()
    network.run(warm_s)
    network.issue(2, crash(2, Cause.COMMUNICATION))
    network.issue(6, crash(6))
    network.run(20)
    (verdict,) = network.verdicts()
    assert verdict.finding == crash(6)
    assert all(assignment.condemned for assignment in assignments)


def test_a_restarted_rank_opens_an_attempt_that_the_earlier_verdict_does_not_end():
    network = Network(2)
    old = network.start_all()
    network.run(2)
    network.end(1, old[1])
    new = network.start(1, 1)
    network.issue(0, crash(1))
    network.run(2)
    assert [assignment.condemned for assignment in (*old, new)] == [True, True, False]
    assert [node.state.attempts.current.id.number for node in network.nodes.values()] == [2, 2]


def test_a_late_verdict_still_reaches_a_process_that_was_carried_over():
    network = Network(3)
    assignments = network.start_all()
    network.run(3)
    network.cut = {0}
    network.issue(0, crash(0))
    network.end(1, assignments[1])
    new = network.start(1, 1, age=0)
    network.run(2)
    assert assignments[2] in network.nodes[2].state.attempts.current.living()
    network.cut = set()
    network.run(3)
    assert (assignments[2].condemned, new.condemned) == (True, False)


@pytest.mark.parametrize(("age", "condemned"), [(10, True), (1, False)])
def test_a_node_that_comes_late_shares_the_verdict_only_if_its_rank_began_before_it(age, condemned):
    network = Network(2)
    network.start(0, 0)
    network.issue(0, crash(0))
    network.run(5)
    late = network.start(1, 1, age)
    network.run(2)
    assert late.condemned == condemned


def test_a_replacement_node_is_not_condemned_however_early_it_began():
    network = Network(2)
    network.start_all()
    network.run(2)
    del network.nodes[1]
    network.issue(0, crash(1))
    replacement = network.start(2, 1, age=50)
    network.run(2)
    assert not replacement.condemned
    assert network.nodes[2].state.attempts.current.id.number == 2


def test_exited_ranks_of_a_finished_attempt_are_not_part_of_the_next():
    network = Network(2)
    network.end(0, network.start(0, 0))
    network.run(3)
    network.start(1, 1)
    network.run(2)
    assert network.nodes[0].state.attempts.current.assignments == {}


def test_replaying_a_whole_condemned_run_to_restarted_daemons_does_nothing():
    network = Network(2)
    network.start_all()
    network.run(2)
    network.nodes[0].start_directive(PAUSE, 1000, network.now)
    network.issue(0, crash(0))
    network.run(2)
    recording, network.nodes = list(network.sent), {}
    assignments = [network.start(rank, rank, age=1000) for rank in range(2)]
    for packet in recording:
        network.deliver(*packet)
    assert not any(assignment.condemned for assignment in assignments)
    assert all(not node.state.members.by_id and node.state.paused_until < 0 for node in network.nodes.values())
    join_requests = sum(not packets.unseal(packet, wire.Gossip, KEYS).to for *_, packet in recording)
    assert network.refused["stale"] == len(recording) - join_requests > 0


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


def states(network, of):
    """Return the states that the other nodes' tables give this node."""
    member_id = network.nodes[of].state.member_id
    return {node.state.members.by_id[member_id].state for name, node in network.nodes.items() if name != of}


def test_a_silent_node_is_suspected_then_lost_and_refutes_that_when_it_returns():
    network, seen = formed(6), []
    network.cut = {3}
    for _ in range(100):
        network.run(0.1)
        seen += [max(states(network, 3))]
    assert list(dict.fromkeys(seen)) == [MemberState.ALIVE, MemberState.SUSPECT, MemberState.LOST]
    assert states(network, 3) == {MemberState.LOST}
    network.cut = set()
    network.run(8)
    assert all(states(network, name) == {MemberState.ALIVE} for name in network.nodes)


def test_one_bad_link_gets_nobody_suspected_since_others_probe_across_it():
    network = formed(4)
    network.bad_link = {1, 2}
    incarnations = [node.state.members.me.incarnation for node in network.nodes.values()]
    network.run(30)
    assert [node.state.members.me.incarnation for node in network.nodes.values()] == incarnations


def test_a_node_that_receives_nothing_raises_its_awareness_and_is_slower_to_declare_others_lost():
    network = formed(6)
    network.cut = {3}
    while states(network, 3) != {MemberState.LOST}:
        network.run(0.1)
    assert network.nodes[3].detector.awareness > 0
    assert all(member.present for member in network.nodes[3].state.members.by_id.values())


def test_a_node_that_sent_a_leave_message_is_never_declared_lost():
    network = formed(4)
    network.nodes[3].leave(network.now)
    network.run(0.02)
    network.cut = {3}
    network.run(20)
    assert states(network, 3) == {MemberState.LEFT}


def test_a_full_table_makes_room_only_by_forgetting_an_absent_member(monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBERS", 2)
    table = members.Members(wire.Member("me", 0, "n"))
    assert [table.merge(wire.Member(name, 0, "n"), 0) for name in "abc"] == [True, True, False]
    table.merge(wire.Member("a", 0, "n", state=MemberState.LOST), 0)
    assert table.merge(wire.Member("c", 0, "n"), 0)
    assert (list(table.by_id), table.refused) == (["b", "c"], 1)


def test_a_huge_verdict_is_shortened_to_one_datagram():
    network = Network(2)
    assignments = network.start_all()
    network.run(1)
    culprits = tuple(Culprit(rank, "n" * 64) for rank in range(5000))
    network.issue(0, Finding(Kind.STARTUP, "h" * 400, culprits, detail="é" * 900, notes=("x" * 900,) * 9))
    network.run(0.1)
    assert assignments[1].condemned


def test_of_two_pauses_given_on_either_side_of_a_partition_the_longer_holds():
    network = formed(2)
    network.cut = {0}
    network.nodes[0].start_directive(PAUSE, 10, network.now)
    network.nodes[1].start_directive(PAUSE, 3600, network.now)
    network.run(1)
    network.cut = set()
    network.run(2)
    assert all(node.state.paused_until - network.now > 3500 for node in network.nodes.values())


def test_processes_that_all_existed_before_any_registered_do_not_replace_each_other():
    for seed in range(100):
        network = Network(3, seed, loss=0.3)
        assignments = [network.start(name, rank, age) for name, (rank, age) in enumerate([(0, 3), (1, 2), (1, 1)])]
        network.run(5)
        assert [node.state.attempts.current.id.number for node in network.nodes.values()] == [1, 1, 1], seed
        assert not any(assignment.origin for assignment in assignments), seed
