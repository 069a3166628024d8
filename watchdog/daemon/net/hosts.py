"""Which job a rank belongs to, and how nodes recognise a rendezvous host that each spells its own way."""

import asyncio
import hashlib
import ipaddress
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import psutil

from collectors.processes import Process, read_text
from collectors.traffic import network_namespace
from watchdog.core.fmt import printable
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.net.unix_messages import Identity

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
_MAX_LOOK_UPS_PER_USER = 64
_look_ups: dict[tuple[int, str], asyncio.Future[list[str]]] = {}


@dataclass(frozen=True)
class JobKey:
    uid: int
    label: str  # A digest of all that every node spells alike.
    host: str
    world_size: int
    kin: str = ""  # The label without the world size, on which ranks may wrongly disagree.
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
    label, kin = (
        hashlib.sha256(repr(each).encode()).hexdigest()[:16] for each in ((*parts, identity.world_size), parts)
    )
    host = "localhost" if host in _THIS_MACHINE else host
    network = (identity.network or network_namespace(process.pid)) if is_loopback(host) else 0
    is_ours = network == network_namespace(os.getpid())
    return JobKey(uid, label, host, identity.world_size, "" if scope else kin, 0 if is_ours else network)


def job_name(identity: Identity, process: Process) -> str:
    rendezvous = f"{identity.host}:{identity.port}" if identity.host and identity.world_size > 1 else ""
    name = identity.name or identity.nickname or rendezvous or identity.scheduler or f"pid-{process.pid}"
    return printable(name, 200)


@lru_cache(maxsize=1024)
def machine(network: int = 0) -> str:
    """Loopback addresses mean the same only within one network namespace of one boot. By default, the daemon's."""
    network = network or os.stat("/proc/self/ns/net").st_ino
    return hashlib.sha256(f"{read_text('/proc/sys/kernel/random/boot_id')}{network}".encode()).hexdigest()[:8]


@lru_cache(maxsize=16384)
def _parsed(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_numeric(host: str) -> bool:
    return _parsed(host) is not None


def is_loopback(host: str) -> bool:
    return address.is_loopback if (address := _parsed(host)) else host == "localhost"


def host_name(host: str, network: int = 0) -> str:
    """A spelling that can be compared between nodes."""
    host = "localhost" if host in _THIS_MACHINE else host
    name = f"{host}@{machine(network)}" if is_loopback(host) else host
    return name if len(name) <= 40 else hashlib.sha256(name.encode()).hexdigest()[:16]


def own_names(node: str, bind_host: str, network: int = 0) -> set[str]:
    """What others may call this machine."""
    addresses = [each.address.partition("%")[0] for interface in psutil.net_if_addrs().values() for each in interface]
    hostname = socket.gethostname().lower()
    names = (*addresses, bind_host, node.lower(), hostname, hostname.partition(".")[0])
    return {host_name(name, network) for name in names}


async def resolve(host: str, uid: int) -> list[str]:
    """In a thread, since a look-up may hang. Jobs share one that is under way, and each user gets only so many."""

    def look_up() -> list[str]:
        try:
            return sorted({str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)})
        except (OSError, ValueError):
            return []

    if (address := _parsed(host)) is not None:
        return [str(address)]
    while (uid, host) not in _look_ups:
        if sum(each == uid for each, _ in _look_ups) < _MAX_LOOK_UPS_PER_USER:
            _look_ups[uid, host] = in_thread(look_up)
            _look_ups[uid, host].add_done_callback(lambda _: _look_ups.pop((uid, host)))
        else:
            await asyncio.sleep(0.1)
    return await asyncio.shield(_look_ups[uid, host])
