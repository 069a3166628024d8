"""Endings in which a step fails, as it does in a daemon that is short of descriptors, memory or threads."""

import contextlib
import errno
import logging
from unittest import mock

import pytest
from simulator import machines
from simulator.scale import Cluster
from simulator.world import simulation

from watchdog.core.report import evidence
from watchdog.core.verdicts import Cause, Finding, Kind
from watchdog.daemon.actions import ending, kill
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import stderr_writer

NO_DESCRIPTORS = OSError(errno.EMFILE, "Too many open files")
STEPS = {
    "asking for a snapshot": (machines.Rank, "request_snapshot"),
    "reading the ranks": (Job, "report"),
    "gathering the evidence": (evidence, "gather"),
    "marking the ranks": (machines.Rank, "mark_condemned"),
    "writing to stderr": (stderr_writer, "write"),
    "sending the reason to the hook": (machines.Rank, "send"),
    "reading the hook's answer": (machines.Rank, "owes_reason"),
}


@contextlib.contextmanager
def crashed_job(owner, name, error=NO_DESCRIPTORS):
    """Yields the cluster, and the mock that makes a step fail on both nodes."""
    with simulation(0, 2) as world:
        cluster = Cluster(world)
        cluster.form()
        logging.disable(logging.NOTSET)
        cluster.launch.broken = True
        daemon, job = world.daemons[0], cluster.jobs[0]
        daemon.loop.call_soon(job.condemn, Finding(Kind.CRASH, "it crashed", cause=Cause.SIGNAL), job.current)
        with mock.patch.object(owner, name, autospec=True, side_effect=error) as fault:
            yield cluster, fault


def incidents(cluster):
    return [[incident.kind for incident in machine.daemon.incidents.values()] for machine in cluster.world.machines]


@pytest.mark.parametrize(("owner", "name"), STEPS.values(), ids=STEPS)
def test_a_step_that_fails_cancels_neither_the_kill_nor_the_record(owner, name, caplog):
    with crashed_job(owner, name) as (cluster, _):
        cluster.seconds_until(lambda: not cluster.launch.living(), 1)
        assert incidents(cluster) == [["crash"], ["crash"]]
    assert "Too many open files" in caplog.text
    assert "Traceback" not in caplog.text


def test_a_bug_in_a_step_is_reported_and_cancels_nothing():
    with crashed_job(stderr_writer, "write", KeyError("bug")) as (cluster, _):
        cluster.seconds_until(lambda: not cluster.launch.living(), 1)
        for daemon in cluster.world.daemons:
            assert isinstance(daemon.loop.errors.pop()["exception"], KeyError)


def test_a_record_that_fails_delays_no_kill_and_is_made_later():
    record = Job.record
    with crashed_job(Job, "record") as (cluster, fault):
        cluster.seconds_until(lambda: not cluster.launch.living(), 1)
        cluster.wait(10)
        fault.side_effect = record
        cluster.seconds_until(lambda: incidents(cluster) == [["crash"], ["crash"]], 3)
        cluster.wait(3)
        assert [daemon.counts.total() for daemon in cluster.world.daemons] == [1, 1]


@pytest.mark.parametrize("outcome", [NO_DESCRIPTORS, lambda *_: ["pid 1 outlived SIGKILL"]], ids=["raises", "misses"])
def test_a_kill_is_tried_again_until_the_ranks_are_gone_and_its_failure_is_logged_once(outcome, caplog):
    with crashed_job(ending, "end_ranks", outcome) as (cluster, fault):
        cluster.wait(20)
        assert cluster.launch.living()
        assert incidents(cluster) == [["crash"], ["crash"]]
        fault.side_effect = kill.end_ranks
        cluster.seconds_until(lambda: not cluster.launch.living(), 6)
        cluster.seconds_until(lambda: not any(end.busy for job in cluster.jobs for end in job.endings.values()), 3)
    assert caplog.text.count("Too many open files") + caplog.text.count("outlived SIGKILL") == 2
