"""A job that recovers just before its verdict is not ended, and only a condemned job is signalled for its stacks."""

import asyncio
import contextlib
from unittest import mock

import pytest
from msgspec.structs import replace
from simulator.training import JobSpec, Launch
from simulator.world import simulation

from watchdog.core.limits import Limits
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.samples import Phase
from watchdog.daemon.job import startup_checks

LIMITS = Limits(deadlock=1, node_lost=4, stall=3, busy=20, startup=6)
PROBES_S = 5


async def probe_the_network(job, finding):
    await asyncio.sleep(PROBES_S)
    return replace(finding, notes=("n1 cannot reach n2", *finding.notes), advice=f"Fix it. {finding.advice}")


@contextlib.contextmanager
def stalled(fault):
    """Yield the world and a launch on three nodes, at the moment when the launch's last rank hangs."""
    with simulation(0, 3) as world, mock.patch.object(startup_checks, "explained", probe_the_network):
        spec = JobSpec("job", "master", 3, LIMITS, tuple(machine.address for machine in world.machines))
        launch = Launch(world, spec, world.machines, 0.2, workers=2)
        world.signalled = world.signalled_for_stacks = mock.Mock()
        world.timeline.run(0.1 if fault == "startup" else 5)
        launch.processes[-1].hung = True
        if fault == "node_lost":
            launch.processes[-1].machine.freeze()
        yield world, launch


def verdicts(world, launch):
    jobs = [machine.daemon.jobs[launch.spec] for machine in world.machines]
    return [attempt.verdict for job in jobs for attempt in job.state.attempts.history if attempt.verdict]


def pause(process):
    daemon = process.machine.daemon
    job = daemon.jobs[process.launch.spec]
    job.gossip.start_directive(PAUSE, 3600, daemon.loop.time())
    job.gossip.outbox.clear()  # The datagrams that announce the pause are lost.


def go_on(process):
    for rank in process.launch.processes:
        rank.hung, rank.pauses = False, rank.pauses + 1


def enter_phase(process):
    process.phase, process.phase_changes = Phase("save", 600), 1


def enter_debugger(process):
    process.debugger = True


def start_again(process):
    old = process.launch
    for rank in old.processes:
        rank.end(0)
    Launch(process.machine.daemon._world, old.spec, old.machines, 0.2, workers=2)


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize(
    ("fault", "early_s", "recover"),
    [
        *(("hang", 0.04, recover) for recover in (pause, go_on, enter_phase, enter_debugger, start_again)),
        *(("startup", PROBES_S / 2, recover) for recover in (pause, go_on, enter_phase, enter_debugger, start_again)),
        *(("node_lost", 0.5, recover) for recover in (pause, enter_phase, enter_debugger)),
    ],
)
def test_a_recovery_just_before_the_verdict_prevents_it_and_no_process_is_signalled(fault, early_s, recover, node):
    with stalled(fault) as (world, launch):
        assert world.timeline.run(30, lambda: verdicts(world, launch))
        assert verdicts(world, launch)[0].finding.kind == fault
        verdict_at = world.timeline.now
    with stalled(fault) as (world, launch):
        world.timeline.run(verdict_at - early_s - world.timeline.now)
        recover(launch.processes[node])
        world.timeline.run(early_s + 2)
        assert (verdicts(world, launch), world.signalled.call_count) == ([], 0)


def test_a_job_that_recovered_is_still_watched():
    with stalled("startup") as (world, launch):
        world.timeline.run(LIMITS.startup + PROBES_S / 2)
        go_on(launch.processes[0])
        world.timeline.run(PROBES_S)
        launch.processes[1].end(-9)
        assert world.timeline.run(1, lambda: not launch.living())
        assert verdicts(world, launch)[0].finding.headline.startswith("rank 1 ")


@pytest.mark.parametrize("fault", ["hang", "startup"])
def test_every_node_records_the_stacks_that_the_signal_gave_though_it_woke_the_culprit(fault):
    with stalled(fault) as (world, launch):
        launch.processes[-1].stopped = True
        assert world.timeline.run(30, lambda: not launch.living())
        for machine in world.machines:
            (incident,) = (stored for stored in machine.daemon.incidents.values() if stored.action == "killed")
            notes = "\n".join(incident.notes)
            assert (incident.kind, [culprit.rank for culprit in incident.culprits]) == (fault, [2])
            assert "rank 2 is stopped in data.py:88" in notes and "its child processes" in notes
            assert ("n1 cannot reach n2" in notes) == incident.advice.startswith("Fix it. ") == (fault == "startup")
