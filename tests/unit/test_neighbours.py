"""Which readings go to which neighbour and when, and when a node asks for or runs a review, as tables."""

import math

import pytest

from watchdog.core.checks import review_plan
from watchdog.core.checks.comparisons import Comparison
from watchdog.core.checks.neighbours import Neighbour, ReceivedReadings, by_neighbour
from watchdog.core.checks.outcomes import PARTIAL_NOTE, is_partial, outcome
from watchdog.core.checks.readings import NodeReadings, Nonfinite, Reading, Series
from watchdog.core.checks.review import Review
from watchdog.core.checks.review_plan import Reason, ReviewSchedule
from watchdog.core.checks.warnings import CheckWarnings
from watchdog.core.verdicts import DIVERGED, NONFINITE, SAME_DATA

DRIFT, NAN = Reason(DIVERGED, False), Reason(NONFINITE, False)


def series(kind, rank, *indexes, size=8):
    readings = tuple(Reading(index, 7, save_calls=index, gradient=9) for index in indexes)
    return Series(f"check {kind}", kind, rank, size, readings)


def indexes_in(found):
    return [(one.kind, one.rank, [reading.index for reading in one.readings]) for one in found]


@pytest.mark.parametrize(
    ("kind", "next_members", "expected"),
    [
        ("w", [None, "b"], {"b": [1]}),
        ("w", ["b", "c"], {"b": [0], "c": [1]}),
        ("w", [None, None], {}),
        ("l", [None, "b"], {"b": [0, 1]}),
        ("l", [None, None], {}),
    ],
)
def test_weights_go_to_the_next_ranks_node_and_so_do_all_its_groups_losses(kind, next_members, expected):
    routes = by_neighbour([series(kind, 0, 8), series(kind, 1, 8)], lambda one: next_members[one.rank])
    assert {member: [one.rank for one in sent] for member, sent in routes.items()} == expected


def test_a_reading_is_sent_until_a_call_succeeds_and_without_what_only_explains_a_fault():
    neighbour, have = Neighbour(), [series("w", 0, 8, 16)]
    neighbour.record_failure(False, 0)
    assert neighbour.unsent(have)[0].readings == (Reading(8, 7), Reading(16, 7))
    neighbour.record_sent(have, 1)
    assert indexes_in(neighbour.unsent([series("w", 0, 8, 16, 32), series("l", 0, 8)])) == [
        ("w", 0, [32]),
        ("l", 0, [8]),
    ]


@pytest.mark.parametrize(
    ("earlier_sends", "have", "expected"),
    [
        ([50], [series("w", 0, 8), series("w", 1, 8)], math.inf),
        ([50], [series("w", 0, 8, 16), series("w", 1, 8, 16)], 100),
        ([50], [series("w", 0, 8, 16), series("w", 1, 8)], 101),
        ([50], [series("l", 0, 16)], 101),
        ([99], [series("l", 0, 16)], 104),
        ([99], [series("w", 0, 8, 16), series("l", 0, 16)], 100),
        ([98, 99], [series("w", 0, 8, 16)], 103),
        ([98, 99], [series("l", 0, 3)], 100),
    ],
    ids=[
        "nothing is new",
        "every rank has its fingerprint",
        "a fingerprint waits for another rank's",
        "a loss waits for company",
        "a loss waits for the interval",
        "a fingerprint goes early",
        "but only by one interval",
        "the first steps never wait",
    ],
)
def test_when_readings_are_sent(earlier_sends, have, expected):
    neighbour = Neighbour()
    for at in earlier_sends:
        neighbour.record_sent([series("w", 0, 8), series("w", 1, 8)], at)
    assert neighbour.send_at(have, 100) == expected
    assert neighbour.send_at(have, 100.5) == max(expected, 100.5)


@pytest.mark.parametrize(("failures", "wait_s"), [([False], 0.5), ([False] * 3, 2), ([False] * 50, 30), ([True], 600)])
def test_a_neighbour_that_fails_or_refuses_is_called_less_often(failures, wait_s):
    neighbour = Neighbour()
    for is_refused in failures:
        neighbour.record_failure(is_refused, 100)
    assert neighbour.send_at([series("w", 0, 0)], 100) == 100 + wait_s


def test_received_readings_are_kept_once_and_are_bounded():
    received = ReceivedReadings()
    received.add([series("w", 5, 0, 1, 2), series("w", 5, 1, 2, 4)])
    assert indexes_in(received.series) == [("w", 5, [0, 1, 2, 4])]
    received.add([series("w", 5, *range(8, 100))])
    assert indexes_in(received.series) == [("w", 5, [0, 1, 2, *range(92, 100)])]
    received.add(series("l", rank, 8) for rank in range(5000))
    assert (len(received.series), received.series[-1].rank) == (4096, 4999)


@pytest.mark.parametrize(
    ("position", "expected"), [(0, []), (1, [0]), (15, [0, 1, 2]), (16, [1, 0, 2]), (2047, [127, 0, 1, 2])]
)
def test_a_request_for_a_review_goes_up_a_tree(position, expected):
    assert review_plan.positions_to_ask(position) == expected


@pytest.mark.parametrize(("nodes", "position", "wait_s"), [(4, 0, 0), (4, 1, 0.5), (4, 3, 1), (2000, 1023, 20)])
def test_a_node_asks_once_and_reviews_itself_only_at_its_turn(nodes, position, wait_s):
    schedule = ReviewSchedule()
    schedule.want([DRIFT], 100)
    assert [schedule.take_requests(100), schedule.take_requests(101)] == [(DRIFT,), ()]
    assert [schedule.due(nodes, position, 100 + wait_s + more_s) for more_s in (-0.01, 0)] == [(), (DRIFT,)]
    schedule.record_review([DRIFT], nodes, 100)
    assert schedule.is_idle


def review_times(schedule, reason, seconds):
    times = []
    for now in seconds:
        schedule.want([reason], now)
        if reason in schedule.due(0, 0, now):
            schedule.record_review([reason], 0, now)
            times.append(now)
    return times


def test_a_suspicion_that_is_never_confirmed_is_reviewed_ever_less_often_and_delays_no_other():
    schedule = ReviewSchedule()
    assert review_times(schedule, DRIFT, range(2400)) == [0, 6, 18, 42, 90, 186, 378, 762, 1530, 2298]
    assert review_times(schedule, NAN, [2400]) == [2400]


@pytest.mark.parametrize(("changed", "start", "gaps"), [([DIVERGED], 400, 6), ([], 2000, 6), ([NONFINITE], 400, 768)])
def test_the_rest_is_short_again_after_a_change_or_a_quiet_time(changed, start, gaps):
    schedule = ReviewSchedule()
    review_times(schedule, DRIFT, range(400))
    schedule.record_change(changed)
    first, second, *_ = review_times(schedule, DRIFT, range(start, start + 2000))
    assert second - first == gaps


@pytest.mark.parametrize(("kinds", "expected"), [([DIVERGED], "wbf"), ([SAME_DATA], "sl"), ([NONFINITE], "")])
def test_a_review_fetches_only_the_series_that_it_needs(kinds, expected):
    node = NodeReadings("a", tuple(series(kind, 0, 8) for kind in "wbfsl"), (Nonfinite(3),))
    needed = review_plan.needed_for([Reason(kind, False) for kind in kinds], node)
    assert ("".join(one.kind for one in needed.series), needed.nonfinite) == (expected, node.nonfinite)


@pytest.mark.parametrize(("size", "expected"), [(2, set()), (8, {"late", "partly late", "empty"})])
def test_a_review_waits_only_for_nodes_that_may_yet_take_the_reading(size, expected):
    nodes = {
        "there": [series("w", 0, 8, 16)],
        "skipped it": [series("w", 2, 8, 32)],
        "late": [series("w", 3, 8), series("f", 3, 16)],
        "partly late": [series("w", 1, 16), series("w", 4, 8)],
        "empty": [],
    }
    comparison = Comparison(series("w", 0, 16, size=size), {0: Reading(16, 1), 1: Reading(16, 2)})
    readings = {name: NodeReadings(name, tuple(have)) for name, have in nodes.items()}
    assert review_plan.nodes_behind([comparison], readings) == expected


def nan_review(first_steps, is_over=False):
    losses = (Nonfinite(step, step, is_over=is_over, rank=rank) for rank, step in first_steps.items())
    return Review([NodeReadings("node", (), tuple(losses))])


def test_a_review_of_all_ranks_corrects_a_partial_one_and_only_it_resolves():
    state, whole, side = CheckWarnings(), {0: 10, 1: 11, 2: 11, 3: 11}, {2: 11, 3: 11}

    def after(review, has_every_rank):
        state.merge(outcome(review, state, "attempt", 4, [], has_every_rank))
        warning = state.latest[NONFINITE]
        assert is_partial(warning) == (PARTIAL_NOTE in warning.finding.notes)
        return warning.id, [culprit.rank for culprit in warning.finding.culprits], warning.is_resolved

    first, blamed, _ = after(nan_review(side), False)
    assert blamed == [2, 3]
    assert outcome(nan_review(whole), CheckWarnings(), "attempt", 4, [], True)[0].id == first
    assert after(nan_review(whole), True) == (first, [0], False)
    assert after(nan_review(side, is_over=True), False) == (first, [0], False)
    assert after(nan_review(whole, is_over=True), True) == (first, [0], True)
    second, blamed, is_resolved = after(nan_review({3: 50}), True)
    assert (second != first, blamed, is_resolved) == (True, [3], False)
