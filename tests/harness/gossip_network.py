"""The gossip of several nodes about one job, over a simulated network."""

import random
from collections import Counter

from watchdog.core.mesh import packets, wire
from watchdog.core.mesh.attempts import Assignment
from watchdog.core.mesh.gossip import JobGossip
from watchdog.core.mesh.job_state import JobState
from watchdog.core.verdicts import Cause, Culprit, Finding, Kind

KEYS = [b"k" * 32]


def crash(rank, cause=Cause.EXCEPTION):
    return Finding(Kind.CRASH, "it crashed", (Culprit(rank, "n"),), cause=cause)


class Network:
    """Nodes by name, on one fake clock. Nothing reaches or leaves a node in `cut`, or crosses the pair `bad_link`."""

    def __init__(self, size, seed=0, loss=0.0):
        self.size, self.loss, self.rng, self.now = size, loss, random.Random(seed), 100.0
        self.nodes, self.sent, self.cut = {}, [], set()
        self.refused, self.bad_link = Counter(), None

    def start(self, name, rank, age=1):
        """Register a process for a rank, `age` seconds after its start, and create the node if it is new."""
        if name not in self.nodes:
            state = JobState(self.size, str(name), random.Random(self.rng.random()))
            self.nodes[name] = JobGossip("job", state, self.now)
            self.nodes[name].seeds = [("host", 0)]
        assignment = Assignment(rank, self.now - age)
        assert self.nodes[name].state.assign(assignment, self.now)
        self.nodes[name].contact_peers_soon(self.now)
        return assignment

    def start_all(self):
        return [self.start(rank, rank) for rank in range(self.size)]

    def end(self, name, assignment):
        self.nodes[name].state.attempts.record_exit(assignment, self.now)

    def issue(self, name, finding):
        self.nodes[name].issue(finding, self.nodes[name].state.attempts.current, self.now)

    def deliver(self, source, target, packet):
        if target in self.nodes and not {source, target} & self.cut and {source, target} != self.bad_link:
            try:
                self.nodes[target].receive(packets.unseal(packet, wire.Gossip, KEYS), ("host", source), self.now)
            except wire.Refused as refusal:
                self.refused[str(refusal)] += 1

    def run(self, seconds):
        for _ in range(int(seconds * 50)):
            self.now += 0.02
            for name, node in self.nodes.items():
                node.tick(self.now)
                outbox, node.outbox = node.outbox, []
                for (_, target), message in outbox:
                    self.sent.append((name, target, packets.seal(message, KEYS)))
                    assert len(self.sent[-1][2]) <= packets.MAX_DATAGRAM
                    if self.rng.random() >= self.loss:
                        self.deliver(*self.sent[-1])

    def verdicts(self):
        return {node.state.attempts.current.verdict for node in self.nodes.values()}


def formed(size):
    """Return a network whose nodes have one rank each, and have all joined."""
    network = Network(size)
    network.start_all()
    network.run(5)
    return network
