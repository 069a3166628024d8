"""Measures at which moments the loss of a daemon ends a healthy job, around the start of its rank's evaluation."""

from simulator.scale import Cluster
from simulator.world import simulation
from watchdog.core.limits import Limits

LOSSES = {
    "killed": lambda world, machine: machine.kill_daemon(),
    "frozen": lambda world, machine: machine.daemon.loop.freeze(),
    "cut off": lambda world, machine: world.cut([machine]),
}


def is_ended(loss, step_s, offset_s, nodes=2, packet_loss=0):
    """Return whether the job is ended, if the daemon is lost `offset_s` after its own rank begins to evaluate."""
    with simulation(0, nodes, loss=packet_loss) as world:
        cluster, machine = Cluster(world), world.machines[0]
        cluster.form(step_s)
        launch = cluster.launch
        world.signalled = lambda process: None  # An ending is counted, and does not stop the simulation.
        assert cluster.wait(10 * step_s, lambda: launch.steps >= 6)
        pause_in_s = launch.stepped_at + (3 + 5 // step_s) * step_s + 0.001 - world.timeline.now
        world.timeline.after(pause_in_s, setattr, machine.processes[0], "working", True)
        world.timeline.after(pause_in_s + offset_s, LOSSES[loss], world, machine)
        cluster.wait(pause_in_s + 2 * step_s + 2 * Limits().node_lost)
        return len(launch.living()) < len(launch.processes)


def harmful_offsets(loss, step_s, samples=41):
    reach_s = 2 * step_s + 1.6
    offsets = [reach_s * (2 * index / (samples - 1) - 1) for index in range(samples)]
    return [offset_s for offset_s in offsets if is_ended(loss, step_s, offset_s)]


def main():
    for loss in LOSSES:
        for step_s in (0.2, 2, 10):
            offsets = harmful_offsets(loss, step_s)
            window = f"from {offsets[0]:+.1f} to {offsets[-1]:+.1f} s" if offsets else "never"
            print(f"daemon {loss}, steps of {step_s} s: the job is ended {window}", flush=True)


if __name__ == "__main__":
    main()
