"""A replaced node cannot end the attempt that replaced it, and a duplicate rank does not count as a replacement."""

import pytest
from harness.gossip_network import Network, crash

from watchdog.core.mesh.directives import PAUSE
from watchdog.core.samples import Activity, NodeStatus


def train(network, assignments, seconds=2, activity=Activity.MOVING):
    """Make each process step twice. `assignments` is by node name."""
    for name, assignment in assignments.items():
        network.nodes[name].state.status = NodeStatus(activity)
        for _ in range(2):
            network.nodes[name].state.attempts.record_step(assignment, network.now)
    network.run(seconds)


def fail(network, name, assignment):
    """Crash a process as the daemon handles it: if it has an origin, the verdict is against that attempt."""
    node = network.nodes[name]
    about = assignment.origin or node.state.attempts.current
    if assignment.origin:
        node.state.attempts.remove_after(assignment.origin, assignment)
    network.end(name, assignment)
    node.issue(crash(assignment.rank), about, network.now)
    before = len(network.sent)
    network.run(5)
    assert len(network.sent) - before < 500, "two nodes answer each other without end"


@pytest.mark.parametrize("fails_after_s", [0, 0.1, 5])
@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("fresh_daemons", [False, True])
@pytest.mark.parametrize(("had_met", "had_trained"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_frozen_node_cannot_end_the_attempt_that_replaced_it(
    had_met, had_trained, fresh_daemons, paused, fails_after_s
):
    network = Network(2)
    first, old = network.start(0, 0), network.start("frozen", 1)
    network.run(2 * had_met)
    if had_trained:
        train(network, {0: first, "frozen": old}, seconds=0)
    frozen = network.nodes.pop("frozen")
    frozen.status = network.nodes[0].state.status = NodeStatus(Activity.IDLE)
    network.run(30)
    network.end(0, first)
    if fresh_daemons:
        del network.nodes[0]
    network.run(5)
    new = network.start_all()
    network.run(2)
    train(network, dict(enumerate(new)))
    for node in network.nodes.values() if paused else ():
        node.state.status = NodeStatus(Activity.BUSY)
    network.nodes["frozen"] = frozen
    network.run(fails_after_s)
    fail(network, "frozen", old)
    assert [assignment.condemned for assignment in new] == [False, False]
    fail(network, 1, new[1])
    assert new[0].condemned


@pytest.mark.parametrize("number", [1, 3])
def test_an_old_verdict_that_reaches_a_replaced_node_late_does_not_end_the_new_launch(number):
    network = Network(2)
    new = network.start_all()
    network.run(2)
    train(network, dict(enumerate(new)), seconds=20)
    old = network.start(9, 1, age=60)
    attempts = network.nodes[9].state.attempts
    ended = attempts.open(number)
    attempts.isolate([old])
    for node in network.nodes.values():
        node.state.status = NodeStatus(Activity.MOVING if node is not network.nodes[9] else Activity.IDLE)
    network.cut = {9}
    fail(network, 9, old)
    attempts.condemn(network.nodes[9].state.verdict_for(crash(1), ended, False), network.now)
    network.cut = set()
    network.run(10)
    assert network.nodes[9].state.member_id in network.nodes[0].state.members.by_id
    assert [assignment.condemned for assignment in new] == [False, False]
    fail(network, 1, new[1])
    assert new[0].condemned


def test_a_node_that_has_just_woken_does_not_displace_its_replacement():
    network = Network(2)
    train(network, dict(enumerate(network.start_all())))
    network.run(10)
    replacement = network.start("new", 1, age=1)
    network.run(2)
    assert replacement.origin is None


@pytest.mark.parametrize("id_changes", [False, True])
@pytest.mark.parametrize("activity", [Activity.MOVING, Activity.BUSY])
def test_a_rank_that_never_beats_is_not_isolated_when_a_duplicate_comes(activity, id_changes):
    network = Network(3)
    first, silent = network.start(0, 0), network.start(1, 1)
    network.run(5)
    last = network.start(2, 2)
    network.run(2)
    train(network, {0: first, 2: last}, seconds=10, activity=activity)
    network.start("extra", 1, age=5)
    network.run(2)
    network.nodes[1].state.members.merge(
        network.nodes[0].state.members.by_id[network.nodes["extra"].state.member_id], network.now
    )
    if id_changes:  # The duplicate's random id for the attempt may be the lowest, which the others then adopt.
        for name in (0, 2):
            attempts = network.nodes[name].state.attempts
            attempts.add_random_id(attempts.current, "0" * 10)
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
    for rank in (1, 2, 3):
        extras.append(network.start("extra", rank, age=60))
        network.run(0.5)
    fail(network, "extra", extras[-1])
    assert [assignment.condemned for assignment in (*extras, *ranks)] == [True] * 3 + [False] * 4


def test_a_node_that_offers_its_verdict_after_every_answer_is_not_asked_without_end(monkeypatch):
    """Daemons of earlier releases send their verdict in reply to every answer."""
    network = Network(2)
    ranks = network.start_all()
    network.run(2)
    train(network, dict(enumerate(ranks)))
    extra = network.start("extra", 1, age=3)
    agreement = network.nodes["extra"]._agreement
    monkeypatch.setattr(
        agreement,
        "verdict_to_send",
        lambda m, now: agreement._missing_verdict(m, now) if m.wants_answer or m.echo else None,
    )
    fail(network, "extra", extra)
    assert [assignment.condemned for assignment in ranks] == [False, False]


def test_a_replaced_node_whose_ranks_have_just_died_is_not_taken_for_the_younger_one():
    network = Network(2)
    ranks = network.start_all()
    network.run(2)
    train(network, dict(enumerate(ranks)), seconds=10)
    network.cut = {0, 1}
    replacement = network.start("new", 0, age=1)
    old, new = network.nodes[0], network.nodes["new"]
    network.run(1)
    new.state.members.merge(old.state.members.me, network.now)
    network.end(0, ranks[0])
    new.receive(old._message(new.state.member_id, network.now, echo=network.now), ("host", 0), network.now)
    assert replacement.origin is None


def replaced_run():
    """Return a network that trains, the process that had rank 1 in the attempt before, and the new processes."""
    network = Network(2)
    old = network.start("old", 1)
    frozen = network.nodes.pop("old")
    network.run(10)
    new = network.start_all()
    network.run(2)
    train(network, dict(enumerate(new)))
    network.nodes["old"] = frozen
    return network, old, new


def test_a_verdict_sent_just_as_a_replaced_nodes_ranks_die_does_not_end_the_new_attempt():
    network, old, new = replaced_run()
    network.cut = {"old"}
    train(network, {"old": old})
    sender = network.nodes["old"]
    network.issue("old", crash(1))
    network.end("old", old)
    fields = {"echo": network.now, "closed_s": 0, "verdict": sender.state.attempts.current.verdict}
    network.nodes[0].receive(
        sender._message(network.nodes[0].state.member_id, network.now, **fields), ("host", "old"), network.now
    )
    assert not new[0].condemned


def test_a_restarted_daemon_takes_no_verdict_from_the_node_that_its_node_replaced():
    network, old, _ = replaced_run()
    fail(network, "old", old)
    del network.nodes[1]
    network.cut = {0}
    rank = network.start(1, 1, age=20)
    rank.found_training = True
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
    assert [assignment.condemned for assignment in (*new, replacement)] == [True, True, False]


def test_a_replaced_node_that_has_counted_more_attempts_keeps_no_verdict_from_a_restarted_daemon():
    network = Network(2)
    first, second = network.start_all()
    network.end("replaced", network.start("replaced", 1))
    network.nodes["replaced"].state.attempts.open(3)
    train(network, {0: first, 1: second}, seconds=5, activity=Activity.IDLE)
    assert [network.nodes[name].state.attempts.current.id.number for name in (0, 1)] == [1, 1]
    del network.nodes[1]
    network.end(0, first)
    network.issue(0, crash(0))
    network.run(1)
    found = network.start(1, 1, age=7)
    found.found_training = True
    network.run(2)
    assert found.condemned


def test_a_restarted_daemon_that_meets_a_replaced_node_first_still_takes_its_verdict():
    network, old, new = replaced_run()
    fail(network, "old", old)
    network.nodes[0].state.attempts.open(2)
    network.run(2)
    train(network, dict(enumerate(new)))
    del network.nodes[1]
    fail(network, 0, new[0])
    followed = network.nodes["old"].state.attempts.current
    assert followed.verdict and not followed.assignments
    network.cut = {0}
    found = network.start(1, 1, age=20)
    found.found_training = True
    network.nodes[1].seeds = [("host", "old")]
    network.run(1)
    network.cut = set()
    network.run(3)
    assert found.condemned


def test_a_relaunch_does_not_join_the_attempt_that_a_rank_has_left_before_its_first_step():
    network = Network(2)
    first, old = network.start(0, 0), network.start("frozen", 1)
    network.run(2)
    attempts = network.nodes[0].state.attempts
    origin = attempts.current
    attempts.open(2)
    first.origin = origin  # As if the other node's rank had been taken for a relaunch.
    network.run(2)
    frozen = network.nodes.pop("frozen")
    network.run(10)
    attempts.remove_after(origin, first)
    network.end(0, first)
    new = network.start_all()
    network.run(2)
    train(network, dict(enumerate(new)))
    network.nodes["frozen"] = frozen
    frozen.tick(network.now)
    fail(network, "frozen", old)
    assert [assignment.condemned for assignment in new] == [False, False]


@pytest.mark.parametrize("packet_is_of", ["the old launch", "the new launch"])
def test_a_packet_that_reaches_a_replaced_node_does_not_tie_a_restarted_daemon_to_its_verdict(packet_is_of):
    network = Network(2)
    first, old = network.start(0, 0), network.start("old", 1)
    network.run(2)
    train(network, {0: first, "old": old})
    network.cut = {"old"}
    earlier = network.nodes.pop(0)
    network.run(10)
    network.start(0, 0, age=0)
    network.run(5)
    fail(network, "old", old)
    woken, restarted = network.nodes["old"], network.nodes.pop(0)
    sender = earlier if packet_is_of == "the old launch" else restarted
    woken.receive(sender._message(woken.state.member_id, network.now), ("host", 0), network.now)
    network.cut = set()
    found = network.start(0, 0, age=10)
    found.found_training = True
    network.nodes[0].seeds = [("host", "old")]
    network.run(3)
    assert woken.state.member_id in network.nodes[0].state.members.by_id
    assert not found.condemned


def test_a_relaunch_does_not_join_an_attempt_that_only_a_node_with_no_ranks_takes_for_open():
    network = Network(2)
    first, second = network.start_all()
    network.end("spare", network.start("spare", 1))
    network.run(2)
    for node in network.nodes.values():
        node.state.attempts.open(2, "0123456789")
    train(network, {0: first, 1: second})
    del network.nodes[1]
    network.cut = {"spare"}
    fail(network, 0, first)
    network.cut = {0}
    new = network.start(1, 1, age=0)
    network.nodes[1].state.attempts.open(2)
    network.nodes[1].seeds = [("host", "spare")]
    network.run(1)
    assert network.nodes["spare"].state.member_id in network.nodes[1].state.members.by_id
    network.cut = set()
    network.run(5)
    assert not new.condemned


def test_a_packet_sent_just_after_a_nodes_last_rank_exited_does_not_hide_the_relaunch():
    network = Network(2)
    old = network.start_all()
    network.run(2)
    train(network, dict(enumerate(old)))
    network.end(1, old[1])
    ended = network.nodes.pop(1)
    ended.start_directive(PAUSE, 0, network.now)  # It sends before its next tick has cleared `running`.
    new = network.start(1, 1, age=0.001)
    for _, message in ended.outbox:
        network.nodes[0].receive(message, ("host", 1), network.now)
    network.run(2)
    fail(network, 0, old[0])
    assert (old[0].condemned, new.condemned) == (True, False)


def test_a_node_notices_one_relaunch_after_another_while_its_old_rank_still_runs():
    network = Network(2)
    ours, theirs = network.start_all()
    for _ in range(3):
        network.run(2)
        train(network, {0: ours, 1: theirs})
        del network.nodes[1]
        network.run(1)
        theirs = network.start(1, 1, age=0.1)
        network.run(2)
        fail(network, 0, ours)
        assert not theirs.condemned
        ours = network.start(0, 0, age=0)


def test_a_node_that_has_trained_notices_a_relaunch_whose_ranks_are_taken_for_leftovers_on_their_own_node():
    network = Network(2)
    old = network.start_all()
    network.nodes[0].state.attempts.open(2)
    network.run(2)
    train(network, dict(enumerate(old)))
    del network.nodes[1]
    network.run(1)
    new = network.start(1, 1, age=0.1)
    network.nodes[1].state.attempts.isolate([new])  # As if a later starter of its own launch had seemed a relaunch.
    network.run(2)
    fail(network, 0, old[0])
    assert (old[0].condemned, new.condemned) == (True, False)


@pytest.mark.parametrize(("is_isolated", "attempts"), [(False, 2), (True, 1)])
def test_a_stray_rank_that_keeps_sending_opens_at_most_one_attempt_in_a_job_that_trains(is_isolated, attempts):
    network = Network(2)
    ranks = dict(enumerate(network.start_all()))
    network.run(2)
    train(network, ranks)
    stray = network.start("stray", 0, age=0)
    node, sender = network.nodes[0], network.nodes.pop("stray")
    if is_isolated:
        sender.state.attempts.isolate([stray])
    sender.tick(network.now)
    for _ in range(5):
        network.run(0.1)
        train(network, ranks, seconds=1)
        node._agreement.detect_relaunch(sender._message(node.state.member_id, network.now), network.now)
    assert node.state.attempts.current.id.number == attempts
