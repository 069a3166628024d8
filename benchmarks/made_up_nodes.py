"""Stands in for all but the first node of a large job, for holds.py. Usage: made_up_nodes.py PORT KEY RANKS FAULT

It answers one real daemon's gossip and roll calls on loopback, with made-up reports. Its ranks train until the file
FAULT exists, and from then on wait for the first node's.
"""

import asyncio
import gc
import itertools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.live_views import large_view, node_of
from msgspec import Raw, msgpack
from msgspec.structs import replace

from watchdog.core.limits import Limits
from watchdog.core.mesh import packets, wire
from watchdog.core.view import NodeReport
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.config.keys import load_keys
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.net import mesh_transport

NODES_PER_PACK = 28  # As many as a real relay would pack.


class Nodes:
    """Members of eight ranks each, all at one address. Their ids sort last, so the real daemon makes the roll calls."""

    def __init__(self, mesh, size, fault):
        self._mesh, self._fault, self._seq, self._stalled_at = mesh, fault, itertools.count(1), None
        self._moving, self._stalled = large_view(size, hung=None), large_view(size, hung=0)
        self._hardware = {node: Raw(msgpack.encode(parts)) for node, parts in self._moving.hardware.items()}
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
        if isinstance(request, wire.Relay):
            ids = request.members
            groups = (ids[start : start + NODES_PER_PACK] for start in range(0, len(ids), NODES_PER_PACK))
            return wire.RelayReply(tuple(self._pack(request.request, group) for group in groups), is_last=True)
        return self._answer(request, request.to)

    def _pack(self, request, member_ids):
        answers = [Raw(msgpack.encode(self._answer(request, member_id))) for member_id in member_ids]
        return wire.PackedAnswers(member_ids, packets.pack(answers))

    def _answer(self, request, member_id):
        if isinstance(request, wire.RollCall) and request.timing is None:
            return self._report(self._members[member_id])
        return True if isinstance(request, wire.AnnounceWarnings) else None

    def _report(self, member):
        if self._stalled_at is None and self._fault.exists():
            self._stalled_at = float(self._fault.read_text())
        ((first, last),) = member.ranks
        ranks = self._moving.among(range(first, last + 1))
        if self._stalled_at is not None:
            ages = dict.fromkeys(("quiet_s", "beat_age_s", "synced_age_s"), time.monotonic() - self._stalled_at)
            ranks = [replace(rank, step_s=0.1, **ages) for rank in self._stalled.among(range(first, last + 1))]
        shortest = Limits(stall=1)  # A job gets the longest timeouts of any node.
        return NodeReport(member.node, shortest, tuple(ranks), hardware=self._hardware[member.node])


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
