"""Stands in for all but the first node of a large job, for holds.py. Usage: made_up_nodes.py PORT KEY RANKS FAULT

It answers one real daemon's gossip, surveys and roll calls on loopback, with made-up reports. Its ranks train until
the file FAULT exists, and from then on wait for the first node's.
"""

import asyncio
import functools
import gc
import itertools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.live_views import large_view, node_of
from msgspec import Raw, msgpack

from watchdog.core.limits import Limits
from watchdog.core.mesh import packets, summaries, wire
from watchdog.core.view import NodeReport
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.config.keys import load_keys
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.net import mesh_transport

NODES_PER_PACK = 28  # As many as a real relay would pack.


class Nodes:
    """Members of eight ranks each, all at one address. Their ids sort last, so the real daemon makes the roll calls."""

    def __init__(self, mesh, size, fault):
        self._mesh, self._fault, self._seq = mesh, fault, itertools.count(1)
        self._views = {False: large_view(size, hung=None), True: large_view(size, hung=0)}  # By whether it is stalled.
        self._reports = functools.cache(self._pack_reports)  # One process could not pack for every relay in time.
        self._summary = functools.cache(self._summarise)
        members = (
            wire.Member(
                f"ffffffffff{first:06x}",
                1,
                node_of(first),
                ((first, first + 7),),
                True,
                address=mesh.address,
                relays=True,
            )
            for first in range(8, size, 8)
        )
        self._members, self._has_sent_members = {member.id: member for member in members}, False

    def on_gossip(self, message, address):
        if message.wants_answer:
            sender = self._members.get(message.to) or next(iter(self._members.values()))
            digest = message.digest if self._has_sent_members else 0
            same = {name: getattr(message, name) for name in ("beats", "trained", "advanced", "verdict_tag", "hosts")}
            header = message.job, sender, message.sender.id, next(self._seq), time.monotonic(), message.attempt
            self._mesh.send(address, wire.Gossip(*header, message.age_s, digest=digest, echo=message.sent, **same))

    async def on_request(self, request):
        if isinstance(request, wire.FetchMembers):
            self._has_sent_members = True
            return tuple(self._members.values())
        if isinstance(request, wire.Survey):
            return self._summary(request.first or request.to, request.last or request.to, self._fault.exists())
        if isinstance(request, wire.Relay):
            ids = request.members
            groups = (ids[start : start + NODES_PER_PACK] for start in range(0, len(ids), NODES_PER_PACK))
            return wire.RelayReply(tuple(self._pack(request.request, group) for group in groups), is_last=True)
        return self._report(request.to, self._fault.exists()) if _wants_report(request) else _answer(request)

    def _pack(self, request, member_ids):
        if not _wants_report(request):
            return wire.PackedAnswers(
                member_ids, packets.pack([Raw(msgpack.encode(_answer(request)))] * len(member_ids))
            )
        return self._reports(member_ids)[self._fault.exists()]

    def _pack_reports(self, member_ids):
        """Return the members' reports, packed: while the job trains, and once it is stalled."""
        reports = ([Raw(msgpack.encode(self._report(key, stalled))) for key in member_ids] for stalled in (False, True))
        return [wire.PackedAnswers(member_ids, packets.pack(each)) for each in reports]

    def _summarise(self, first, last, is_stalled):
        reports = (self._report(key, is_stalled) for key in self._members if first <= key <= last)
        return summaries.merge([summaries.summarise(report) for report in reports])

    def _report(self, member_id, is_stalled):
        member, view = self._members[member_id], self._views[is_stalled]
        ((first, last),) = member.ranks
        ranks = tuple(view.among(range(first, last + 1)))
        shortest = Limits(stall=1)  # A job gets the longest timeouts of any node.
        return NodeReport(member.node, shortest, ranks, hardware=view.hardware[member.node])


def _wants_report(request):
    return isinstance(request, wire.RollCall) and request.timing is None


def _answer(request):
    return True if isinstance(request, wire.AnnounceWarnings) else None


async def serve(port, key_file, size, fault):
    mesh_transport.MAX_SERVED = int(size)
    keys = load_keys(Settings(key_file=key_file))
    mesh = mesh_transport.MeshTransport(("127.0.0.1", int(port)), keys, True, SetupProblems())
    nodes = Nodes(mesh, int(size), Path(fault))
    mesh.on_gossip = nodes.on_gossip
    await mesh.start(nodes.on_request)
    print("ready", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    gc.disable()  # Its pauses would make every node late at once.
    asyncio.run(serve(*sys.argv[1:]))
