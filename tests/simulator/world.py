"""Everything in one simulation, and the safety check."""

import contextlib
import logging
import random
from unittest import mock

from simulator import machines
from simulator.loops import Timeline
from simulator.network import Network


class World:
    """The machines, network and clock of one simulation. It fails if a healthy launch's process is signalled."""

    def __init__(self, seed, size, **network):
        self.rng, self.timeline = random.Random(seed), Timeline()
        self.network = Network(self.timeline, self.rng, **network)
        self.daemons, self.story = [], []
        self._has_failed = False
        self.machines = [machines.Machine(number, self) for number in range(size)]

    def log(self, text):
        self.story.append(f"{self.timeline.now:7.2f}  {text}")

    def condemned(self, process, verdict):
        why = f"{verdict.attempt} {verdict.finding.kind.value}, {verdict.finding.headline}"
        self.log(f"{process.machine.name} ends rank {process.slot}: {why}")

    def recorded(self, incident):
        """Called for each incident that a daemon stores. A story may replace it."""

    def signalled(self, process):
        if not process.launch.broken:
            self.fail(AssertionError("safety: a process of a healthy launch was signalled"))
        if process.is_bystander:
            self.fail(AssertionError(f"safety: the bystander {process.command} was signalled"))

    def signalled_for_stacks(self, process):
        self.log(f"{process.machine.name} signals rank {process.slot} for its stacks")
        if not process.launch.broken:
            self.fail(AssertionError("safety: a process of a healthy launch was signalled for its stacks"))

    def fail(self, error):
        """Raise the error from the timeline, because a daemon would only log it and go on."""

        def throw():
            if not self._has_failed:
                self._has_failed = True
                raise error

        self.timeline.after(0, throw)

    def describe(self):
        for machine in self.machines:
            for job in machine.daemon.jobs.values() if machine.daemon else ():
                doubts = {member.node: member.state.name for member in job.state.members.by_id.values() if member.state}
                yield f"{machine.name}, {job.key.host}: doubts {doubts}"
                for attempt in job.state.attempts.history:
                    assignments = {
                        rank: ("alive" if assignment.alive else "") + (" carried" if assignment.origin else "")
                        for rank, assignment in attempt.assignments.items()
                    }
                    yield f"    {attempt.id} {assignments} {attempt.verdict and attempt.verdict.finding.headline}"

    def cut(self, side, one_way=False):
        """Cut these machines off from the others, and return a function that undoes the cut."""
        inside = {machine.address for machine in side}
        outside = self.network.machines.keys() - inside
        cuts = [(inside, outside), (outside, inside)]
        cuts = [self.rng.choice(cuts)] if one_way else cuts
        self.network.cuts += cuts
        return lambda: [self.network.cuts.remove(cut) for cut in cuts]

    def close(self):
        for machine in self.machines:
            machine.kill_daemon()
        self.network.cuts = [(self.network.machines.keys(),) * 2]
        while any([daemon.loop.cancel_all() for daemon in self.daemons]):  # noqa: C419
            self.timeline.run(0.02)


async def _unexplained(job, finding):
    return finding


@contextlib.contextmanager
def simulation(seed, size, **network):
    logging.disable(logging.ERROR)  # A task's error is raised instead.
    connections = mock.patch("watchdog.daemon.ranks.peer_ranks.connections", machines.connections)
    no_doctor = mock.patch("watchdog.daemon.job.startup_checks.explained", _unexplained)
    with connections, no_doctor:
        world = World(seed, size, **network)
        try:
            yield world
            errors = [error for daemon in world.daemons for error in daemon.loop.errors]
            assert not errors, f"a daemon had an internal error:\n{errors[0]}\nseed {seed}"
        finally:
            world.close()
            logging.disable(logging.NOTSET)
