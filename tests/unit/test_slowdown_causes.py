"""Which cause of slow steps is found, with what share, and when its rank is a straggler."""

import random
from itertools import pairwise

import pytest
from harness.made_up_steps import analyse, pipeline_times, rank_times, with_sends
from msgspec.structs import replace

from watchdog.core.slowdowns.history import SMALLEST_SHARE

IN_TURN = random.Random(3).choices(range(4), k=1000)


def on(ranks, seconds):
    return lambda rank, step: seconds * (rank in ranks)


def moving(seconds, every=1):
    return lambda rank, step: seconds * (step % every == 0 and IN_TURN[step] == rank)


def once(seconds, ranks=(0,)):
    return lambda rank, step: seconds * (step == 45 and rank in ranks)


def slower(step, seconds, step_too=True):
    """Return a step in which a transfer took so much longer."""
    more_us = round(seconds * 1e6)
    return replace(step, step_us=step.step_us + more_us * step_too, transfer_us=step.transfer_us + more_us)


def causes(times):
    found = analyse(times)[0].found
    return [(one.cause, one.ranks, pytest.approx(one.share, abs=0.025)) for one in found if one.share >= SMALLEST_SHARE]


def stragglers(times):
    return [(one.cause, one.ranks) for one in analyse(times)[1].found]


# The model, the causes with their ranks and shares, and whether those ranks are stragglers.
CASES = {
    "healthy": ({}, [], False),
    "one evaluation on rank 0": ({"work": once(3)}, [], False),
    "one evaluation on every rank": ({"work": once(3, range(4))}, [], False),
    "one hiccup of a loader": ({"inputs": once(2)}, [], False),
    "one slow loader": ({"inputs": on({2}, 0.025)}, [("input", (2,), 0.2)], True),
    "every loader is slow": ({"inputs": on(range(4), 0.1)}, [("input", (0, 1, 2, 3), 0.5)], False),
    "a slow read now and then": ({"inputs": moving(0.1, 4)}, [("input", (0, 1, 2, 3), 0.2)], False),
    "collections": ({"collections": moving(0.1, 4)}, [("garbage_collection", (0, 1, 2, 3), 0.2)], False),
    "one rank collects": ({"collections": on({1}, 0.025)}, [("garbage_collection", (1,), 0.2)], True),
    "one slow rank": ({"work": on({3}, 0.025)}, [("slow_rank", (3,), 0.2)], True),
    "a slow node": ({"size": 16, "work": on({4, 5}, 0.1)}, [("slow_rank", (4, 5), 0.5)], True),
    "uneven batches": ({"work": moving(0.04)}, [("uneven_work", (), 0.21)], False),
    "an evaluation dilutes nothing": (
        {"inputs": on({2}, 0.025), "work": once(20)},
        [("input", (2,), 0.2)],
        True,
    ),
    "a loader that a slower rank hides": (
        {"inputs": on({0}, 0.02), "work": on({1}, 0.06)},
        [("slow_rank", (1,), 0.37)],
        True,
    ),
}


@pytest.mark.parametrize("sync_every", [1, 10], ids=["in step", "Python runs ahead"])
@pytest.mark.parametrize("name", CASES)
def test_a_cause_has_its_ranks_and_the_share_that_removing_it_would_win(name, sync_every):
    model, expected, is_straggler = CASES[name]
    times = rank_times(sync_every=sync_every, **model)
    assert causes(times) == expected
    assert stragglers(times) == ([expected[0][:2]] if is_straggler else [])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"collections": moving(0.1, 4)}, ("garbage_collection", (0, 1, 2, 3), 0.2)),
        ({"collections": moving(0.01, 4), "work": moving(0.04)}, ("uneven_work", (), 0.21)),
    ],
)
def test_a_collection_that_the_hook_puts_in_the_next_step_counts_where_the_others_waited(model, expected):
    def late(steps):
        return tuple(replace(step, collector_us=before.collector_us) for before, step in pairwise(steps))

    assert causes([replace(rank, steps=late(rank.steps)) for rank in rank_times(**model)]) == [expected]


def test_two_causes_are_given_largest_first():
    times = rank_times(inputs=on(range(4), 0.02), work=on({1}, 0.04))
    assert causes(times) == [("slow_rank", (1,), 0.25), ("input", (0, 1, 2, 3), 0.125)]


@pytest.mark.parametrize(
    ("stages", "options", "expected"),
    [
        ([0.02] * 4, {}, []),
        ([0.02, 0.02, 0.04, 0.02], {}, [("pipeline_stage", (2,), 0.205)]),
        ([0.02, 0.04], {"replicas": 2}, [("pipeline_stage", (2, 3), 0.167)]),
    ],
)
def test_a_heavy_stage_is_built_into_the_job_and_so_is_no_straggler(stages, options, expected):
    times = pipeline_times(stages, **options)
    assert causes(times) == expected
    assert stragglers(times) == []


def test_sends_that_overlap_with_work_for_varying_times_are_no_uneven_work():
    times = with_sends(pipeline_times([0.02] * 4), 1, lambda step: (0.07 * (step % 2), 0))
    assert causes(times) == []


def test_sends_that_wait_for_a_heavy_stage_are_no_work():
    times = pipeline_times([0.02, 0.02, 0.02, 0.04])
    delayed = [replace(one, steps=tuple(slower(step, 0.02) for step in one.steps)) for one in times]
    assert causes(with_sends(delayed, 2, lambda step: (0.02, 0.12))) == [("pipeline_stage", (3,), 0.18)]


def test_a_hiccup_in_which_all_gpus_wait_is_a_pause():
    times = rank_times(work=on({2}, 0.025), sync_every=10)
    hiccup = [replace(one, steps=(slower(one.steps[0], 2, step_too=False), *one.steps[1:])) for one in times]
    assert analyse(hiccup)[0].steps == analyse(times)[0].steps - 2


def test_one_slow_copy_of_a_stage_is_a_slow_rank():
    times = pipeline_times([0.02, 0.02], replicas=2)
    times[3] = replace(times[3], steps=tuple(replace(step, transfer_us=0) for step in times[3].steps))
    assert [cause[:2] for cause in causes(times)] == [("slow_rank", (3,))]


def test_a_straggler_is_not_charged_with_the_input_that_every_rank_waits_for():
    result, slow = analyse(rank_times(inputs=lambda rank, step: 0.15 if rank == 1 else 0.05))
    assert [one.share for one in result.found] == [pytest.approx(0.6, abs=0.025)]
    assert [(one.ranks, one.share) for one in slow.found] == [((1,), pytest.approx(0.4, abs=0.025))]


def test_a_rank_that_has_recovered_is_no_straggler():
    times = rank_times(steps=300, work=lambda rank, step: 0.05 * (rank == 1 and step < 150))
    assert causes(times)[0][:2] == ("slow_rank", (1,))
    assert stragglers(times) == []


def test_ranks_that_take_turns_on_too_few_cpus_have_no_uneven_work():
    assert causes(rank_times(work=moving(0.04), queued_s=3)) == []


def test_a_gpu_hides_short_waits_for_a_cpu():
    assert causes(rank_times(work=moving(0.04), queued_s=0.6, sync_every=10)) == [("uneven_work", (), 0.21)]


@pytest.mark.parametrize(("others_s", "expected"), [(0, ["for want of a free CPU"]), (2, [])])
def test_a_rank_that_lacks_a_cpu_is_slow_unless_the_whole_machine_is_crowded(others_s, expected):
    times = rank_times(work=on({3}, 0.025), queued_s=others_s)
    times[3] = replace(times[3], queued_s=others_s + 2.5)
    assert [one.summary.rpartition(", ")[2] for one in analyse(times)[0].found] == expected


def test_a_slow_ranks_place_is_the_line_on_which_it_differs():
    times = rank_times(work=on({3}, 0.05), places=((False, "train.py:9 in step", 10),))
    times[3] = replace(times[3], places=(*times[3].places, (False, "train.py:30 in log", 5)))
    assert analyse(times)[0].found[0].place == "train.py:30 in log"


def test_what_could_not_be_timed_is_said():
    result, found = analyse(rank_times(inputs=on({2}, 0.025), why_no_waits="timing is off")[:3], size=4)
    assert [slowdown.cause for slowdown in result.found] == ["input"]
    assert "rank 3 were not timed" in result.note
    assert "not looked for: timing is off" in result.note
    assert found.is_partial


@pytest.mark.parametrize("model", [{"steps": 9}, {"steps": 30, "sync_every": 99, "work": on({1}, 0.05)}])
def test_too_few_steps_or_steps_of_unknown_length_give_no_result(model):
    assert analyse(rank_times(**model))[0] is None
