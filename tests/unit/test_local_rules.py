"""The verdicts that a node gives from its own ranks alone, and how it issues the judge's, as tables."""

import pytest

from watchdog.core.hardware import Fault, FaultSeverity, GpuUse
from watchdog.core.judge import final_ruling
from watchdog.core.rules import local
from watchdog.core.samples import Abort, Error, Exit, RankReport
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Budget, Cause, Culprit, Decision, Finding, Kind
from watchdog.core.view import View

RAISED = RankReport(1, error=Error("ValueError"))
VICTIM = RankReport(0, error=Error("RuntimeError", origin="connection"))
ABORTED = RankReport(2, abort=Abort("NaN"))
KILLED = RankReport(3, exit=Exit(-9), alive=False)
LOST_GPU = RankReport(1, gpu=GpuUse(("a",), fault=Fault("gpu", FaultSeverity.NODE, "it is lost"), impact="fatal"))
HANG = Finding(Kind.HANG, "it hung", (Culprit(1, "a"),))


def outcome(finding):
    return finding and (finding.kind.value, [culprit.rank for culprit in finding.culprits])


@pytest.mark.parametrize(
    ("failed", "is_paused", "expected"),
    [
        ([RAISED], False, ("crash", [1])),
        ([VICTIM, RAISED], False, ("crash", [1])),
        ([RAISED, KILLED], False, ("crash", [3])),
        ([VICTIM], False, None),
        ([RankReport(1, error=Error("ValueError"), groups_destroyed=True)], False, None),
        ([RankReport(1, exit=Exit(0), alive=False)], False, None),
        ([RAISED, KILLED], True, None),
        ([RAISED, ABORTED], True, ("abort", [2])),
    ],
)
def test_which_failures_end_a_job_without_a_roll_call(failed, is_paused, expected):
    assert outcome(local.failure_verdict(failed, is_paused)) == expected


@pytest.mark.parametrize(
    ("cause", "expected"), [(Cause.STATUS, None), (Cause.INFERRED, ("crash", [1])), (Cause.TIMEOUT, ("crash", [1]))]
)
def test_a_failure_here_replaces_only_a_verdict_that_was_inferred(cause, expected):
    assert outcome(local.better_cause(Finding(Kind.CRASH, "", cause=cause), [RAISED])) == expected


@pytest.mark.parametrize(
    ("cause", "is_settled", "is_paused", "expected"),
    [
        (None, True, False, True),
        (None, True, True, False),
        (Cause.EXCEPTION, False, True, True),
        (Cause.EXCEPTION, True, False, False),
        (Cause.HARDWARE, False, False, False),
        (Cause.OPERATOR, False, False, False),
    ],
)
def test_when_a_gpu_fault_may_end_a_job_or_replace_its_verdict(cause, is_settled, is_paused, expected):
    assert local.may_blame_a_gpu(cause and Finding(Kind.CRASH, "", cause=cause), is_settled, is_paused) is expected


@pytest.mark.parametrize(
    ("earlier", "restart"), [(None, True), (HANG, True), (Finding(Kind.ABORT, "", restart=False), False)]
)
def test_a_gpu_fault_keeps_the_ban_on_a_restart(earlier, restart):
    finding = local.gpu_verdict([LOST_GPU], earlier)
    assert (outcome(finding), finding.restart) == (("gpu_fault", [1]), restart)
    assert local.gpu_verdict([RAISED], earlier) is None


@pytest.mark.parametrize(
    ("kind", "culprits", "beating", "expected"),
    [
        (Kind.HANG, [1], [1], True),
        (Kind.HANG, [1], [0], False),
        (Kind.HANG, [], [0], True),
        (Kind.HANG, [], [], False),
        (Kind.NODE_LOST, [1], [0], True),
        (Kind.CRASH, [1], [1], False),
    ],
)
def test_when_an_observed_job_has_recovered(kind, culprits, beating, expected):
    verdict = Finding(kind, "", tuple(Culprit(rank, "a") for rank in culprits))
    assert local.has_recovered(verdict, beating) is expected


TRAINING = RankReport(0, beats=5)
LEFTOVER = RankReport(1, from_earlier_attempt=True, beats=5, quiet_s=1000)


@pytest.mark.parametrize(
    ("ranks", "here", "finding", "used_s", "expected"),
    [
        ([TRAINING], (), HANG, 9, None),
        ([TRAINING], (), HANG, 10, ("hang", False, False)),
        ([TRAINING], (), Finding(Kind.GPU_FAULT, "", cause=Cause.HARDWARE), 10, ("gpu_fault", False, True)),
        ([RankReport(0), LEFTOVER], (), HANG, 9, None),
        ([RankReport(0), LEFTOVER], (), HANG, 10, ("left_early", True, False)),
        ([TRAINING, RankReport(1, beats=5)], (LEFTOVER,), HANG, 0, ("hang", True, False)),
    ],
)
def test_which_verdict_is_issued_and_against_whom(ranks, here, finding, used_s, expected):
    view = View(2, {rank.rank: rank for rank in ranks})
    decision = Decision(JobStatus.WAITING, "", finding, Budget("stall", 10, used_s))
    ruling = final_ruling(view, decision, here, Finding(Kind.STARTUP, ""))
    assert (ruling and (ruling.finding.kind.value, ruling.only_leftovers, ruling.needs_new_evidence)) == expected


@pytest.mark.parametrize(("kind", "expected"), [(Kind.STARTUP, ("a blocked port", "own")), (Kind.HANG, ("own",))])
def test_only_a_startup_verdict_gets_the_diagnosis(kind, expected):
    decision = Decision(JobStatus.STARTING, "", Finding(kind, "", notes=("own",)))
    diagnosis = Finding(Kind.STARTUP, "", notes=("a blocked port",))
    assert final_ruling(View(1, {0: TRAINING}), decision, (), diagnosis).finding.notes == expected
