"""A bug that breaks the judging of one job shows from outside, and costs no other job its watchdog."""

import sys
import urllib.error

from harness.daemons import Daemon
from harness.jobs import UNTIL_TOLD
from harness.processes import wait_for

WITH_A_BUG = """
import os, sys
from watchdog.cli.main import main
from watchdog.daemon.control.job_controller import JobController
switch, tick = sys.argv.pop(1), JobController.tick
JobController.tick = lambda job: 1 / 0 if job.name == "unlucky" and os.path.exists(switch) else tick(job)
main()
"""


def health(node):
    try:
        return node.get("/healthz")
    except urllib.error.HTTPError as error:
        return error.code


def test_a_job_whose_tick_keeps_raising_shows_in_healthz_and_in_metrics(plain, folder):
    (logs := folder / "with-tracebacks").mkdir()
    node = Daemon(logs, "node0", command=[sys.executable, "-c", WITH_A_BUG, switch := folder / "bug"]).ready()
    unlucky = plain(UNTIL_TOLD, nodes=[node], size=1, name="unlucky")
    unlucky.watched()
    assert (health(node), node.metric("meshdog_internal_errors_total")) == ("ok\n", 0)

    switch.touch()
    plain("train(sleep_for_ever)", nodes=[node]).assert_ended("hang", [3])
    wait_for(lambda: health(node) == 503, "/healthz to fail")
    assert node.metric("meshdog_jobs_failing") == 1
    assert node.metric("meshdog_internal_errors_total") > 1
    assert "job unlucky is not judged" in node.troubles()
    assert node.log.count("Traceback") == 1

    switch.unlink()
    wait_for(lambda: health(node) == "ok\n", "/healthz to recover")
    assert node.metric("meshdog_jobs_failing") == 0
    unlucky.touch("finish")
    unlucky.assert_left_alone()
