"""The rule for suspect nodes, as tables."""

import pytest
from harness.incidents import HOUR, NOW, as_released, gpu_fault, gpu_warning, lost, repeat, verdict

from watchdog.core.failures import Next, NextStep
from watchdog.core.retries.suspects import MAX_EXCLUDED, MAX_SCORE, find_suspects
from watchdog.core.verdicts import Culprit

SPLIT = "5911759117"


def on_ranks(node, ranks, **fields):
    return [verdict(node, rank, **fields) for rank in ranks]


def in_jobs(node, count, rank=1, **fields):
    """Failures of one rank in different jobs, each at another place unless `signature` is given."""
    return [verdict(node, rank, **{"job": f"job{n}", "signature": f"{node}{n}"} | fields) for n in range(count)]


def reasons(incidents, now=NOW, **options):
    suspects = find_suspects(incidents, now, **options)
    return {suspect.node: "+".join(sorted({item.reason.value for item in suspect.evidence})) for suspect in suspects}


def excluded(incidents, **options):
    return [suspect.node for suspect in find_suspects(incidents, NOW, **options) if suspect.excluded]


HARDWARE = {
    "a GPU fault": ([gpu_fault("a")], {"a": "hardware"}),
    "one that was only observed": ([gpu_fault("a", action="observed")], {"a": "hardware"}),
    "a critical warning": ([gpu_warning("a")], {"a": "hardware"}),
    "throttling, however often": ([gpu_warning("a", severity="warning") for _ in range(20)], {}),
    "the program's own Xid": ([gpu_warning("a", fault_of="code")], {}),
    "a link that is down": ([gpu_warning("a", kind="link_warning", fault_of="network")], {}),
    "a hang on a silent GPU, and the same hang elsewhere": (
        [repeat("a", kind="hang", severity="critical"), verdict("b", kind="hang", signature="segfault")],
        {"a": "hardware"},
    ),
    "a verdict that a better one replaced": (
        [gpu_fault("a", id="aaaaaa"), verdict("b", fault_of="code", aliases=("aaaaaa",))],
        {},
    ),
}
NOT_THE_NODE = {
    f"{fault_of}, across jobs and ranks": (
        [verdict("a", n, job=f"job{n}", kind="hang", fault_of=fault_of) for n in range(50)],
        {},
    )
    for fault_of in ("code", "network", "scheduler", "of a later release")
} | {
    "cancelled jobs": (on_ranks("a", range(9), severity="silent"), {}),
    "NaNs that end_on made verdicts": (on_ranks("a", range(9), kind="nonfinite"), {}),
    "stall warnings": (on_ranks("a", range(9), kind="stall", action="warned"), {}),
    "a rank that no daemon saw": (on_ranks(None, range(9)), {}),
}
LOST = {
    "a lost node": ([lost("a")], {"a": "lost"}),
    "one of two": ([lost("a", by="b", node_count=2)], {"a": "lost"}),
    "one that the scheduler took": ([lost("a", severity="silent")], {}),
    "an even split, under one id": (
        [lost("a", by="b", node_count=2, id=SPLIT), lost("b", by="a", node_count=2, id=SPLIT, age=3)],
        {},
    ),
    "an even split, under two ids": ([lost("a", "b", by="c"), lost("c", "d", by="a", age=1.01)], {}),
    "an even split that healed, so that both sides hold one verdict": (
        [lost("a", by=by, node_count=2, id=SPLIT) for by in "ab"],
        {},
    ),
    "one node cut off from three": (
        [lost("b", "c", "d", by="a", fault_of="network", id=SPLIT), lost("a", by="b", id=SPLIT)],
        {"a": "lost"},
    ),
    "the same, healed": ([lost("a", by=by, id=SPLIT) for by in "ab"], {"a": "lost"}),
    "each lost in turn, hours apart": ([lost("a", by="b"), lost("b", by="a", age=5)], {"a": "lost", "b": "lost"}),
    "each lost by another job": ([lost("a", by="b"), lost("b", by="a", job="other")], {"a": "lost", "b": "lost"}),
}
REPEATS = {
    "a repeat": ([verdict("a", signature="segfault", age=2), repeat("a")], {"a": "repeat"}),
    "then the same failure elsewhere": ([repeat("a", age=2), verdict("b", signature="segfault", job="again")], {}),
    "the same failure elsewhere before": ([verdict("b", signature="segfault", age=2), repeat("a")], {}),
    "a repeat on each of two nodes": ([repeat("a"), repeat("b")], {}),
    "another failure elsewhere": ([repeat("a"), verdict("b", signature="other")], {"a": "repeat"}),
    "another user's failure": ([repeat("a"), verdict("b", signature="segfault", uid=7)], {"a": "repeat"}),
    "the same failure on broken hardware": (
        [repeat("a"), repeat("b", severity="critical")],
        {"a": "repeat", "b": "hardware"},
    ),
    "a next step that names another node": ([repeat("a", next_step=NextStep(Next.REPLACE_NODE, exclude=("b",)))], {}),
}
UNEXPLAINED = {
    "three ranks of one node": (on_ranks("a", (1, 2, 3)), {"a": "follows"}),
    "three jobs that fail differently": (in_jobs("a", 3), {"a": "follows"}),
    "twice, even among many nodes": (on_ranks("a", (1, 2), node_count=64), {}),
    "restarts that keep the rank on its node": ([verdict("a", signature=f"at{n}") for n in range(20)], {}),
    "requeues under changing names": (in_jobs("a", 20, scheduler_job="4711"), {}),
    "one job submitted again and again": ([verdict("a", scheduler_job=str(n)) for n in range(20)], {}),
    "a sweep whose rank fails alike each time": (in_jobs("a", 20, signature="sigkill"), {}),
    "rank 0, which is always on the first node": (in_jobs("a", 20, rank=0), {}),
    "a user with one node": (on_ranks("a", range(20), node_count=1), {}),
    "a user with two nodes, three times": (on_ranks("a", range(3), node_count=2), {}),
    "a user with two nodes, four times": (on_ranks("a", range(4), node_count=2), {"a": "follows"}),
    "two nodes that share many failures": (in_jobs("a", 12, node_count=2) + in_jobs("b", 8, 2, node_count=2), {}),
    "one of two with nearly all": (in_jobs("a", 12, node_count=2) + in_jobs("b", 1, 2, node_count=2), {"a": "follows"}),
    "as many on each node": ([item for node in "abcd" for item in in_jobs(node, 5)], {}),
    "copies of one verdict": ([verdict("a", rank, id=SPLIT) for rank in (1, 2, 3)], {}),
    "verdicts that blame two nodes": (
        [verdict("a", culprits=(Culprit(rank, "a"), Culprit(9, "b"))) for rank in range(9)],
        {},
    ),
    "failures that proved to be a bug": (
        [
            *on_ranks("a", (1, 2, 3), signature="s"),
            verdict("b", signature="s", fault_of="code", next_step=NextStep(Next.BUG)),
        ],
        {},
    ),
}
RELEASED = {
    "a released GPU fault": ([as_released(gpu_fault("a"))], {"a": "hardware"}),
    "released warnings": (
        [as_released(gpu_warning("a")), as_released(gpu_warning("b", severity="warning"))],
        {"a": "hardware"},
    ),
    "released hangs, which may be sleeps": ([as_released(item) for item in on_ranks("a", range(9), kind="hang")], {}),
    "a released split": (
        [as_released(lost("a", by="b", id=SPLIT)), as_released(lost("b", "c", "d", by="a", id=SPLIT))],
        {"a": "lost"},
    ),
}
CASES = HARDWARE | NOT_THE_NODE | LOST | REPEATS | UNEXPLAINED | RELEASED


@pytest.mark.parametrize("case", CASES)
def test_which_nodes_are_suspects(case):
    incidents, expected = CASES[case]
    assert reasons(incidents) == expected
    assert reasons(incidents[::-1]) == expected


@pytest.mark.parametrize(
    ("incidents", "hours"),
    [
        ([gpu_fault("a", age=0)], 168),
        ([repeat("a", age=0)], 72),
        ([lost("a", age=0)], 24),
        ([gpu_fault("a", age=100), lost("a", age=0)], 68),
        ([verdict("a", rank, age=age) for rank, age in enumerate((60, 40, 30, 20, 10))], 42),
        ([lost("a", age=-12)], 36),
    ],
    ids=["hardware", "a repeat", "lost", "the latest to expire", "when only two failures are left", "a fast clock"],
)
def test_suspicion_ends_when_it_says(incidents, hours):
    (suspect,) = find_suspects(incidents, NOW)
    assert suspect.expires == pytest.approx(NOW + hours * HOUR, abs=1)
    assert list(reasons(incidents, suspect.expires - 1)) == ["a"]
    assert reasons(incidents, suspect.expires) == {}


def test_a_date_far_in_the_future_counts_for_nothing():
    assert reasons([gpu_fault("a", age=-25), gpu_fault("b", time=1e300)]) == {}


def test_a_restart_loop_scores_as_one_failure_and_many_jobs_reach_the_cap():
    incidents = [
        *(lost("loop", job=f"name{n}", scheduler_job="4711") for n in range(50)),
        *(lost("thrice", job=f"job{n}") for n in range(3)),
        *(gpu_fault("always", job=f"job{n}") for n in range(50)),
        gpu_fault("once"),
    ]
    scores = [(suspect.node, suspect.score) for suspect in find_suspects(incidents, NOW)]
    assert scores == [("always", MAX_SCORE), ("once", 5), ("thrice", 3), ("loop", 1)]


@pytest.mark.parametrize(
    ("faulty", "known", "count"), [(1, 1, 1), (2, 2, 1), (3, 3, 1), (8, 8, 4), (3, 8, 3), (500, 500, MAX_EXCLUDED)]
)
def test_a_fault_on_many_nodes_excludes_only_the_latest(faulty, known, count):
    incidents = [gpu_warning(f"n{n}", age=1 + n / 100, node_count=1) for n in range(faulty)]
    assert len(reasons(incidents)) == faulty
    assert excluded(incidents, known_nodes=[f"n{n}" for n in range(known)]) == [f"n{n}" for n in range(count)]


@pytest.mark.parametrize(
    "name", ["a,b", "a b", "n[1-9]", "$(id)", "-w", "/etc/hosts", "a\n", "é", "*", "ALL", "a" * 300]
)
def test_only_a_plain_host_name_is_excluded(name):
    assert excluded([gpu_fault(name), lost("gpu-01.example.org", node_count=2)]) == ["gpu-01.example.org"]


def test_forgiveness_covers_those_incidents_on_that_node_only():
    both, renamed = lost("a", "b"), gpu_fault("a", aliases=("aaaaaa",))
    forgiven = {"a": {both.id, "aaaaaa"}}
    assert reasons([both, renamed], forgiven=forgiven) == {"b": "lost"}
    assert reasons([both, renamed, repeat("a", age=9)], forgiven=forgiven) == {"a": "repeat", "b": "lost"}


def test_forgiving_one_node_makes_no_suspect_of_another():
    on_b = [*in_jobs("b", 8, 2, node_count=2), lost("b", by="a", id=SPLIT), verdict("b", signature="segfault")]
    on_a = [*in_jobs("a", 8, node_count=2), lost("a", by="b", id=SPLIT), repeat("a")]
    assert reasons(on_a) == {"a": "follows+lost+repeat"}
    assert reasons(on_a + on_b, forgiven={"b": {incident.id for incident in on_b}}) == {}
