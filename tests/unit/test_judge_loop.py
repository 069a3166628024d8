"""When a hang's verdict is issued, on the simulated clock, and what happens while a large job is judged."""

import asyncio
import contextlib
from unittest import mock

import pytest
from harness.views import absent, dead, runs, view, waits
from simulator.scale import Cluster
from simulator.world import simulation

from watchdog.core.judge import is_outdated, judge
from watchdog.core.limits import Limits
from watchdog.daemon.control import judge_loop

JUDGING_S = 0.3


@contextlib.contextmanager
def hung_job(seed, stall):
    with simulation(seed, 2) as world:
        cluster = Cluster(world, Limits(stall=stall))
        cluster.form(step_s=0.05)
        cluster.launch.processes[-1].hung = True
        yield cluster


@pytest.mark.parametrize("stall", [1, 3.33, 20])
@pytest.mark.parametrize("seed", range(4))
def test_the_roll_call_that_ends_a_hang_begins_as_the_timeout_expires(seed, stall):
    with hung_job(seed, stall) as cluster:
        cluster.launch.broken = True
        cluster.seconds_until(lambda: any(job.endings for job in cluster.jobs), stall + 2)
        (seen,) = (ending._view for job in cluster.jobs for ending in job.endings.values() if ending._view)
    assert stall <= seen.gap_s < stall + 0.05  # The simulated hooks take 0.02 s to answer.


def pause(cluster, job):
    job.pause(60)


def recover(cluster, job):
    cluster.launch.processes[-1].hung = False


def stay_hung(cluster, job):
    cluster.launch.broken = True


@pytest.mark.parametrize(("event", "is_ended"), [(pause, False), (recover, False), (stay_hung, True)])
def test_a_pause_or_a_beat_while_a_large_job_is_judged_prevents_the_verdict(event, is_ended):
    async def judge_slowly(ranks, call):
        result = call()
        if isinstance(result, tuple) and result[1].verdict and not events:
            events.append(event)
            daemon = next(daemon for daemon in cluster.world.daemons if daemon.loop is asyncio.get_running_loop())
            event(cluster, daemon.jobs[cluster.spec])
            await asyncio.sleep(JUDGING_S)
        return result

    events = []
    with hung_job(0, 3) as cluster, mock.patch.object(judge_loop, "compute_for", judge_slowly):
        cluster.seconds_until(lambda: events, 5)
        cluster.wait(JUDGING_S + 1)
        assert any(job.endings for job in cluster.jobs) == is_ended


HANG, CRASH = view(130, waits(), absent()), view(0, runs(), dead(-9))
LAGGARD = view(0, runs(), absent(quiet_s=4000, beat_age_s=4000, work_age_s=4000, behind_s=4000))


@pytest.mark.parametrize(
    ("seen", "has_beaten", "pause_has_changed", "outdated"),
    [
        (HANG, False, False, False),
        (HANG, True, False, True),
        (HANG, False, True, True),
        (CRASH, True, False, False),
        (CRASH, False, True, True),
        (LAGGARD, True, False, False),
    ],
)
def test_a_beat_outdates_only_a_verdict_on_a_job_that_stood_still(seen, has_beaten, pause_has_changed, outdated):
    assert (decision := judge(seen)).verdict
    assert is_outdated(seen, decision, has_beaten, pause_has_changed) == outdated
