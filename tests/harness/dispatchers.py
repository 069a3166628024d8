"""Desks on real mesh sockets and a real HTTP server, in one process and with short waits."""

import asyncio
import functools
import time

import pytest
from msgspec.structs import replace

from harness.processes import free_port
from harness.receivers import TOKEN, Receiver
from watchdog.core.mesh.members import SenderOrder
from watchdog.daemon.alerts import dispatcher, outbox, sender_election
from watchdog.daemon.alerts.dispatcher import Dispatcher
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import until
from watchdog.daemon.config.settings import load_settings
from watchdog.daemon.incidents.incident_files import Incident
from watchdog.daemon.net.mesh_transport import MeshTransport


@pytest.fixture(name="receiver")
def receiver_for_desks(monkeypatch, caplog):
    for module, name, seconds in [
        (dispatcher, "SETTLE_S", 0.05),
        (dispatcher, "REFRESH_S", 0.3),
        (sender_election, "LEASE_S", 0.3),
        (sender_election, "_TURN_S", 0.05),
        (outbox, "_FIRST_RETRY_S", 0.05),
    ]:
        monkeypatch.setattr(module, name, seconds)
    caplog.set_level("INFO")
    with Receiver() as started:
        yield started
    log = "\n".join(caplog.handler.format(each) for each in caplog.get_records("call"))
    assert TOKEN not in log
    assert "internal error" not in log, log


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def incident(number=1, **fields):
    found = {"job": "j", "kind": "hang", "action": "killed", "severity": "info", "summary": "s", "time": time.time()}
    return Incident(format=1, id=f"{number:010x}", **found | fields)


def warning(number=1, **fields):
    return incident(number, **{"kind": "stall", "action": "warned", "severity": "warning"} | fields)


class Site:
    def __init__(self, folder, name, line=()):
        self.name, self.folder, self.history, self._line = name, folder, {}, line
        self.mesh = MeshTransport(("127.0.0.1", free_port()), [b"k" * 16], True, SetupProblems())
        self.desk = Dispatcher(str(folder / name), self.mesh, lambda: list(self.history.values()))

    async def start(self, config):
        await self.mesh.start(self.desk.turns.serve)
        self.configure(config)
        return self

    def configure(self, config):
        (self.folder / "config").write_text(config)
        settings = load_settings({"config": str(self.folder / "config")}, {})
        self.desk.configure((*settings.webhooks, *settings.commands))

    def tell(self, incident, position=None):
        others = tuple(each.mesh.address for each in self._line if each is not self)
        place = position if position is not None else self._line.index(self) if others else 0
        self.history[incident.id] = incident = replace(incident, node=self.name)
        self.desk.tell(incident, lambda: SenderOrder(place, others))

    def count(self, outcome):
        return sum(count for (_, each), count in self.desk.outbox.outcomes.items() if each == outcome)

    async def stop(self):
        await self.desk.close()
        self.mesh.close()


async def sites(folder, *configs):
    line = []
    for number, config in enumerate(configs):
        line.append(await Site(folder, f"n{number}", line).start(config))
    return line


async def wait(condition):
    assert await until(condition, 30)


async def concluded(line, count):
    await wait(lambda: sum(site.desk.outbox.outcomes.total() for site in line) == count)
