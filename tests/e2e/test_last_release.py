"""Today's daemon, hook and command work together with the last release's, as they must during an upgrade."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from harness.daemons import MESHDOG, Daemon, meshdog
from harness.jobs import SHORT, UNTIL_TOLD
from harness.last_release import MixedJob, last_release
from harness.processes import wait_for
from harness.receivers import Receiver
from harness.saves import ask_to_save, common_saves
from harness.sidecars import Launch

RELEASE, TODAY = 0, 1  # Indices of the nodes. Ranks 0 and 1 run on the first node, and ranks 2 and 3 on the second.
PATIENT = SHORT | {"stall": 60, "uneven": 60}
FAULTS = {"hang": "sleep_for_ever", "crash": "lambda: 1 / 0"}
either_node = pytest.mark.parametrize("node", [RELEASE, TODAY], ids=["release", "today"])


@pytest.fixture
def release(tmp_path_factory):
    return last_release(tmp_path_factory)


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as started:
        yield started


@pytest.fixture(scope="module")
def shared_pair(tmp_path_factory, receiver):
    release = last_release(tmp_path_factory)
    folder = Path(tempfile.mkdtemp(prefix="md-"))  # pytest's own folders are too long for a Unix socket.
    (folder / "meshdog.toml").write_text(receiver.hook("json", kinds=list(FAULTS)))
    flags = ["--config", folder / "meshdog.toml"]
    old = Daemon(folder, "release", flags=flags, command=release.command)
    new = Daemon(folder, "today", [old], flags=flags)
    try:
        yield [old.ready(), new.ready()]
    finally:
        for daemon in (old, new):
            daemon.process.kill()
            daemon.process.wait()
        shutil.rmtree(folder)


@pytest.fixture
def pair(shared_pair, release):
    """The release's daemon and today's, in one mesh and with one webhook."""
    assert [release.was_imported_by(daemon.process.pid) for daemon in shared_pair] == [True, False]
    yield shared_pair
    for daemon in shared_pair:
        assert "Traceback" not in daemon.log, daemon.log
        assert daemon.metric("meshdog_mesh_dropped_total", reason="malformed") == 0


@pytest.fixture
def start(folder, pair, release):
    """Starts a job on both nodes. By default each rank's hook has the same version as its daemon."""
    return lambda body, release_ranks=(0, 1), **options: MixedJob(folder, pair, body, release, release_ranks, **options)


def has_no_alert_left(daemon):
    incidents = [incident for incident in daemon.ask("incidents") if incident["kind"] in FAULTS]
    return daemon.metric("meshdog_alerts_total") >= len(incidents) and not daemon.metric("meshdog_alerts_pending")


@either_node
@pytest.mark.parametrize("kind", FAULTS)
def test_both_daemons_give_one_verdict_and_send_one_alert(start, pair, forks, receiver, kind, node):
    culprit = 2 * node + 1
    job = start(f"train_until_told({FAULTS[kind]}, rank={culprit})", forks=forks)
    job.watched(RELEASE), job.watched(TODAY)
    job.advance(12)
    job.touch("strike")
    job.assert_ended(kind, [culprit])
    job.wait(lambda: all(map(has_no_alert_left, pair)), "both daemons to finish with the alert", interval=0.1)
    assert [alert["id"] for alert in receiver.alerts(job=job.name)] == [job.verdict(kind, [culprit])["id"]]


def test_a_healthy_job_is_shown_whole_on_both_nodes_and_left_alone(start, pair, forks):
    job = start("train_until_told()", forks=forks)
    for node in (RELEASE, TODAY):
        shown = job.watched(node)["node_details"]
        ranks = {details["node"]: [rank["pid"] for rank in details["ranks"]] for details in shown}
        assert ranks == {"release": [job.pid(0), job.pid(1)], "today": [job.pid(2), job.pid(3)]}
    job.advance(80)  # This takes longer than the job's stall, deadlock and uneven timeouts.
    job.touch("finish")
    job.assert_left_alone()


@either_node
def test_pause_and_resume_reach_the_other_daemon(start, pair, node):
    job, other = start(UNTIL_TOLD, timeouts=PATIENT), pair[1 - node]
    job.watched(RELEASE), job.watched(TODAY)
    for command, state in (("pause", "paused"), ("resume", "running")):
        assert pair[node].run(command, job.name).returncode == 0
        job.wait(lambda: other.status(job)["state"] == state, f"the state {state}")  # noqa: B023
    job.touch("finish")
    job.assert_left_alone()


@either_node
def test_a_daemon_watches_the_other_versions_hook(folder, pair, release, node):
    body = """
        warm_up(8)
        with watchdog.phase("saving", timeout=77):
            wait_for("saved")
        warm_up(3)
        if LAST:
            raise ValueError("a bad batch")
        sleep_for_ever()
    """
    daemon, release_ranks = pair[node], (0, 1) if node == TODAY else ()
    job = MixedJob(folder, [daemon], body, release, release_ranks, size=2, timeouts=PATIENT)

    def is_in_the_phase():
        status = daemon.status(job)
        timeout = status.get("budget") or {}
        return (status.get("step"), timeout.get("name"), timeout.get("limit_s")) == (7, "phase saving", 77)

    wait_for(is_in_the_phase, lambda: f"the phase in {daemon.status(job)}")
    job.touch("saved")
    assert "ValueError: a bad batch" in job.assert_ended("crash", [1])


@pytest.mark.parametrize("order", [1, -1], ids=["rank 0 on the release", "rank 0 on today's"])
def test_a_save_is_refused_while_one_daemon_is_the_releases(folder, release, forks, order):
    old = Daemon(folder, "release", command=release.command)  # Not the shared one: it counts an order as malformed.
    pair = [old.ready(), Daemon(folder, "today", [old]).ready()]
    timeouts = PATIENT | {"deadlock": 1}
    job = MixedJob(folder, pair[::order], "train_and_save()", release, (), forks=forks, timeouts=timeouts)
    job.watched(0), job.watched(1)
    job.wait(lambda: pair[TODAY].status(job)["can_save"], "should_save() to be called")
    answer = ask_to_save(pair[TODAY], job, "--stop")
    assert (answer["status"], answer["saved"]) == (1, False)
    assert "the daemon on release is of a release that cannot save" in answer["problem"]
    assert "upgrade and restart it" in meshdog("save", job.name, "--socket", pair[RELEASE].socket).stderr
    job.wait(lambda: "should_save() stays false" in job.log(), "the hook's notice")
    job.advance(5)
    assert (common_saves(job), job.running()) == ([], job.processes)


def test_the_releases_commands_work_with_todays_daemon(start, pair, release):
    job, daemon = start(UNTIL_TOLD, timeouts=PATIENT), pair[TODAY]
    job.watched(TODAY)

    def run(*arguments):
        return release.run(*arguments, "--socket", daemon.socket)

    assert job.name in run("status")
    assert job.name in release.run("status", "--host", daemon.http)
    assert "train.py" in run("stacks", job.name)
    run("pause", job.name, "--for", "5m")
    assert daemon.status(job)["state"] == "paused"
    run("resume", job.name)
    assert daemon.status(job)["state"] != "paused"
    run("kill", job.name, "--reason", "wrong data set")
    job.assert_ended("manual", [])
    incident = job.verdict("manual", [])
    assert incident["id"] in run("incidents")
    assert "wrong data set" in run("explain", incident["id"])
    assert json.loads(run("explain", incident["id"], "--json"))["id"] == incident["id"]


def test_the_releases_sidecar_and_todays_give_one_verdict(folder, release):
    script = """
        import os, time, watchdog
        open(f"pid-{os.environ['RANK']}", "w").write(str(os.getpid()))
        for step in range(10**9):
            time.sleep(0.03)
            watchdog.beat(step)
            if step == 30 and os.environ["RANK"] == "1":
                raise ValueError
    """
    launch, run = Launch(folder, script, PATIENT), ["run", "--", sys.executable, "train.py"]
    launch.rank(0, command=[*release.command, *run], PYTHONPATH=release.folder).rank(1, command=[*MESHDOG, *run])
    launch.assert_ended("crash", [1])
    assert [release.was_imported_by(process.pid) for process in launch.processes] == [True, False]
    assert [release.was_imported_by(launch.read(f"pid-{rank}")) for rank in (0, 1)] == [True, False]
