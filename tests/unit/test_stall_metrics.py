"""Stall time in whole scenarios: the daemon's real job controllers on two simulated nodes."""

import contextlib
from types import SimpleNamespace

import pytest
from simulator.training import JobSpec, Launch
from simulator.world import simulation

from watchdog.core.limits import Limits
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.samples import Error, Phase
from watchdog.daemon.metrics.stall_time import StallTime

STALL_S = 40


class Cluster:
    """Four ranks on two nodes. The last is the one that misbehaves."""

    def __init__(self, world, step_s, gpu_of, sure, observe):
        self._world, self._gpu_of, self._sure, self._observe = world, gpu_of, sure, observe
        self.stall_times = {machine.daemon: StallTime() for machine in world.machines}
        spec = JobSpec("job", "master", 4, Limits(stall=STALL_S), (world.machines[0].address,))
        self.launch = Launch(world, spec, world.machines, step_s)
        self._tick()
        self.wait(5 * step_s + 2)
        self.last = next(process for process in self.launch.processes if process.slot == 3)

    def _tick(self):
        for daemon, stall_time in self.stall_times.items():
            for rank in daemon.ranks.values():
                rank.gpus = SimpleNamespace(uuids=(), sure=self._sure, used={self._gpu_of(rank.assignment.rank)})
                rank.is_only_observed = self._observe
            for job in daemon.jobs.values():
                job.update_settings()
            before = stall_time.node.total.gpu_s
            stall_time.update(daemon.jobs.values(), daemon.loop.time())
            assert stall_time.node.total.gpu_s >= before
        self._world.timeline.after(0.1, self._tick)

    def wait(self, seconds):
        self._world.timeline.run(seconds)

    def block_last_rank(self, seconds, **how):
        for name, value in how.items():
            setattr(self.last, name, value)
        self.last.phase_changes += "phase" in how
        self.wait(seconds)
        self.last.hung, self.last.working, self.last.phase = False, False, None

    @property
    def gpu_s(self):
        return [stall_time.node.total.gpu_s for stall_time in self.stall_times.values()]

    @property
    def kinds(self):
        return {incident.kind for daemon in self.stall_times for incident in daemon.incidents.values()}


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(step_s=0.3, gpu_of=str, sure=True, observe=False):
            return Cluster(stack.enter_context(simulation(1, 2)), step_s, gpu_of, sure, observe)

        yield start


def each_node(seconds):
    return pytest.approx([seconds] * 2, abs=3)


def test_a_hang_counts_from_the_last_progress_until_the_ranks_are_gone_and_outlives_its_job(start):
    cluster = start()
    cluster.launch.broken = True
    cluster.block_last_rank(20, hung=True)
    assert cluster.gpu_s == each_node(2 * 20)
    cluster.block_last_rank(150, hung=True)
    assert cluster.kinds == {"stall", "hang"}
    assert cluster.gpu_s == each_node(2 * STALL_S)
    assert [stall_time.jobs for stall_time in cluster.stall_times.values()] == [{}, {}]


def test_an_idle_pause_that_passes_counts_and_the_training_after_it_does_not(start):
    cluster = start()
    cluster.block_last_rank(25, hung=True)
    cluster.wait(15)
    assert cluster.gpu_s == each_node(2 * 25)
    accounts = [account for stall_time in cluster.stall_times.values() for account in stall_time.jobs.values()]
    assert [account.total.gpu_s for account in accounts] == cluster.gpu_s


@pytest.mark.parametrize(
    ("how", "seconds"), [({"working": True}, 45), ({"phase": Phase("save", 30)}, 25)], ids=["evaluation", "phase"]
)
def test_work_and_phases_cost_nothing_on_any_node_although_they_are_warned_of(start, how, seconds):
    cluster = start()
    cluster.block_last_rank(seconds, **how)
    cluster.wait(5)
    assert (cluster.kinds, cluster.gpu_s) == ({"stall"}, [0, 0])


def test_an_operators_pause_stops_the_count(start):
    cluster = start()
    cluster.block_last_rank(15, hung=True)
    for daemon in cluster.stall_times:
        for job in daemon.jobs.values():
            job.gossip.start_directive(PAUSE, 60, daemon.loop.time())
    cluster.block_last_rank(20, hung=True)
    assert cluster.gpu_s == each_node(2 * 15)


def test_long_steps_cost_nothing_although_they_look_idle_and_are_warned_of(start):
    cluster = start(step_s=25)
    assert (cluster.kinds, cluster.gpu_s) == ({"stall"}, [0, 0])


def test_work_that_begins_after_the_warning_counts_for_no_longer_than_the_stall_timeout(start):
    cluster = start()
    cluster.block_last_rank(20, hung=True)
    cluster.block_last_rank(35, working=True)
    assert cluster.gpu_s == each_node(2 * STALL_S)


def test_a_phase_that_never_ends_counts_in_full_once_it_is_a_hang(start):
    cluster = start()
    cluster.launch.broken = True
    cluster.block_last_rank(40, phase=Phase("save", 30))
    assert cluster.gpu_s == each_node(2 * 30)


def test_a_crash_is_no_stall(start):
    cluster = start()
    cluster.launch.broken, cluster.last.error = True, Error("ValueError")
    cluster.last.machine.notice(cluster.last)
    cluster.wait(10)
    assert (cluster.kinds, cluster.gpu_s) == ({"crash"}, [0, 0])


def test_a_hang_that_is_only_observed_counts_until_the_job_moves_again(start):
    cluster = start(observe=True)
    cluster.block_last_rank(55, hung=True)
    cluster.wait(15)
    assert "hang" in cluster.kinds
    assert cluster.gpu_s == each_node(2 * 55)


@pytest.mark.parametrize(
    ("options", "gpus"), [({"gpu_of": lambda slot: "shared"}, 1), ({"sure": False}, 0)], ids=["shared", "presumed"]
)
def test_a_shared_gpu_counts_once_and_a_presumed_one_not_at_all(start, options, gpus):
    cluster = start(**options)
    cluster.block_last_rank(20, hung=True)
    assert cluster.gpu_s == each_node(gpus * 20)
    assert [stall_time.node.total.rank_s for stall_time in cluster.stall_times.values()] == each_node(2 * 20)
