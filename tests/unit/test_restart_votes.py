"""The leader's count of the votes on a restart, as tables."""

import math

import pytest

from watchdog.core.failures import Next, NextStep
from watchdog.core.retries import votes
from watchdog.core.retries.decision import exit_because
from watchdog.core.retries.votes import Vote, VoteCount, VoteReply, VoteState

RESTART, BUG = NextStep(Next.RESTART, "again"), NextStep(Next.BUG, "a bug")
READY, ENDING, TRAINING = Vote(VoteState.READY, RESTART), Vote(VoteState.ENDING), Vote(VoteState.TRAINING)
LEAVING = Vote(VoteState.LEAVING, exit_because("it was told to stop"))
SMALL, LARGE = votes.timing(3, 10), votes.timing(1000, 10)
NODES = {"a": "gpu-a", "b": "gpu-b", "c": "gpu-c"}


def counted(rounds, voters=NODES, timing=SMALL):
    """Count rounds of (time, the voters' ids, their vote), in order."""
    count = VoteCount()
    count.lead(voters, timing)
    for seq, (now, ids, vote) in enumerate(rounds):
        for voter in ids:
            count.record(voter, vote, seq, now)
    return count


def each_second(ids, last, vote=READY, first=0):
    return [(now, ids, vote) for now in range(first, last + 1)]


def merged(*lists):
    return sorted((one for rounds in lists for one in rounds), key=lambda one: one[0])


UNDECIDED = {
    "nobody has voted": [],
    "a majority is ready": each_second("ab", 9),
    "all are ready, but not all have said so again": [(0, "abc", READY), (0.1, "ab", READY)],
    "a node takes an hour to end its ranks": merged(each_second("ab", 3600), each_second("c", 3600, ENDING)),
    "a node is silent, but nobody is ready yet": each_second("ab", 100, ENDING),
    "a node was lost while it was ready": [(0, "c", READY), (0.5, "ab", READY), (0.6, "ab", READY)],
    "a node's last vote is old": [(0, "abc", READY), (0, "c", READY), *each_second("a", 4), (4, "b", READY)],
    "a node is no longer ready": [(0, "abc", READY), (0.1, "c", ENDING), (0.2, "ab", READY)],
    "a node's launcher has gone on": [*each_second("ab", 1), (1, "c", TRAINING), (2, "ab", READY)],
    "a stranger votes in place of a node": each_second("abx", 2),
    "a stranger leaves": [(0, "x", LEAVING)],
    "a node votes in a way that this release does not know": merged(each_second("ab", 2), [(1, "c", Vote("new"))]),
    "the leader was frozen, so it heard nobody": [(0, "abc", ENDING), (1, "a", READY), (60, "a", READY)],
    "the leader wakes and reads old votes": [(0, "abc", READY), (60, "abc", READY)],
}


@pytest.mark.parametrize("rounds", UNDECIDED.values(), ids=UNDECIDED)
def test_there_is_no_decision(rounds):
    assert counted(rounds).decision is None


FIVE = NODES | {"d": "gpu-d", "e": "gpu-e"}
TWO_TASKS = NODES | {"d": "gpu-c"}
# The votes, the voters, and then the decision's action, words, nodes to leave out and silent nodes.
DECIDED = {
    "all are ready twice": ([(0, "abc", READY), (0.1, "abc", READY)], NODES, Next.RESTART, "again", "", ""),
    "a job of one node": ([(0, "a", READY)] * 2, {"a": "gpu-a"}, Next.RESTART, "again", "", ""),
    "a node is back just in time": (
        [*each_second("ab", 9), (9.5, "c", READY), (9.6, "abc", READY)], NODES, Next.RESTART, "again", "", "",
    ),
    "one node has found a bug": (
        [(0, "ab", READY), (0, "c", Vote(VoteState.READY, BUG))] * 2, NODES, Next.BUG, "a bug", "", "",
    ),
    "a node leaves": ([(0, "c", LEAVING)], NODES, Next.EXIT, "told to stop", "", ""),
    "a node leaves a job with a bug": (
        [(0, "a", Vote(VoteState.READY, BUG)), (0, "c", LEAVING)], NODES, Next.BUG, "a bug", "", "",
    ),
    "a node leaves, but proposes a restart": (
        [(0, "c", Vote(VoteState.LEAVING, RESTART))], NODES, Next.EXIT, "is leaving", "", "",
    ),
    "a node never votes": (each_second("ab", 10), NODES, Next.EXIT, "gpu-c did not agree", "c", "c"),
    "a node falls silent": (
        merged(each_second("ab", 15), each_second("c", 5, ENDING)), NODES, Next.EXIT, "within 10.0s", "c", "c",
    ),
    "most are silent, so the leader may be cut off": (each_second("ab", 10), FIVE, Next.EXIT, "gpu-c", "", "cde"),
    "the leader is cut off, and one node's time runs out first": (
        [(0, "abc", READY), (0.5, "c", READY), *each_second("a", 10, first=1)], NODES, Next.EXIT, "gpu-b did", "", "b",
    ),
    "half are silent": (each_second("a", 10), {"a": "gpu-a", "b": "gpu-b"}, Next.EXIT, "gpu-b", "", "b"),
    "another task answers on the silent task's node": (each_second("abc", 10), TWO_TASKS, Next.EXIT, "gpu-c", "", ""),
    "the leader's launcher has gone on without a node": (
        [(0, "ac", TRAINING), *each_second("b", 10)], NODES, Next.EXIT, "gone on without", "", "",
    ),
    "the nodes never met": (each_second("ab", 10), None, Next.EXIT, "not all of its nodes were found", "", ""),
    "the others have gone while the leader was frozen": (
        [(0, "ab", READY), *each_second("a", 70, first=60)], NODES, Next.EXIT, "gpu-b, gpu-c", "", "bc",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("rounds", "voters", "action", "words", "exclude", "silent"), DECIDED.values(), ids=DECIDED)
def test_the_last_round_decides(rounds, voters, action, words, exclude, silent):
    assert counted(rounds[:-1], voters).decision is None
    decision = counted(rounds, voters).decision
    names = [tuple(f"gpu-{voter}" for voter in ids) for ids in (exclude, silent)]
    assert [decision.action, decision.exclude, decision.silent_nodes] == [action, *names]
    assert words in decision.text


@pytest.mark.parametrize(
    ("rounds", "action"),
    [
        ([*each_second("abc", 1), (1, "c", LEAVING), *each_second("a", 30, first=2)], Next.RESTART),
        ([*each_second("ab", 10), *each_second("abc", 13, first=11)], Next.EXIT),
    ],
)
def test_a_decision_never_changes(rounds, action):
    count = counted(rounds)
    assert {count.reply_to(voter).decision.action for voter in NODES} == {action}


def test_a_vote_that_was_overtaken_is_ignored():
    count = counted([(0, "ab", READY)])
    count.record("c", ENDING, 5, 0)
    for seq in (3, 4, 5):
        count.record("c", READY, seq, 0)
        count.record("a", READY, seq, 0)
        count.record("b", READY, seq, 0)
    assert count.decision is None


def test_votes_that_came_before_the_leaders_own_count_only_if_they_are_voters():
    count = VoteCount()
    for seq in range(2):
        for voter in "bx":
            count.record(voter, READY, seq, 0)
    count.lead(NODES, SMALL)
    for seq in (2, 3):
        for voter in "abx":
            count.record(voter, READY, seq, 0)
    assert count.decision is None
    for seq, voter in enumerate("cabc", 4):
        count.record(voter, READY, seq, 0)
    assert count.decision == RESTART
    assert count.reply_to("x").decision.action == Next.EXIT


def test_the_replies_follow_the_stages_of_the_vote():
    rounds = [(0, "a", ENDING), (0, "ab", READY), (0, "c", READY), (0, "abc", READY)]
    counts = [counted(rounds[: number + 1]) for number in range(len(rounds))]
    assert [count.reply_to("a") for count in counts] == [
        VoteReply(),
        VoteReply(is_awaited=True),
        VoteReply(is_awaited=True, all_ready=True, again=True),
        VoteReply(RESTART),
    ]
    assert len({count.stage for count in counts}) == len(counts)


def test_a_large_job_does_not_vote_twice_but_needs_recent_votes():
    assert counted([(0, "abc", READY)], timing=LARGE).decision == RESTART
    rounds = [(0, "c", READY), *each_second("a", 6), (6, "b", READY)]
    assert counted(rounds, timing=LARGE).decision is None
    assert counted([*rounds, (7, "c", READY)], timing=LARGE).decision == RESTART


@pytest.mark.parametrize(("vote", "now", "is_outdated"), [(READY, 9, False), (READY, 10, True), (LEAVING, 10, False)])
def test_a_leader_that_wakes_long_after_it_allowed_a_restart_must_not_act_on_it(vote, now, is_outdated):
    assert counted([(0, "abc", vote), (0, "abc", vote), (now, "a", vote)]).is_outdated(now) is is_outdated


def test_the_leader_stays_until_those_that_still_vote_have_the_decision():
    count = counted([(0, "ab", ENDING), (1, "c", LEAVING)])
    count.reply_to("a")
    assert not count.has_told_all(1)
    assert count.has_told_all(SMALL.recent_s + 0.1)
    count.reply_to("b")
    assert count.has_told_all(1)


@pytest.mark.parametrize(
    ("nodes", "node_lost_s", "interval_s", "is_held", "silence_s"),
    [
        (2, 30, 1, True, 30),
        (2, 1, 1, True, 10),
        (100, math.inf, 1, True, 300),
        (101, 30, 0.202, False, 30),
        (1000, 30, 2, False, 30),
        (8000, 30, 16, False, 99),
    ],
)
def test_timing(nodes, node_lost_s, interval_s, is_held, silence_s):
    timing = votes.timing(nodes, node_lost_s)
    assert (timing.interval_s, bool(timing.hold_s), timing.silence_s) == (pytest.approx(interval_s), is_held, silence_s)


def led_by_one_node(first_voters):
    """Return two counts of one restart, as a node has them that is both the coordinator and the node of rank 0."""
    first, second = VoteCount(), VoteCount()
    first.lead(first_voters, SMALL)
    second.lead(NODES, SMALL)
    first.others, second.others = [second], [first]
    return first, second


@pytest.mark.parametrize(
    ("first_voters", "in_first", "in_second", "silent"),
    [
        (None, "a", "abc", None),
        (NODES, "a", "abc", None),
        (NODES, "abc", "a", None),
        (None, "a", "ab", ()),
        (None, "abc", "ab", ()),
        (NODES, "ab", "ac", ()),
        (NODES, "a", "ab", ("gpu-c",)),
        (NODES, "ab", "a", ("gpu-c",)),
    ],
)
def test_a_node_with_two_counts_gives_up_only_on_nodes_that_both_miss(first_voters, in_first, in_second, silent):
    counts = led_by_one_node(first_voters)
    for now in range(30):
        for count, ids in zip(counts, (in_first, in_second), strict=True):
            for voter in ids:
                count.record(voter, ENDING if voter == "c" else READY, now, now)
    assert {count.decision and count.decision.silent_nodes for count in counts} == {silent}


def test_a_count_that_no_node_votes_in_any_more_does_not_keep_the_other_waiting():
    earlier, count = led_by_one_node(NODES)
    earlier.record("a", TRAINING, 0, 0)
    for now in range(100, 115):
        count.record("a", READY, now, now)
    assert count.decision.silent_nodes == ("gpu-b", "gpu-c")


def test_a_count_in_which_no_node_is_ready_does_not_keep_the_other_waiting():
    other, count = led_by_one_node(NODES)
    for now in range(15):
        other.record("b", ENDING, now, now)
        count.record("b", ENDING, now, now)
        count.record("a", READY, now, now)
    assert count.decision.silent_nodes == ("gpu-c",)
