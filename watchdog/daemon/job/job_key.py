"""Works out which job a rank belongs to, and what that job is called."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass

from collectors.processes import Process
from collectors.traffic import network_namespace
from watchdog.core.fmt import printable
from watchdog.daemon.net.hosts import THIS_MACHINE, is_loopback, is_numeric, machine
from watchdog.daemon.net.unix_messages import Identity


@dataclass(frozen=True)
class JobKey:
    uid: int
    label: str  # A digest of all that every node spells alike.
    host: str
    world_size: int
    label_without_size: str = ""  # The label without the world size, on which ranks may wrongly disagree.
    network: int = 0  # The ranks' network namespace, if `host` is its loopback and the daemon's is another.

    def short(self, hosts: Iterable[str]) -> str:
        """Alike on all its nodes, once they have told each other their `hosts`: their names for the rendezvous host."""
        host = min(hosts, key=_unfitness, default=self.host)
        return hashlib.sha256(f"{self.label}{host}".encode()).hexdigest()[:8]


def _unfitness(name: str) -> tuple[bool, bool, bool, str]:
    """A name is known to more nodes than an address, and loopback may be known to only one."""
    return name.startswith("localhost@"), "@" in name, is_numeric(name), name


def job_key(identity: Identity, process: Process, uid: int) -> JobKey:
    if identity.world_size == 1:
        scope = f"{machine()} {process}"
    elif not (identity.name or identity.scheduler or identity.port or identity.run):
        scope = f"{machine()} {process.ancestors()[:1]}"  # With nothing else to go by, only siblings.
    else:
        scope = ""
    parts = (uid, identity.name, identity.scheduler, identity.port, identity.run, scope)
    host = identity.host.strip("[] ").lower()
    label, label_without_size = (
        hashlib.sha256(repr(each).encode()).hexdigest()[:16] for each in ((*parts, identity.world_size), parts)
    )
    host = "localhost" if host in THIS_MACHINE else host
    network = (identity.network or network_namespace(process.pid)) if is_loopback(host) else 0
    is_ours = network == network_namespace(os.getpid())
    return JobKey(uid, label, host, identity.world_size, "" if scope else label_without_size, 0 if is_ours else network)


def job_name(identity: Identity, process: Process) -> str:
    rendezvous = f"{identity.host}:{identity.port}" if identity.host and identity.world_size > 1 else ""
    name = identity.name or identity.nickname or rendezvous or identity.scheduler or f"pid-{process.pid}"
    return printable(name, 200)
