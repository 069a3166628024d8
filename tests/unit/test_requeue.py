"""Whether a Slurm job is requeued, and without which nodes, as tables."""

import pytest
from msgspec.structs import replace

from watchdog.core.failures import Failure, NextStep
from watchdog.core.incident import Incident
from watchdog.core.retries.decision import Restarts, decide, with_next_step
from watchdog.core.retries.exclusions import ClusterNode, Placement, choose_exclusions
from watchdog.core.retries.requeue import JobState, RequeueLimits, Run, decide_requeue, silent_nodes
from watchdog.core.samples import LastSave
from watchdog.core.saves.preemption import BAD_SAVE
from watchdog.core.verdicts import Culprit

LIMITS = RequeueLimits(requeues=20, runs_without_progress=3)


def verdict(kind="hang", step=10, node="n1", failure=None, final=True, restarts=None, **fields):
    """Return a verdict as `meshdog run` stores it. By default, it has no restarts."""
    failure = replace(failure or Failure("here"), step=step, node_count=2)
    fields |= {"kind": kind, "failure": failure, "culprits": (Culprit(1, node),)}
    incident = Incident(format=1, id="abc", job="j", action="killed", summary="", time=0, **fields)
    return with_next_step(incident, replace(decide(incident, (), restarts), final=final))


def bug(**fields):
    return verdict("crash", failure=Failure("line 5", may_pass=False), fault_of="code", **fields)


def cuda_error(**fields):
    return verdict("crash", failure=Failure("line 7", may_pass=False, may_be_hardware=True), **fields)


IN_PLACE, BY_LAUNCHER = Restarts(allowed=3), Restarts(by_launcher=True)
SAVED = verdict("preempted", last_save=LastSave(10, 0, 0))
UNSAVED = verdict("preempted")
HANG = verdict()
# The verdicts of each run, what else is known of the last run, and: requeue?, exit status, exclusions, the reason.
STORIES = {
    "a healthy job": ([[]], {"status": 0}, (False, 0, "", "no verdict")),
    "bare, no verdict": ([[]], {}, (False, 0, "", "no verdict")),
    "a failure before any rank": ([[]], {"status": 2}, (False, 2, "", "no verdict")),
    "75, with the verdict out of reach": ([[]], {"status": 75}, (True, 75, "", "exited with 75")),
    "76, with the verdict out of reach": ([[]], {"status": 76}, (False, 76, "", "exited with 76")),
    "a hang": ([[HANG]], {}, (True, 75, "", "allows a retry")),
    "srun's status is a killed task's": ([[HANG]], {"status": 137}, (True, 75, "", "allows a retry")),
    "a fallback has finished the job": ([[HANG]], {"status": 0}, (False, 0, "", "went on")),
    "a task's own status is above 75": ([[HANG]], {"status": 137}, (True, 75, "", "allows a retry")),
    "restarted in place": ([[verdict(restarts=IN_PLACE)]], {"status": 0}, (False, 0, "", "went on")),
    "restarted, then failed by itself": ([[verdict(restarts=IN_PLACE)]], {"status": 3}, (False, 3, "", "went on")),
    "killed before its restart": ([[verdict(restarts=IN_PLACE, final=False)]], {}, (True, 75, "", "allows")),
    "restarted by its launcher": ([[verdict(restarts=BY_LAUNCHER, final=False)]], {}, (False, 0, "", "went on")),
    "elastic, and a node left with 75": (
        [[verdict("node_lost", restarts=BY_LAUNCHER, final=False)]],
        {"status": 75},
        (False, 75, "", "went on"),
    ),
    "its own loop finished it": ([[verdict(final=False)]], {"status": 0}, (False, 0, "", "went on")),
    "under a service": ([[verdict(final=False)]], {"status": 143}, (True, 75, "", "allows")),
    "saved under a service": ([[replace(SAVED, next_step=NextStep("exit"))]], {"status": 0}, (True, 75, "", "allows")),
    "of an earlier release": ([[replace(HANG, next_step=NextStep())]], {}, (True, 75, "", "allows")),
    "meshdog kill": ([[verdict("manual", restart=False)]], {"status": 137}, (False, 76, "", "somebody killed it")),
    "a bug, once": ([[bug()]], {}, (True, 75, "", "allows")),
    "a bug, twice": ([[bug()], [bug(node="n2")]], {}, (False, 76, "", "this is a bug")),
    "a bug after a launcher's restart": ([[bug(restarts=BY_LAUNCHER, final=False), bug()]], {}, (False, 76, "", "bug")),
    "the same exception further on": ([[bug()], [bug(step=500)]], {}, (True, 75, "", "allows")),
    "a CUDA error, once": ([[cuda_error()]], {}, (True, 75, "", "allows")),
    "a CUDA error, twice": ([[cuda_error()]] * 2, {}, (True, 75, "n1", "hardware could cause")),
    "and again elsewhere": ([[cuda_error()], [cuda_error()], [cuda_error(node="n2")]], {}, (False, 76, "", "a bug")),
    "a GPU fault": ([[verdict("gpu_fault")]], {}, (True, 75, "n1", "hardware or a driver")),
    "two steps that each lost a node": (
        [[verdict("node_lost"), verdict("node_lost", node="n2")]],
        {},
        (True, 75, "n2 n1", "lost a node"),
    ),
    "cut off from most": ([[verdict("node_lost", fault_of="network")]], {}, (True, 75, "", "allows")),
    "scancel": ([[SAVED]], {"state": JobState.CANCELLED}, (False, 75, "", "cancelled")),
    "scancel after a GPU fault": ([[verdict("gpu_fault")]], {"state": JobState.CANCELLED}, (False, 75, "", "cancel")),
    "preemption": ([[SAVED]], {"state": JobState.PREEMPTED}, (False, 75, "", "Slurm's own rules")),
    "Slurm was first": ([[HANG]], {"state": JobState.REQUEUED}, (False, 75, "", "already")),
    "--no-requeue": ([[HANG]], {"state": JobState.NO_REQUEUE}, (False, 75, "", "sbatch --requeue")),
    "a signal to the script": ([[SAVED]], {"was_signalled": True}, (False, 75, "", "told to stop")),
    "saved at the limit": ([[SAVED]], {"state": JobState.TIMED_OUT, "was_signalled": True}, (True, 75, "", "allows")),
    "cut off by the limit": ([[]], {"state": JobState.TIMED_OUT, "status": 143}, (False, 143, "", "time limit")),
    "the last requeue": ([[HANG]], {"requeues": 19}, (True, 75, "", "allows")),
    "one too many": ([[SAVED]], {"requeues": 20}, (False, 75, "", "--max-requeues is 20")),
    "two runs without progress": ([[HANG]] * 3, {}, (True, 75, "", "allows")),
    "three": ([[HANG]] * 4, {}, (False, 75, "", "no progress in its last 3 runs")),
    "it never starts": ([[verdict("startup", None)]] * 4, {}, (False, 75, "", "no progress")),
    "never past its best": ([[verdict(step=step)] for step in (90, 50, 60, 70)], {}, (False, 75, "", "no progress")),
    "slow progress": ([[verdict(step=step)] for step in (10, 11, 12, 13, 14)], {}, (True, 75, "", "allows")),
    "long runs that count from 0": (
        [[verdict(step=step, failure=Failure(trained_s=9000))] for step in (90, 80, 70, 60)],
        {},
        (True, 75, "", "allows"),
    ),
    "each run saves at its own step 10": ([[SAVED]] * 9, {}, (True, 75, "", "allows")),
    "no run ever saves": ([[UNSAVED]] * 4, {}, (False, 75, "", "no progress")),
    "every run saves only NaN weights": (
        [[verdict("preempted", step, failure=Failure(BAD_SAVE))] for step in (10, 20, 30, 40)],
        {},
        (False, 75, "", "no progress"),
    ),
    "each run has a good save before its bad one": (
        [[replace(SAVED, failure=Failure(BAD_SAVE))]] * 9,
        {},
        (True, 75, "", "allows"),
    ),
    "a save in between": ([[HANG]] * 3 + [[SAVED], [HANG]], {}, (True, 75, "", "allows")),
    "one bad node after another": (
        [[verdict("gpu_fault", node=f"n{index}")] for index in range(5)],
        {},
        (True, 75, "n4", "hardware"),
    ),
    "a bad node that it cannot leave": ([[verdict("gpu_fault")]] * 4, {}, (False, 75, "", "no progress")),
}


@pytest.mark.parametrize(("runs", "facts", "expected"), STORIES.values(), ids=STORIES)
def test_whether_a_job_is_requeued(runs, facts, expected):
    history = []
    for verdicts in runs[:-1]:
        earlier = decide_requeue(Run(verdicts), history, LIMITS)
        assert earlier.is_wanted, earlier.why
        history.append(earlier.verdicts)
    decision = decide_requeue(Run(runs[-1], **facts), history, LIMITS)
    assert (decision.is_wanted, decision.status, " ".join(decision.exclude)) == expected[:3]
    assert expected[3] in decision.why


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([], ()),
        ([NextStep("exit", final=True)], ()),
        ([NextStep("replace_node", silent_nodes=("n1",))], ()),
        ([NextStep("replace_node", silent_nodes=("n1",), final=True)], ("n1",)),
        ([NextStep("bug", silent_nodes=("n1",), final=True)], ("n1",)),
        ([NextStep("restart", silent_nodes=("n1",), final=True)], ()),
        ([NextStep("exit", silent_nodes=("n1",), final=True), NextStep("launcher_restart")], ()),
    ],
)
def test_only_a_final_end_without_a_node_stops_the_wait(steps, expected):
    assert silent_nodes([replace(HANG, next_step=step) for step in steps]) == expected


def node(name, **fields):
    like = {"cpus": 64, "memory_mb": 1000, "gres": frozenset({"gpu:8"}), "features": frozenset({"ib", "rack1"})}
    return ClusterNode(name, f"host-{name}.example", **like | fields)


FEW = "too few nodes would be left"
# The job runs on a and b. The other nodes, the job's wishes, what is wanted, and what is excluded and refused.
CLUSTERS = {
    "a spare node": ([node("c")], {}, "b", "b", {}),
    "no spare node": ([], {}, "b", "", {"b": FEW}),
    "the first comes first": ([node("c")], {}, "b c a", "b", {"c": FEW, "a": FEW}),
    "named twice": ([node("c"), node("d")], {}, "b b", "b", {}),
    "the spare is down": ([node("c", is_usable=False)], {}, "b", "", {"b": FEW}),
    "a node that is down costs nothing": ([node("c", is_usable=False), node("d")], {}, "c b", "c b", {}),
    "the user excludes the spare": ([node("c")], {"excluded": {"c"}}, "b c", "", {"b": FEW}),
    "a required node": ([node("c")], {"required": {"b"}}, "b", "", {"b": "the job requires it"}),
    "an unknown node": ([node("c")], {}, "x,a b", "b", {"x,a": "Slurm lists no such node for this job"}),
    "by its host name": ([node("c"), node("d")], {}, "host-b host-a.example", "b a", {}),
    "the spare has no GPUs": ([node("c", gres=frozenset())], {}, "b", "", {"b": FEW}),
    "the spare has fewer CPUs": ([node("c", cpus=32)], {}, "b", "", {"b": FEW}),
    "the spare has less memory": ([node("c", memory_mb=500)], {}, "b", "", {"b": FEW}),
    "the spare has about as much": ([node("c", memory_mb=999)], {}, "b", "b", {}),
    "it lacks a feature": ([node("c", features=frozenset({"rack1"}))], {"features": {"ib"}}, "b", "", {"b": FEW}),
    "it lacks another feature": ([node("c", features=frozenset({"ib"}))], {"features": {"ib"}}, "b", "b", {}),
}


@pytest.mark.parametrize(("others", "wishes", "wanted", "added", "refused"), CLUSTERS.values(), ids=CLUSTERS)
def test_which_nodes_are_excluded(others, wishes, wanted, added, refused):
    job = Placement(frozenset("ab"), **{name: frozenset(value) for name, value in wishes.items()})
    chosen = choose_exclusions(wanted.split(), job, [node("a"), node("b"), *others])
    assert (" ".join(chosen.added), dict(chosen.refused)) == (added, refused)
