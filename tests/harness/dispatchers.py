"""Alert dispatchers on real mesh sockets and a real HTTP server, in one process and with short waits."""

import asyncio
import functools
import time

import pytest
from msgspec.structs import replace

from harness.processes import free_port
from harness.receivers import TOKEN, Receiver
from watchdog.core.incident import Incident
from watchdog.core.mesh import sender_lease
from watchdog.core.mesh.members import SenderOrder
from watchdog.daemon.alerts import dispatcher, outbox
from watchdog.daemon.alerts.dispatcher import Dispatcher
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import until
from watchdog.daemon.config.settings import load_settings
from watchdog.daemon.net.mesh_transport import MeshTransport


@pytest.fixture(name="receiver")
def receiver_with_short_waits(monkeypatch, caplog):
    """Yield a webhook receiver. Afterwards, check that the log has no URL token and no internal error."""
    for module, name, seconds in [
        (dispatcher, "SETTLE_S", 0.05),
        (dispatcher, "REFRESH_S", 0.3),
        (sender_lease, "LEASE_S", 0.3),
        (sender_lease, "_STAGGER_S", 0.05),
        (outbox, "_FIRST_RETRY_S", 0.05),
    ]:
        monkeypatch.setattr(module, name, seconds)
    caplog.set_level("INFO")
    with Receiver() as started:
        yield started
    log = "\n".join(caplog.handler.format(record) for record in caplog.get_records("call"))
    assert TOKEN not in log
    assert "internal error" not in log, log


def on_a_loop(test):
    """Decorate an async test so that it runs in a new event loop."""
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def incident(number=1, **fields):
    defaults = {"job": "j", "kind": "hang", "action": "killed", "severity": "info", "summary": "s", "time": time.time()}
    return Incident(format=1, id=f"{number:010x}", **defaults | fields)


def warning(number=1, **fields):
    return incident(number, **{"kind": "stall", "action": "warned", "severity": "warning"} | fields)


class Node:
    """One daemon's dispatcher and mesh. `nodes` is the list of all nodes, in their order as senders."""

    def __init__(self, folder, name, nodes=()):
        self.name, self.folder, self.history, self._nodes = name, folder, {}, nodes
        self.mesh = MeshTransport(("127.0.0.1", free_port()), [b"k" * 16], True, SetupProblems())
        self.dispatcher = Dispatcher(str(folder / name), self.mesh, lambda: list(self.history.values()))

    async def start(self, config):
        await self.mesh.start(self.dispatcher.election.serve)
        self.configure(config)
        return self

    def configure(self, config):
        (self.folder / "config").write_text(config)
        settings = load_settings({"config": str(self.folder / "config")}, {})
        self.dispatcher.configure((*settings.webhooks, *settings.commands))

    def dispatch(self, incident, position=None):
        others = tuple(node.mesh.address for node in self._nodes if node is not self)
        if position is None:
            position = self._nodes.index(self) if others else 0
        self.history[incident.id] = incident = replace(incident, node=self.name)
        self.dispatcher.dispatch(incident, lambda: SenderOrder(position, others))

    def count(self, outcome):
        return sum(count for (_, name), count in self.dispatcher.outbox.outcomes.items() if name == outcome)

    async def stop(self):
        await self.dispatcher.close()
        self.mesh.close()


async def start_nodes(folder, *configs):
    """Start one node for each config text."""
    nodes = []
    for number, config in enumerate(configs):
        nodes.append(await Node(folder, f"n{number}", nodes).start(config))
    return nodes


async def wait(condition):
    assert await until(condition, 30)


async def wait_for_outcomes(nodes, count):
    """Wait until the nodes together have recorded exactly `count` outcomes of deliveries."""
    await wait(lambda: sum(node.dispatcher.outbox.outcomes.total() for node in nodes) == count)
