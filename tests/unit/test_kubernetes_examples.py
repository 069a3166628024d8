"""Check the Kubernetes examples against meshdog's exit statuses and command line, without a cluster."""

from pathlib import Path

import pytest
import yaml

from watchdog.cli.main import run
from watchdog.common.shm_layout import EXIT_FINAL, EXIT_RETRY
from watchdog.sidecar.launch_spec import read_launch

EXAMPLES = Path(__file__).parents[2] / "examples" / "kubernetes"
JOBS = {
    path.name: manifest["spec"]
    for path in sorted(EXAMPLES.glob("*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
    if manifest["kind"] == "Job"
}
JOB = JOBS["restarts.yaml"]
[TRAINER] = JOB["template"]["spec"]["containers"]


def action_for(status, conditions):
    """Return the action of the first rule that matches the trainer's exit, as Kubernetes does."""
    for rule in JOB["podFailurePolicy"]["rules"]:
        codes = rule.get("onExitCodes")
        if codes and codes["containerName"] == TRAINER["name"]:
            matches = (status in codes["values"]) == (codes["operator"] == "In")
        else:
            matches = any(condition["type"] in conditions for condition in rule.get("onPodConditions", ()))
        if matches:
            return rule["action"]
    return None


@pytest.mark.parametrize(
    ("status", "conditions", "action"),
    [
        (EXIT_FINAL, [], "FailJob"),
        (EXIT_FINAL, ["DisruptionTarget"], "FailJob"),
        (EXIT_RETRY, [], "Count"),
        (EXIT_RETRY, ["DisruptionTarget"], "Ignore"),
    ],
)
def test_the_policy_acts_on_the_exit_statuses_of_meshdog_run(status, conditions, action):
    assert action_for(status, conditions) == action


def test_exactly_the_jobs_under_meshdog_run_have_a_policy():
    for name, job in JOBS.items():
        is_under_run = job["template"]["spec"]["containers"][0]["command"][:2] == ["meshdog", "run"]
        assert ("podFailurePolicy" in job) == is_under_run, name


def test_meshdog_run_finds_its_restarts_and_the_other_pods_in_the_command():
    options = run.make_context("run", TRAINER["command"][2:] + TRAINER["args"]).params
    launch = read_launch(options["command"], {"PET_NODE_RANK": "1"})
    assert options["restarts"] > 0
    assert (launch.min_launchers, launch.index) == (JOB["completions"], 1)
    assert launch.hosts == (f"train-0.{JOB['template']['spec']['subdomain']}",)
