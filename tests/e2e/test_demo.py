"""`meshdog demo`, as a viewer sees it."""

import re
import signal
import subprocess

import pytest
from harness.daemons import MESHDOG, meshdog
from harness.processes import clean_env, descendants


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (["--fault=kill"], "crash"),
        (["--fault=desync"], "desync"),
        (["--plain"], "hang"),
        (["--plain", "--fault=abort"], "abort"),
    ],
)
def test_the_demo_shows_progress_the_verdict_and_each_nodes_end(folder, flags, kind):
    before = descendants()
    done = meshdog("demo", *flags, env=clean_env(TMPDIR=folder), timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "status: training at step" in done.stdout
    for node in ("node-0", "node-1"):
        assert f"{node}: verdict {kind}, blaming rank 3 " in done.stdout
        assert re.search(rf"{node}: ranks \d-\d ended \d+\.\d\d s after the fault", done.stdout)
    assert "The demo keeps no incidents" in done.stdout
    assert "--restarts 1" in done.stdout.splitlines()[-1]
    assert (descendants(), list(folder.iterdir())) == (before, [])


@pytest.mark.parametrize(("flags", "nodes", "ranks"), [(["--nodes=1"], 1, 2), (["--plain"], 2, 2)])
def test_the_demo_of_a_preemption_saves_at_one_step_and_blames_nobody(folder, flags, nodes, ranks):
    before = descendants()
    done = meshdog("demo", "--fault=preempt", *flags, env=clean_env(TMPDIR=folder), timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    step = re.search(r"every rank saved at step (\d+), to stop after a SIGTERM", done.stdout)[1]
    assert re.findall(r"rank \d: saved at step (\d+)", done.stdout) == [step] * ranks
    assert done.stdout.count(": verdict preempted, blaming nobody") == nodes
    assert done.stdout.count("exited with status 75") == nodes
    assert (descendants(), list(folder.iterdir())) == (before, [])


def test_the_demo_of_a_restart_resumes_from_the_checkpoint_and_finishes(folder):
    before = descendants()
    done = meshdog("demo", "--restarts=1", "--plain", env=clean_env(TMPDIR=folder), timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"Restart (\d): every rank resumed at step (\d+)", done.stdout) == [("1", "31")]
    for node in ("node-0", "node-1"):
        assert done.stdout.count(f"{node}: verdict hang, blaming rank 3 ") == 1
        assert f"{node}: `meshdog run` exited with status 0\n" in done.stdout
    assert (descendants(), list(folder.iterdir())) == (before, [])


@pytest.mark.parametrize(("flag", "nodes"), [("--plain", 2), pytest.param("--nodes=1", 1, marks=pytest.mark.slow)])
def test_the_demo_of_a_repeating_crash_stops_as_a_bug_with_restarts_left(folder, flag, nodes):
    flags = [flag, "--fault=crash", "--restarts=3", "--repeat"]
    done = meshdog("demo", *flags, env=clean_env(TMPDIR=folder), timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Fault injected") == 2
    assert done.stdout.count("restart 1 of 3") == 1
    assert re.search(r"After 2 attempts, .*this is a bug", done.stdout)
    assert done.stdout.count("exited with status 76\n") == nodes


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--repeat"], "add --restarts"),
        (["--fault=preempt", "--restarts=1"], "leave out --restarts"),
        (["--fault=none", "--restarts=1", "--repeat"], "--fault crash"),
    ],
)
def test_the_demo_refuses_options_that_contradict_each_other(flags, fix):
    done = meshdog("demo", *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert fix in done.stderr


@pytest.mark.parametrize(
    ("flags", "moment"),
    [
        ([], "Starting 4 ranks"),
        (["--plain", "--fault=stop"], "Fault injected"),
        (["--plain", "--fault=kill", "--restarts=1"], "Restart 1"),
    ],
)
def test_the_demo_leaves_nothing_running_after_ctrl_c(folder, flags, moment):
    before = descendants()
    with subprocess.Popen(
        [*MESHDOG, "demo", *flags], stdout=subprocess.PIPE, text=True, env=clean_env(TMPDIR=folder)
    ) as demo:
        assert any(moment in line for line in demo.stdout)
        demo.send_signal(signal.SIGINT)
        assert demo.wait() != 0
    assert (descendants(), list(folder.iterdir())) == (before, [])
