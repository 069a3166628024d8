"""Reads InfiniBand and RoCE ports from sysfs, and the node's addresses. A read may wait on an adapter's firmware."""

import ipaddress
import os
import socket

import psutil

from collectors.processes import read_text
from watchdog.core.hardware import PORT_ERRORS, Absent, IbPort, InterfaceAddress

_COUNTERS = {
    "counters": (*PORT_ERRORS, "port_xmit_wait"),
    "hw_counters": (
        "local_ack_timeout_err",
        "packet_seq_err",
        "out_of_sequence",
        "out_of_buffer",
        "rnr_nak_retry_err",
        "req_cqe_error",
        "resp_cqe_error",
        "roce_adp_retrans",
    ),
}
_MAX_PORTS, _MAX_ADDRESSES, _MAX_INTERFACE_ADDRESSES = 64, 32, 128


def read_ports(root: str) -> list[IbPort]:
    try:
        devices = sorted(os.listdir(root))
    except FileNotFoundError:
        raise Absent(f"there is no {root}") from None
    ports = [(device, port) for device in devices for port in _listing(f"{root}/{device}/ports")]
    return [_read_port(f"{device}:{port}", f"{root}/{device}/ports/{port}") for device, port in ports[:_MAX_PORTS]]


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _read_port(name: str, folder: str) -> IbPort:
    texts = {key: read_text(f"{folder}/{kind}/{key}").strip() for kind, keys in _COUNTERS.items() for key in keys}
    rate = read_text(f"{folder}/rate").partition(" ")[0]
    return IbPort(
        name,
        state=_state(f"{folder}/state"),
        physical_state=_state(f"{folder}/phys_state"),
        layer=read_text(f"{folder}/link_layer").strip(),
        rate_gbps=float(rate) if rate.replace(".", "", 1).isdecimal() else None,
        counters={key: int(text) % 2**63 for key, text in texts.items() if text.isdecimal()},
    )


def _state(path: str) -> str:
    return read_text(path).rpartition(":")[2].strip().lower()


def read_interfaces() -> list[InterfaceAddress]:
    """Return every address in the order in which NCCL considers them: IPv4 first, and then by interface."""
    down = {interface for interface, stats in psutil.net_if_stats().items() if not stats.isup}
    indices = {name: index for index, name in socket.if_nameindex()}
    found = [
        InterfaceAddress(interface, entry.address.partition("%")[0], _prefix(entry.netmask), interface not in down)
        for interface, addresses in psutil.net_if_addrs().items()
        for entry in addresses
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    found.sort(key=lambda entry: (":" in entry.address, indices.get(entry.interface.partition(":")[0], 0)))
    return found[:_MAX_INTERFACE_ADDRESSES]


def _prefix(netmask: str | None) -> int | None:
    return int(ipaddress.ip_address(netmask)).bit_count() if netmask else None


def read_addresses() -> list[tuple[str, str]]:
    """Return the name and address of each interface that is up, with link-local addresses last."""
    found = [(entry.interface, entry.address) for entry in read_interfaces() if entry.up]
    return sorted(found, key=lambda pair: pair[1].startswith("fe80"))[:_MAX_ADDRESSES]
