"""When the `straggler` warning is raised and resolved, and what it says."""

import pytest

from watchdog.core.hardware import GpuUse
from watchdog.core.samples import RankReport
from watchdog.core.slowdowns import texts
from watchdog.core.slowdowns.slowdown import Stragglers
from watchdog.core.slowdowns.straggler_rule import StragglerRule
from watchdog.core.view import View

HOT = GpuUse(throttled=("hardware thermal slowdown",))
VIEW = View(4, {n: RankReport(n, "node", 7, beats=100, gpu=HOT if n == 2 else None) for n in range(4)})


def slow_input(rank, share):
    return Stragglers((texts.slow_input([rank], 4, share, "data.py:7 in read"),))


def test_the_warning_gives_the_cause_and_keeps_the_place_private():
    warning = StragglerRule().warning(VIEW, slow_input(2, 0.2), None)
    assert [culprit.rank for culprit in warning.culprits] == [2]
    assert "20% of the time: steps wait for input on rank 2" in warning.headline
    assert "data.py" not in warning.headline + warning.advice
    assert "data.py:7 in read" in warning.detail
    assert "throttled" not in warning.headline


def test_a_throttled_gpu_explains_a_slow_rank():
    warning = StragglerRule().warning(VIEW, Stragglers((texts.slow_rank([2], 0.2, "", False, True),)), None)
    assert warning.headline.endswith("its GPU is throttled: hardware thermal slowdown")


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([(1, 0.06), (1, 0.1), (1, 0.06), (1, 0.03)], [None, 1, 1, None]),
        ([(1, 0.2), (3, 0.2), (3, 0.2)], [1, None, 3]),
    ],
)
def test_a_warning_does_not_flap_and_never_changes_its_rank(series, expected):
    rule, warning, blamed = StragglerRule(), None, []
    for rank, share in series:
        warning = rule.warning(VIEW, slow_input(rank, share), warning)
        blamed.append(warning and warning.culprits[0].rank)
    assert blamed == expected


@pytest.mark.parametrize(
    ("pauses", "waits", "timed", "expected"),
    [
        ((), 0.3, None, {0}),
        ((), 0.3, Stragglers(is_partial=True), {0}),
        ((), 0.3, Stragglers(), set()),
        (range(8, 16), 0, None, set()),
        (range(12, 40), 0, None, set()),
        ((*range(3, 9), *range(20, 40)), 0, None, set()),
    ],
    ids=["older hooks", "waits not timed", "timed steps overrule", "an evaluation", "a hang", "both"],
)
def test_where_steps_are_not_timed_ticks_name_a_straggler_but_not_for_a_pause(pauses, waits, timed, expected):
    rule, beats, waited, age_s, blamed = StragglerRule(), 0, 0, 0, set()
    for now in range(1, 40):
        is_paused = now in pauses
        beats, waited = beats + 10 * (not is_paused), waited + (10 if is_paused else 10 * waits)
        age_s = age_s + 1 if is_paused else 0
        common = {"beats": beats, "ticks": now * 10, "beat_age_s": age_s, "step_s": 0.1}
        ranks = {n: RankReport(n, waiting_ticks=int(waited) if n else 0, **common) for n in range(4)}
        if warning := rule.warning(View(4, ranks), timed, None):
            blamed.add(warning.culprits[0].rank)
    assert blamed == expected
