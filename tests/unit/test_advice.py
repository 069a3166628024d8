"""The advice on a wait, and how a step that meshdog has counted is shown."""

import pytest
from harness.views import OUTSIDE, OWN, STOPPED, WORKS, absent, runs, view, waits
from msgspec import to_builtins

from watchdog.cli.views.evidence_views import state_lines
from watchdog.core.judge import judge
from watchdog.core.report.evidence import rank_statuses, ranks_by_state
from watchdog.core.samples import ProcessState
from watchdog.core.warning_rules import WarningRules

LOADER = (("/site-packages/torch/utils/data/dataloader.py", 1, "_try_get_data"), ("train.py", 1, "main"))
COUNTED = {"automatic": True, "beats": 30, "step": 29}


@pytest.mark.parametrize(
    ("culprit", "words"),
    [
        ({}, "look at the stack of rank 1"),
        (STOPPED, "find what stopped rank 1 on n"),
        ({"in_flight": OWN}, "start from the exception in rank 1"),
        ({"process": ProcessState(1, "disk-sleep")}, "check the disks and network file systems of n"),
        ({"stack": LOADER}, "look at the dataset code"),
        (WORKS, "look for a loop that never ends"),
        (OUTSIDE, "check the service or storage that rank 1 waits for"),
    ],
)
def test_a_hang_says_what_to_do_if_it_was_not_expected(culprit, words):
    advice = judge(view(10_000, waits(), absent(**culprit))).verdict.advice
    assert advice.startswith("If this pause is expected, wrap it in watchdog.phase(...) or raise MESHDOG_TIMEOUT_")
    assert f"If not, {words}" in advice


@pytest.mark.parametrize(
    "job",
    [
        view(10_000, waits(**COUNTED), absent(**COUNTED)),
        view(10_000, absent(**COUNTED), absent(**COUNTED)),
        view(10_000, runs(automatic=True), absent(behind_s=10_000, **COUNTED)),
    ],
    ids=["a culprit", "suspects", "a laggard"],
)
def test_a_script_that_does_not_call_meshdog_is_told_of_no_call_and_no_step_of_its_own(job):
    decision = judge(job)
    (warning,) = WarningRules().warnings(job, decision, 0, 0)
    for finding in (decision.verdict, warning):
        assert "MESHDOG_TIMEOUT_" in finding.advice
        assert "If not, " in finding.advice
        assert "watchdog" not in finding.advice
        assert "at step" not in finding.summary
    rows = [line for (line,) in state_lines(to_builtins(ranks_by_state(job, rank_statuses(job))))]
    assert any(row.endswith(" after 30 steps (counted since launch)") for row in rows)
