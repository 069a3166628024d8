"""`end_on` and MESHDOG_END_ON, which make a warning that a job trains wrongly a verdict."""

import json
import signal

from harness.daemons import Daemon, meshdog
from harness.jobs import SHORT, Job
from harness.last_release import MixedJob, last_release
from harness.losses import NAN_WHEN_TOLD, SAVES_AND_NAN_WHEN_TOLD, open_kinds, wait_for_warning
from harness.processes import wait_for
from harness.restarts import RestartingLaunch
from harness.saves import PATIENT, ask_to_save, training

TIMEOUTS = SHORT | {"stall": 60, "uneven": 60, "deadlock": 5}


def watched(job):
    for index in range(len(job.nodes)):
        job.watched(index)
    return job


def test_the_variable_of_one_node_ends_the_job_on_all_once_a_pause_is_over(plain, nodes):
    def rank_env(rank):
        return {"MESHDOG_END_ON": "Diverged, non-finite"} if rank < 2 else {}

    job = training(plain(SAVES_AND_NAN_WHEN_TOLD, timeouts=PATIENT | TIMEOUTS, rank_env=rank_env))
    good = ask_to_save(nodes[0], job)["step"]
    job.advance(3)
    assert nodes[0].run("pause", job.name).returncode == 0
    job.touch("nan")
    wait_for_warning(job, "nonfinite")
    assert ask_to_save(nodes[0], job)["caution"]
    job.advance(10)
    assert nodes[0].verdicts(job) == []
    assert nodes[1].run("resume", job.name).returncode == 0
    report = job.assert_ended("nonfinite", [3])
    assert "end_on" in report
    assert f"since the last good save, at step {good}," in report
    for node in nodes:
        assert [bool(warning["resolved"]) for warning in node.warnings(job, "nonfinite")] == [True]
        assert node.status(job)["verdict"] == "nonfinite"
        job.wait(lambda: node.metric("meshdog_incidents_total", kind="nonfinite", action="killed"), "the count")  # noqa: B023


def test_observe_mode_and_a_wrong_value_only_report_and_a_reload_reaches_a_running_job(folder):
    (config := folder / "meshdog.toml").write_text('end_on = ["same_data"]')
    first = Daemon(folder, "node0", flags=["--config", config])
    nodes = [first.ready(), Daemon(folder, "node1", [first]).ready()]
    envs = [{}, {"MESHDOG_MODE": "observe", "MESHDOG_END_ON": "nonfinite"}, {"MESHDOG_END_ON": "nonfinite,nan"}]
    jobs = [Job(folder, nodes, NAN_WHEN_TOLD, size=2, timeouts=TIMEOUTS, env=env) for env in envs]
    usual, observed, mistyped = jobs
    for job in jobs:
        watched(job).touch("nan")
    assert [wait_for_warning(job, "nonfinite")["action"] for job in jobs] == ["warned", "observed", "warned"]
    fix = "write any of diverged, same_data, nonfinite, or only off. Treating end_on as off"
    mistyped.wait(lambda: f"MESHDOG_END_ON: 'nan' is not a warning that can end a job; {fix}" in mistyped.log(), fix)

    def reload(text, expected):
        config.write_text(text)
        first.process.send_signal(signal.SIGHUP)
        wait_for(lambda: expected in first.log, lambda: first.log)

    reload('end_on = ["nonfinite", "divergd"]', "not reloaded")
    assert f"end_on in {config}: 'divergd' is not" in first.troubles()
    assert "'divergd' is not" in meshdog("daemon", "--check", "--config", config).stderr
    usual.advance(10)
    assert first.verdicts(usual) == []

    reload('end_on = "nonfinite"', "reloaded the settings")
    usual.assert_ended("nonfinite", [1])
    for job in (observed, mistyped):
        job.advance(10)
        assert job.running() == job.processes
    assert [incident["action"] for incident in first.verdicts(observed) + first.verdicts(mistyped)] == ["observed"]


def test_a_nan_that_repeats_is_a_bug_and_counts_against_no_node(folder):
    body = """
        import watchdog
        run(lambda: watchdog.log_loss(float("nan"), step=5), fails=True)
    """
    job = RestartingLaunch(folder, body, MESHDOG_END_ON="nonfinite").ranks(5, 5)
    job.assert_ran([0, 1], [76, 76], ["restart", "bug"])
    verdicts = job.verdicts()
    assert {(verdict["kind"], verdict["culprits"][0]["node"]) for verdict in verdicts} == {("nonfinite", "node1")}
    flags = ("--json", "--state-dir", job.folder / "node1")
    assert len(json.loads(meshdog("incidents", "--kind", "nonfinite", *flags).stdout)) >= 2
    assert json.loads(meshdog("nodes", *flags).stdout) == []


def test_a_job_with_a_released_node_and_hook_goes_on_after_a_warning_and_obeys_the_verdict(folder, tmp_path_factory):
    release = last_release(tmp_path_factory)
    old = Daemon(folder, "release", command=release.command)
    nodes = [old.ready(), Daemon(folder, "today", [old]).ready()]
    body = """
        for step in steps():
            if hasattr(watchdog, "log_loss"):
                watchdog.log_loss(float("nan") if LAST and os.path.exists("nan") else 1 / (step + 2))
    """
    # Each daemon has one rank with the release's hook, and one with today's.
    warned, ended = (
        MixedJob(folder, nodes, body, release, (0, 2), timeouts=TIMEOUTS, env=env)
        for env in ({}, {"MESHDOG_END_ON": "nonfinite"})
    )
    for job in (warned, ended):
        watched(job).touch("nan")
    assert wait_for_warning(warned, "nonfinite", nodes[1:])["culprits"] == [{"rank": 3, "node": "today"}]
    assert 0 not in ended.statuses()
    ours, theirs = ended.verdict("nonfinite", [3], on=nodes[1:]), ended.verdict("abort", [3], on=nodes[:1])
    assert (theirs["id"], theirs["headline"]) == (ours["id"], ours["headline"])
    assert f"ending job {ended.name}: the loss became NaN" in ended.log(0)
    warned.advance(10)
    assert (warned.running(), old.verdicts(warned), open_kinds(old, warned)) == (warned.processes, [], [])
    assert old.troubles() == ""
