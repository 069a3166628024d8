"""Under `meshdog run`, the DDP and FSDP2 models of a script that never imports `watchdog` are compared."""

import json
import sys

import pytest
from harness.framework_jobs import SCRIPTS
from harness.sidecars import RUN, Launch

pytestmark = pytest.mark.timeout(600)
HEALTHY = ("in_a_row", "side_by_side", "wrapped_again", "unwrapped", "freed", "pickled", "forked", "new_optimizers")


def start(folder, *cases, prefix=RUN, **env):
    launch = Launch(folder, timeouts={}, **env)
    return launch.start(*prefix, sys.executable, SCRIPTS / "unchanged_models.py", *cases, TEST_PORT=launch.port)


def incidents(launch):
    return [json.loads(path.read_text()) for path in launch.folder.glob("*/incidents/*.json")]


def only_warning(launch):
    launch.wait(lambda: incidents(launch) or launch.processes[0].poll() is not None, "a warning", timeout=400)
    found = incidents(launch)
    assert [(incident["kind"], incident["action"]) for incident in found] == [("diverged", "warned")], launch.log()
    launch.wait(lambda: found[0]["summary"] in launch.log(), "the warning in the job's output")
    assert launch.processes[0].poll() is None
    return found[0]


def results(launch):
    return json.loads(launch.read("results"))


def test_healthy_models_are_silent_and_unchanged_and_then_a_drifting_replica_is_found(folder):
    """The review that finds the fault also goes through the readings of the healthy models before it."""
    control, launch = start(folder, *HEALTHY, prefix=()), start(folder, *HEALTHY, "drifting_replica")
    summary = only_warning(launch)["summary"]
    assert "parameter 2.bias differs between ranks 1,3" in summary
    assert control.statuses() == [0], control.log()
    assert results(launch) == results(control)
    assert not any(results(launch)["freed"][1])


@pytest.mark.parametrize(("case", "rank"), [("extra_step", 1), ("only_rank_0_steps", 0)])
def test_an_optimizer_step_on_one_rank_is_found(folder, case, rank):
    warning = only_warning(start(folder, case))
    assert [culprit["rank"] for culprit in warning["culprits"]] == [rank]
    assert "an update was applied on some ranks only" in warning["summary"]


def test_end_on_ends_a_job_that_bypasses_its_wrapper(folder):
    launch = start(folder, "bypassed", MESHDOG_END_ON="diverged")
    assert "no gradients are being exchanged" in launch.assert_ended("diverged", [])["summary"]


def test_compiled_models_and_steps_give_the_same_graphs(folder):
    launches = [start(folder, "compiled", "loaded", prefix=prefix, TEST_RANKS=2) for prefix in ((), RUN)]
    assert [launch.statuses() for launch in launches] == [[0], [0]], launches[1].log()
    control, watched = map(results, launches)
    assert watched["compiled"] == control["compiled"]
    assert control["compiled"][-1][0]["unique_graphs"] > control["compiled"][0][0]["unique_graphs"] > 0
    assert ("watchdog.hook.checks.torch_hooks" in watched["loaded"], incidents(launches[1])) == (True, [])


def test_nothing_is_loaded_for_a_single_rank_or_if_checks_are_disabled(folder):
    settings = ({"TEST_RANKS": 1}, {"MESHDOG_DISABLE_CHECKS": 1})
    for launch in [start(folder, "briefly_bypassed", "loaded", MESHDOG_END_ON="diverged", **env) for env in settings]:
        assert launch.statuses() == [0], launch.log()
        assert (results(launch)["loaded"], incidents(launch)) == ([], [])
