"""When a hang's verdict is issued, on the simulated clock, and what delays or prevents it."""

import asyncio
import contextlib
from unittest import mock

import pytest
from harness.views import absent, dead, runs, view, waits
from msgspec.structs import replace
from simulator.scale import Cluster
from simulator.world import simulation

from watchdog.core.judge import is_outdated, judge
from watchdog.core.limits import Limits
from watchdog.core.mesh.own_freezes import OwnFreezes
from watchdog.core.samples import Phase
from watchdog.daemon.control import judging
from watchdog.daemon.job import roll_call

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


@pytest.mark.parametrize("module", [roll_call, judging], ids=["combining the answers", "judging them"])
@pytest.mark.parametrize(("event", "is_ended"), [(pause, False), (recover, False), (stay_hung, True)])
def test_a_pause_or_a_beat_while_a_large_job_is_judged_prevents_the_verdict(event, is_ended, module):
    async def judge_slowly(ranks, call):
        result = call()
        if judge(result[0] if module is judging else result).verdict and not events:
            events.append(event)
            event(cluster, own_daemon(cluster).jobs[cluster.spec])
            await asyncio.sleep(JUDGING_S)
        return result

    events = []
    with hung_job(0, 3) as cluster, mock.patch.object(module, "compute_for", judge_slowly):
        cluster.seconds_until(lambda: events, 5)
        cluster.wait(JUDGING_S + 1)
        assert any(job.endings for job in cluster.jobs) == is_ended


def own_daemon(cluster):
    return next(daemon for daemon in cluster.world.daemons if daemon.loop is asyncio.get_running_loop())


async def freeze_own_daemon(cluster, seconds):
    daemon = own_daemon(cluster)
    daemon.loop.freeze()
    cluster.world.timeline.after(seconds, lambda: daemon.machine.frozen or daemon.loop.thaw())
    await asyncio.sleep(0)


def slow_roll_calls(cluster, frozen_s):
    """Make every daemon stand still in each of its roll calls, as an overloaded one does while it reads the answers."""
    call_others = roll_call.call_others

    async def call_and_freeze(*arguments):
        answers = await call_others(*arguments)
        await freeze_own_daemon(cluster, frozen_s)
        return answers

    return mock.patch.object(roll_call, "call_others", call_and_freeze)


@pytest.mark.parametrize("frozen_s", [0.7, 3])
def test_daemons_that_stand_still_in_every_roll_call_still_end_a_hang(frozen_s):
    with hung_job(0, 3) as cluster, slow_roll_calls(cluster, frozen_s):
        cluster.launch.broken = True
        assert cluster.wait(120, lambda: any(job.endings for job in cluster.jobs))


@pytest.mark.parametrize(
    ("freezes_s", "counts"),
    [
        ([0, 0.6, 0.6, 0.9], [True, False, True, True]),
        ([3, 3, 3, 3], [False, False, False, True]),
        ([0.6, 0.6, 60], [False, True, False]),
        ([0.6, 0, 0.6], [False, True, False]),
        ([60] * 10, [False] * 10),
    ],
)
def test_a_roll_call_counts_despite_a_freeze_only_if_those_before_it_had_such_freezes_too(freezes_s, counts):
    freezes, found = OwnFreezes(), []
    for frozen_s in freezes_s:
        freezes.begin_roll_call()
        freezes.record(frozen_s)
        found.append(freezes.check_roll_call())
    assert found == counts


def test_slow_daemons_do_not_end_a_job_that_is_suspended_again_and_again():
    with simulation(0, 2) as world:
        (cluster := Cluster(world, Limits(stall=3, node_lost=3))).form(step_s=0.05)
        with slow_roll_calls(cluster, 0.7):
            for suspended_s in [0.9, 1.9, 3.9, 7.9, 7.9, 60] * 3:
                for machine in world.machines:
                    machine.freeze()
                cluster.wait(suspended_s)
                for machine in world.machines:
                    machine.thaw()
                cluster.wait(0.5)
        assert not any(job.endings for job in cluster.jobs)


def test_a_daemon_that_is_suspended_while_it_judges_soon_calls_the_roll_again():
    async def judge_and_freeze(ranks, call):
        if not frozen:
            frozen.append(True)
            own_daemon(cluster).loop._offset_s += 600  # The daemon wakes to the thread's result, before its next tick.
        return call()

    frozen = []
    with simulation(0, 1) as world:
        (cluster := Cluster(world, Limits(stall=3))).form(step_s=0.05)
        with mock.patch.object(judging, "compute_for", judge_and_freeze):
            cluster.seconds_until(lambda: frozen, 5)
        cluster.launch.broken = cluster.launch.processes[-1].hung = True
        assert cluster.wait(30, lambda: cluster.job_on(0).endings)


def test_a_phase_that_outlasts_busy_is_kept_when_its_nodes_daemon_dies():
    with simulation(0, 2) as world:
        (cluster := Cluster(world, Limits(stall=3, busy=10))).form(step_s=0.05)
        machine = max(world.machines, key=lambda machine: machine.daemon.jobs[cluster.spec].state.member_id)
        process = cluster.launch.on(machine)[0]
        process.phase, process.phase_changes = Phase("evaluate", 100), 1
        cluster.wait(20)
        caller = next(job for job in cluster.jobs if job.host.node != machine.name)
        cluster.seconds_until(lambda: caller.judge_loop.is_calling, 10)
        cluster.wait(4)
        machine.kill_daemon()
        assert not cluster.wait(20, lambda: caller.endings)


def test_a_node_that_is_late_with_its_full_report_is_asked_again():
    local_report = roll_call.local_report

    async def answer_late_once(job, attempt, purpose, urgent=False, is_preliminary=False):
        is_first_in_full, was_preliminary[job] = was_preliminary.get(job) and not is_preliminary, is_preliminary
        await asyncio.sleep(2 * bool(is_first_in_full and job is not caller))
        found = await local_report(job, attempt, purpose, urgent, is_preliminary)
        return replace(found, ranks=tuple(replace(rank, is_partial=is_preliminary) for rank in found.ranks))

    was_preliminary = {}
    with hung_job(0, 3) as cluster, mock.patch.object(roll_call, "local_report", answer_late_once):
        caller = min(cluster.jobs, key=lambda job: job.state.member_id)
        for process in cluster.launch.processes:
            process.hung = process.machine.name != caller.host.node
        cluster.launch.broken = True
        assert cluster.wait(20, lambda: caller.endings)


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
