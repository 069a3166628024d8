"""A job whose mesh has formed already, so that 12,500 nodes fit into one process and a few minutes.

Every node runs the real code for whatever is measured. What is left out costs each node the same in any job, or would
need a member table of its own: forming the mesh, ticks other than gossip's, and the kill that follows a verdict.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import MutableMapping
from unittest import mock

from msgspec.structs import replace

from simulator.scale import Cluster
from simulator.training import Launch
from watchdog.core.mesh.failure_detector import PROBE_INTERVAL_S
from watchdog.core.mesh.members import Members
from watchdog.daemon.control import job_controller
from watchdog.daemon.control.tick_interval import TICK_S

_PROBE_LIST = 600  # The start of each node's shuffled list of members, which lasts it for three minutes.


class SharedTable(MutableMapping):
    """One node's `Members.by_id`. It holds only the entries that differ from those that all nodes began with."""

    def __init__(self, shared, own_id):
        self._shared, self._own_id, self._changed = shared, own_id, {}

    def get(self, key, default=None):
        return default if key == self._own_id else self._changed.get(key) or self._shared.get(key, default)

    def __getitem__(self, key):
        if (member := self.get(key)) is None:
            raise KeyError(key)
        return member

    def __contains__(self, key):
        return key != self._own_id and key in self._shared

    def __setitem__(self, key, member):
        assert key in self, "no node can join a formed mesh"
        self._changed[key] = member

    def __delitem__(self, key):
        raise AssertionError("no node of a formed mesh can be forgotten")

    def __iter__(self):
        return (key for key in self._shared if key != self._own_id)

    def __len__(self):
        return len(self._shared) - 1


class NoEnding:
    """Stands in for `Ending`, which lists all the job's nodes on each of them."""

    observed, before_kill = False, None

    def __init__(self, job, attempt, view):
        self.verdict = attempt.verdict

    def revise(self):
        pass


class FormedCluster(Cluster):
    """A `Cluster` whose nodes gossip only while gossip is measured, and read their ranks only when they are asked."""

    def __init__(self, world):
        super().__init__(world)
        self.spec = dataclasses.replace(self.spec, seeds=())
        self._round = 0  # Rises when gossip stops, which ends the ticks that are under way.

    def form(self, step_s=1):
        daemons = [machine.daemon for machine in self.world.machines]
        for running in (False, True):  # A daemon that is not running plans no further tick.
            for daemon in daemons:
                daemon.running = running
            self.wait(2 * TICK_S)
        self.launch = Launch(self.world, self.spec, self.world.machines, step_s, stagger_s=TICK_S)
        self.wait(2 * TICK_S)
        self._share_tables()
        for _ in range(3):
            self.wait(step_s)
            self.sample()
        return math.nan

    def _share_tables(self):
        jobs = sorted(zip(self.jobs, self.world.machines, strict=True), key=lambda pair: pair[0].state.member_id)
        entries = {job.state.member_id: replace(job.state.members.me, address=one.address) for job, one in jobs}
        member_ids, attempt_id = list(entries), jobs[0][0].current.id
        first = Members(entries[member_ids[0]])
        for member_id in member_ids[1:]:
            first.merge(entries[member_id], 0, broadcast=False)
        for position, (job, _) in enumerate(jobs):
            members, detector = job.state.members, job.gossip.detector
            for total in ("buckets", "digest", "rank_count", "nodes_with_ranks", "running"):
                setattr(members, total, copy.copy(getattr(first, total)))
            members.by_id, members.position = SharedTable(entries, members.me.id), position
            drawn = self.world.rng.sample(member_ids, min(len(jobs), _PROBE_LIST))
            detector._probe_list, detector._size_at_shuffle = [key for key in drawn if key != members.me.id], len(jobs)
            job.state.attempts.add_random_id(job.current, attempt_id.random_id)
            job.current.id, job.slack_s = attempt_id, math.inf

    def sample(self):
        for machine, job in zip(self.world.machines, self.jobs, strict=True):
            machine.daemon.loop.call_soon(job.update)
        self.wait(0.001)

    @contextlib.contextmanager
    def gossiping(self):
        def tick(job, loop, round_):
            if round_ == self._round:
                job.gossip.tick(loop.time())
                job.send_gossip()
                # A tick in between would do nothing, unless the probe has had no answer.
                loop.call_later(TICK_S if self.network.loss else PROBE_INTERVAL_S, tick, job, loop, round_)

        for machine, job in zip(self.world.machines, self.jobs, strict=True):
            loop = machine.daemon.loop
            job.gossip._ticked_at = loop.time()  # Or else it would take the break for a freeze.
            loop.call_later(self.world.rng.uniform(0, PROBE_INTERVAL_S), tick, job, loop, self._round)
        self.wait(PROBE_INTERVAL_S)
        yield
        self._round += 1
        self.wait(0.01)

    def crash(self):
        with mock.patch.object(job_controller, "Ending", NoEnding):
            return super().crash()
