"""What counts as time lost to stalls: the production jobs of two nodes in the simulator."""

import contextlib
from types import SimpleNamespace

import pytest
from simulator.training import JobSpec, Launch
from simulator.world import simulation

from watchdog.core.limits import Limits
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.progress.step_time import StepTime
from watchdog.core.samples import Error, Phase
from watchdog.daemon.metrics.stall_time import StallTime

STALL_S = 40


class Cluster:
    """Four ranks on two nodes. The last is the one that misbehaves."""

    def __init__(self, world, step_s, gpu_of, sure, observe):
        self._world, self._gpu_of, self._sure, self._observe = world, gpu_of, sure, observe
        self.losses = {machine.daemon: StallTime() for machine in world.machines}
        spec = JobSpec("job", "master", 4, Limits(stall=STALL_S), (world.machines[0].address,))
        self.launch = Launch(world, spec, world.machines, step_s)
        self._tick()
        self.wait(5 * step_s + 2)
        self.last = next(process for process in self.launch.processes if process.slot == 3)

    def _tick(self):
        for daemon, losses in self.losses.items():
            for rank in daemon.ranks.values():
                rank.gpus = SimpleNamespace(uuids=(), sure=self._sure, used={self._gpu_of(rank.assignment.rank)})
                rank.is_only_observed = self._observe
            for job in daemon.jobs.values():
                job.update_settings()
            before = losses.total.gpu_s
            losses.tend(daemon.jobs.values(), daemon.loop.time())
            assert losses.total.gpu_s >= before
        self._world.timeline.after(0.1, self._tick)

    def wait(self, seconds):
        self._world.timeline.run(seconds)

    def hold_up(self, seconds, **how):
        for name, value in how.items():
            setattr(self.last, name, value)
        self.last.phase_changes += "phase" in how
        self.wait(seconds)
        self.last.hung, self.last.working, self.last.phase = False, False, None

    @property
    def gpu_s(self):
        return [losses.total.gpu_s for losses in self.losses.values()]

    @property
    def kinds(self):
        return {incident.kind for daemon in self.losses for incident in daemon.incidents.values()}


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
    cluster.hold_up(20, hung=True)
    assert cluster.gpu_s == each_node(2 * 20)
    cluster.hold_up(150, hung=True)
    assert cluster.kinds == {"stall", "hang"}
    assert cluster.gpu_s == each_node(2 * STALL_S)
    assert [losses.jobs for losses in cluster.losses.values()] == [{}, {}]


def test_an_idle_pause_that_passes_counts_and_the_training_after_it_does_not(start):
    cluster = start()
    cluster.hold_up(25, hung=True)
    cluster.wait(15)
    assert cluster.gpu_s == each_node(2 * 25)
    assert [
        account.loss.gpu_s for losses in cluster.losses.values() for account in losses.jobs.values()
    ] == cluster.gpu_s


@pytest.mark.parametrize(
    ("how", "seconds"), [({"working": True}, 45), ({"phase": Phase("save", 30)}, 25)], ids=["evaluation", "phase"]
)
def test_work_and_phases_cost_nothing_on_any_node_although_they_are_warned_of(start, how, seconds):
    cluster = start()
    cluster.hold_up(seconds, **how)
    cluster.wait(5)
    assert (cluster.kinds, cluster.gpu_s) == ({"stall"}, [0, 0])


def test_an_operators_pause_stops_the_count(start):
    cluster = start()
    cluster.hold_up(15, hung=True)
    for daemon in cluster.losses:
        for job in daemon.jobs.values():
            job.gossip.give(PAUSE, 60, daemon.loop.time())
    cluster.hold_up(20, hung=True)
    assert cluster.gpu_s == each_node(2 * 15)


def test_long_steps_cost_nothing_although_they_look_idle_and_are_warned_of(start):
    cluster = start(step_s=25)
    assert (cluster.kinds, cluster.gpu_s) == ({"stall"}, [0, 0])


def test_work_that_begins_after_the_warning_counts_for_no_longer_than_the_stall_timeout(start):
    cluster = start()
    cluster.hold_up(20, hung=True)
    cluster.hold_up(35, working=True)
    assert cluster.gpu_s == each_node(2 * STALL_S)


def test_a_phase_that_never_ends_counts_whole_once_it_is_a_hang(start):
    cluster = start()
    cluster.launch.broken = True
    cluster.hold_up(40, phase=Phase("save", 30))
    assert cluster.gpu_s == each_node(2 * 30)


def test_a_crash_is_no_stall(start):
    cluster = start()
    cluster.launch.broken, cluster.last.error = True, Error("ValueError")
    cluster.last.machine.notice(cluster.last)
    cluster.wait(10)
    assert (cluster.kinds, cluster.gpu_s) == ({"crash"}, [0, 0])


def test_a_hang_that_is_only_observed_counts_until_the_job_moves_again(start):
    cluster = start(observe=True)
    cluster.hold_up(55, hung=True)
    cluster.wait(15)
    assert "hang" in cluster.kinds
    assert cluster.gpu_s == each_node(2 * 55)


@pytest.mark.parametrize(
    ("options", "gpus"), [({"gpu_of": lambda slot: "shared"}, 1), ({"sure": False}, 0)], ids=["shared", "presumed"]
)
def test_a_shared_gpu_counts_once_and_a_presumed_one_not_at_all(start, options, gpus):
    cluster = start(**options)
    cluster.hold_up(20, hung=True)
    assert cluster.gpu_s == each_node(gpus * 20)
    assert [losses.total.rank_s for losses in cluster.losses.values()] == each_node(2 * 20)


@pytest.mark.parametrize("step_s", [0.004, 0.25, 45])
def test_the_step_time_is_right_for_steps_shorter_and_longer_than_a_tick(step_s):
    pace, beats = StepTime(), 0
    for tenth in range(1500):
        if (count := 1000 + int(tenth / 10 / step_s)) != beats:
            beats, beat_at = count, tenth / 10
        pace.note(beats, beat_at)
    assert pace.step_s == pytest.approx(step_s, rel=0.06)
