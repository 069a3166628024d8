"""The tree, the summaries and what follows from them, as tables."""

import math
import random

import msgspec
import pytest
from harness.made_up_steps import pipeline_times
from msgspec.structs import replace

from watchdog.core.limits import Limits
from watchdog.core.mesh import summaries, survey_plan, tree
from watchdog.core.mesh.members import Members
from watchdog.core.mesh.roll_call_plan import routine_interval_s
from watchdog.core.mesh.summaries import Summary, Waiting
from watchdog.core.mesh.survey_plan import FollowUps
from watchdog.core.mesh.wire import Member, MemberState
from watchdog.core.samples import RankReport, Snapshot
from watchdog.core.slowdowns.measurement import Measurement
from watchdog.core.view import NodeReport


def members(count):
    return [Member(f"{number:05}", 0, "node", relays=True) for number in range(count)]


@pytest.mark.parametrize(("count", "branches", "direct"), [(32, 0, 32), (33, 6, 0), (1024, 32, 0), (12_499, 24, 0)])
def test_members_are_split_evenly_over_the_levels(count, branches, direct):
    found, alone = tree.split(everyone := members(count), 32)
    assert (len(found), len(alone)) == (branches, direct)
    assert [*alone, *(member for branch in found for member in branch.members)] == everyone


def test_only_a_live_member_that_can_relay_and_has_not_failed_is_a_relay():
    table = members(9)
    table[0] = replace(table[0], state=MemberState.SUSPECT)
    table[1] = replace(table[1], relays=False)
    branches, direct = tree.split(table, 3, failed={"00003", "00004", "00005"})
    assert [branch.relay.id for branch in branches] == ["00002", "00006"]
    assert [member.id for member in direct] == ["00000", "00003", "00004", "00005"]


def test_members_that_share_a_rank_are_found_as_their_ranks_change():
    table, asked = Members(Member("me", 0, "node")), Member("asked", 0, "node", ((250, 260), (9000, 9000)))
    for incarnation, (ranks, shares) in enumerate([((260, 600), True), ((261, 600), False), ((600, 9000), True)]):
        table.merge(Member("other", incarnation, "node", (ranks,)), 0)
        assert [member.id for member in table.sharing_ranks_with(asked)] == (["other"] if shares else [])
    table.merge(Member("other", 3, "node", state=MemberState.LOST), 0)
    table.forget_replaced(1)
    assert (table.by_id, table.sharing_ranks_with(asked)) == ({}, [])


@pytest.mark.parametrize(("nodes", "seconds", "is_surveyed"), [(2, 5, False), (21, 30, False), (12_500, 30, True)])
def test_a_job_of_any_size_is_looked_at_every_30_s(nodes, seconds, is_surveyed):
    assert (routine_interval_s(Limits(), nodes), survey_plan.is_surveyed(nodes)) == (seconds, is_surveyed)


def node(number, warning_ids=(), **fields):
    healthy = {"step": 100, "beats": 100, "step_s": 1, "snapshot": Snapshot(marks=((99, 99, 990), (100, 100, 1000)))}
    ranks = [RankReport(8 * number + index, **healthy) for index in range(8)]
    ranks[3] = replace(ranks[3], **fields)
    return summaries.summarise(NodeReport("node", Limits(), tuple(ranks), warning_ids=warning_ids))


@pytest.mark.parametrize(
    ("fields", "took_s", "signs"),
    [
        ({}, 0, set()),
        ({"step": 110}, 0, set()),
        ({"step": 111}, 0, {"steps apart"}),
        ({"step": 111}, 2, set()),
        ({"step": 111, "automatic": True}, 0, set()),
        ({"step": 9}, 0, {"steps apart", "steps too far apart"}),
        ({"quiet_s": 3}, 0, {"unusual ranks"}),
        ({"quiet_s": 20, "step_s": 20}, 0, set()),
        ({"beats": 0}, 0, {"unusual ranks"}),
        ({"alive": False}, 0, {"unusual ranks"}),
        ({"snapshot": Snapshot(marks=((100, 100, 980),))}, 0, {"collectives apart"}),
        ({"warning_ids": ("a",)}, 0, {"warnings"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_what_one_rank_shows_survives_merging(fields, took_s, signs):
    branches = [summaries.merge([node(0), node(1)]), summaries.merge([node(2), node(3, **fields)])]
    assert survey_plan.signs_in(summaries.merge(branches), Limits(max_step_skew=50), took_s).keys() == signs


def test_a_summary_does_not_grow_with_the_job():
    one, many = node(0), summaries.merge([node(number) for number in range(200)])
    assert many.ranks == 1600
    assert len(msgspec.msgpack.encode(many)) <= len(msgspec.msgpack.encode(one)) + 8


@pytest.mark.parametrize(("slow_share", "suspect"), [(None, None), (0.25, 7)])
def test_the_rank_that_waits_least_by_chance_among_100_000_is_no_suspect(slow_share, suspect):
    rng, ticks = random.Random(0), 600
    shares = [rng.gauss(0.5, math.sqrt(0.25 / ticks)) for _ in range(100_000)]
    shares[7] = slow_share or shares[7]
    waiting = Waiting(len(shares), ticks, sum(shares), min(shares), shares.index(min(shares)))
    assert survey_plan.suspect_in(Summary(waiting=waiting)) == suspect


def followed(surveys):
    """Return the numbers of the surveys that a roll call follows. Each has its signs, and whether it is complete."""
    plan, found = FollowUps(), []
    for number, (signs, has_every_rank) in enumerate(surveys):
        plan.record_survey(signs, has_every_rank)
        if plan.is_due(30, 12_500, 30 * number):
            plan.record_roll_call(math.inf, 30 * number)
            found.append(number)
    return found


@pytest.mark.parametrize(
    ("surveys", "expected"),
    [
        ([({}, True)] * 5, []),
        ([({"a": 1}, True)] * 20, [0, 1, 2, 3, 5, 9, 17]),
        ([({"a": 1}, True)] * 7 + [({"a": 2}, True)], [0, 1, 2, 3, 5, 7]),
        ([({}, False), ({}, True)] * 2, []),
        ([({}, False)] * 3, [1, 2]),
    ],
)
def test_which_surveys_a_roll_call_follows(surveys, expected):
    assert followed(surveys) == expected


def test_a_heavy_stage_is_no_straggler_if_only_some_of_its_ranks_are_timed():
    times = pipeline_times([0.02, 0.02, 0.04, 0.02], replicas=8)
    measurement = Measurement(32, left_out=range(1, 32, 2))
    measurement.add(times[::2])
    result, stragglers = measurement.analyse()
    assert ([found.cause for found in result.found], stragglers.found) == (["pipeline_stage"], ())
    assert (result.note, stragglers.is_partial) == ("The steps of 16 of the 32 ranks were timed.", False)
