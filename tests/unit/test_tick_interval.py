"""When the daemon may tick slowly."""

import pytest
from simulator.scale import Cluster
from simulator.world import simulation

from watchdog.core.limits import Limits


def slack_s(world, cluster):
    return world.machines[0].daemon.jobs[cluster.spec].slack_s


@pytest.mark.parametrize("fault", ["a hang", "a silent node"])
def test_a_calm_job_gets_slow_ticks_until_something_goes_wrong(fault):
    with simulation(0, 2) as world:
        cluster = Cluster(world)
        cluster.form(step_s=0.1)
        assert slack_s(world, cluster) > 0
        assert world.machines[0].daemon.jobs[cluster.spec].judge_loop.own_freezes.longest_s == 0
        if fault == "a hang":
            cluster.launch.processes[-1].hung = True
        else:
            world.machines[1].kill_daemon()
        assert cluster.seconds_until(lambda: slack_s(world, cluster) == 0, 10) < 1


def test_a_short_timeout_keeps_the_ticks_quick():
    with simulation(0, 2) as world:
        cluster = Cluster(world, Limits(stall=4))
        cluster.form(step_s=0.1)
        assert not cluster.wait(5, lambda: slack_s(world, cluster))
