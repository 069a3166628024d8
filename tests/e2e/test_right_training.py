"""Healthy jobs raise no warning, although their ranks are compared, and end with the weights of an unwatched job."""

import itertools
import json

import msgspec
import pytest
from harness.training_jobs import TrainingJob

from watchdog.core.checks import comparisons
from watchdog.core.checks.readings import HookReadings, NodeReadings, RankReadings
from watchdog.core.checks.review import Review

KINDS = {"weights": "w", "weights at beats": "b", "shards": "s", "losses": "l"}
ALL, NODES, ACROSS = ["0123"], ["01", "23"], ["02", "13"]
DDP = {"weights": ALL, "losses": ALL}
SHARDED = {"shards": ALL, "losses": ALL}
# The runs of each job, which are in training/healthy_runs.py, with the groups of ranks that must be compared.
JOBS = {
    "data parallel": {
        "two_alike_models": DDP,  # First, since only wrappers from before the first `watch` are sought in the heap.
        "ddp": DDP,
        "watched_before_wrapping": DDP,
        "beating_while_it_loads": DDP,
        "each_rank_tunes_its_own_at_the_end": DDP,
        "batch_norm": DDP,
        "accumulating": DDP | {"weights at beats": ALL},
        "rank_0_evaluates_averaged_weights": DDP | {"weights at beats": ALL},
        "autocast": DDP,
        "resumed": DDP,
        "frozen_and_ignored": DDP,
        "unused_parameters": DDP,
        "two_optimizers": DDP,
        "by_hand": {"weights at beats": ALL, "losses": ALL},
        "coarse_losses": {"weights": ALL},
        "uneven_inputs": DDP,
    },
    "model parallel": {
        "fully_sharded": SHARDED,
        "hybrid_sharded": {"weights": ACROSS, "shards": NODES, "losses": NODES + ACROSS},
        "resumed_from_shards": {"weights": ACROSS, "shards": NODES, "losses": NODES + ACROSS},
        "sharded_with_ignored_parameters": SHARDED,
        "sharded_from_constants": {"losses": ALL},
        "experts_made_by_copying": {"weights": ALL},
        "tensors_parallel": {"weights": ALL, "shards": ALL},
        "tensors_parallel_beside_ddp": {"weights": ALL, "shards": ALL},
        "sequence_parallel": {"weights": ALL, "shards": ALL},
        "sharded_and_tensor_parallel": {"weights": NODES, "shards": ALL, "losses": ACROSS},
        "sharded_and_sequence_parallel": {"weights": NODES, "shards": ALL, "losses": ACROSS},
        "pipeline": {"weights": ALL},
        "pipeline_with_a_head_of_zeros": {"weights": ["012"]},
        "pipeline_with_ddp": {"weights": ACROSS, "losses": ["13"]},
    },
    "other optimizers, and compiled": {
        "zero_redundancy": DDP,
        "post_local_sgd": {"losses": ALL},
        "local_sgd_without_ddp": {},
        "gradient_scaler": DDP | {"weights at beats": ALL},
        "compiled": DDP,
        "compiled_loop": {"weights": ALL},
        "compiled_with_its_loss": DDP,
        "watched_at_different_steps": DDP,
        "watched_on_two_ranks": {"weights": ["12"], "losses": ALL},
    },
}
RUNS = "import healthy_runs\nhealthy_runs.run({})\n"
# The daemons can report this only by reviewing every rank's readings, those of the last healthy runs among them.
CONTROL = """
net = fsdp(Net())
for parameter in net.parameters():
    local(parameter).normal_()
watchdog.watch(net)
fit(net, range(1))
wait_for("finish")
"""


def readings_of(results):
    """Return each rank's readings, as its daemon would keep them."""
    found = []
    for rank, result in enumerate(results):
        kept = RankReadings()
        kept.add(msgspec.convert(result["sent"], HookReadings))
        found.append(NodeReadings(series=tuple(kept.series(rank))))
    return found


def compared(readings):
    """Return the groups of ranks that have readings at the same point, by kind."""
    series, found = [one for rank in readings for one in rank.series], {}
    for name, kind in KINDS.items():
        for comparison in itertools.chain(*comparisons.by_check(series, [kind])):
            found.setdefault(name, set()).add("".join(map(str, sorted(comparison.by_rank))))
    return {
        name: {one for one in groups if not any(set(one) < set(other) for other in groups)}
        for name, groups in found.items()
    }


def ever_warned(results):
    """Return the kinds that a review would raise at any moment of the run, however briefly."""
    kinds = {"nonfinite" for result in results if result["sent"]["nonfinite"]}
    for count in range(1 + max(len(result["sent"]["readings"]) for result in results)):
        so_far = [{"sent": {"readings": result["sent"]["readings"][:count]}} for result in results]
        review = Review(readings_of(so_far), is_of_whole_job=True)
        kinds.update(review.new_kinds(()))
    return kinds


@pytest.mark.parametrize("runs", JOBS.values(), ids=JOBS)
def test_healthy_runs_are_compared_raise_nothing_and_keep_their_weights(folder, nodes, forks, runs):
    job = TrainingJob(folder, nodes, forks, RUNS.format(list(runs)) + CONTROL)
    unwatched = TrainingJob(folder, [None, None], forks, RUNS.format(list(runs)))

    def results_of(job, name):
        job.wait(lambda: (job.folder / f"{name}-0").exists() or not job.running(), name, timeout=120)
        assert "Traceback" not in job.log(), job.log()
        return [json.loads(job.read(f"{name}-{rank}")) for rank in range(job.size)]

    found, expected = {}, {}
    for name, groups in runs.items():
        results, controls = results_of(job, name), results_of(unwatched, name)
        assert not any(control["sent"]["readings"] for control in controls)
        found[name] = ever_warned(results), compared(readings_of(results)), [result["weights"] for result in results]
        expected[name] = set(), {kind: set(ranks) for kind, ranks in groups.items()}, [c["weights"] for c in controls]
    assert {name: (found[name], expected[name]) for name in runs if found[name] != expected[name]} == {}
    assert job.warned("same_data")["headline"].startswith("ranks 0-3 start with equal shards")
    job.touch("finish")
    job.assert_left_alone()
    assert job.kinds() == {"same_data"}, job.log()
