"""The callbacks pass on the model and the loss: healthy runs raise no warning, and each fault raises its own."""

import importlib.util
import re

import pytest
from harness.framework_jobs import SCRIPTS
from harness.jobs import ForkServer

IMPORTS = {"lightning": "lightning.pytorch", "transformers": "transformers.trainer"}
FRAMEWORKS = [
    pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}"))
    for name in IMPORTS
]
SLOW_IMPORT_S = 400


@pytest.mark.timeout(600)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_healthy_runs_are_silent_and_then_each_fault_is_found(plain, nodes, framework):
    forks = ForkServer(env={"HF_HUB_OFFLINE": 1}, imports=[IMPORTS[framework]])
    body = f"sys.path.insert(0, {str(SCRIPTS)!r}); import faults_with_{framework}"
    job = plain(body, forks=forks, size=3, timeouts={})

    def wait(condition, what):
        def is_met():
            assert job.running() == job.processes, job.log()
            return condition()

        return job.wait(is_met, what, timeout=SLOW_IMPORT_S, interval=0.1)

    def bring_on(kind):
        """Return the fault's first step, and its warning's summary and culprits. No other warning may be new."""
        job.touch(kind)
        wait(lambda: len(nodes[0].incidents(job)) > len(seen), f"a warning of {kind}")
        seen.append(kind)
        assert sorted(incident["kind"] for incident in nodes[0].incidents(job)) == sorted(seen), job.log()
        [warning] = nodes[0].warnings(job, kind)
        return int(job.read(f"{kind}-step")), warning["summary"], [culprit["rank"] for culprit in warning["culprits"]]

    seen = []
    wait((job.folder / "healthy").exists, "the healthy runs")
    assert "meshdog:" not in job.log()

    first, summary, _ = bring_on("same_data")
    assert "ranks 0-2 had the very same loss" in summary
    assert int(re.search(r"up to step (\d+)", summary)[1]) > first

    first, summary, culprits = bring_on("diverged")
    assert ("network.2.bias" in summary, culprits) == (True, [2]), summary
    assert int(re.search(r" and step (\d+)", summary)[1]) >= first - 1

    first, summary, culprits = bring_on("nonfinite")
    assert (f"NaN at step {first} on rank 1" in summary, culprits) == (True, [1]), summary
