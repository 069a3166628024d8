"""How NCCL chooses the network interface for its first connections, depending on its settings and version."""

import ipaddress
import re
from collections.abc import Mapping, Sequence

from watchdog.core.hardware import InterfaceAddress

_DEFAULT_PATTERNS = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
_OLD_DEFAULT_PATTERNS = ("ib", "^docker,lo", "docker", "lo")


def is_before(version: str, major: int, minor: int) -> bool:
    """Return whether `version` is older than major.minor. An unknown version counts as recent."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return found is not None and (int(found[1]), int(found[2])) < (major, minor)


def user_file(variables: Mapping[str, str], version: str) -> str:
    """Return the file that NCCL reads in place of ~/.nccl.conf, if there is one."""
    return "" if is_before(version, 2, 23) else variables.get("NCCL_CONF_FILE", "")


def given_pattern(settings: Mapping[str, str]) -> str:
    """Return NCCL_SOCKET_IFNAME, or "" if NCCL would not use it."""
    pattern = settings.get("NCCL_SOCKET_IFNAME", "")
    return pattern if len(pattern) > 1 else ""  # NCCL ignores a single character.


def comm_id_host(settings: Mapping[str, str]) -> str:
    """Return the host in NCCL_COMM_ID, which is HOST:PORT or [IPV6]:PORT."""
    given = settings.get("NCCL_COMM_ID", "")
    return given[1:].partition("]")[0].partition("%")[0] if given.startswith("[") else given.partition(":")[0]


def matches(interface: str, pattern: str) -> bool:
    """Return whether a name matches a list of prefixes. A leading `^` negates the list, and `=` makes it exact."""
    excludes = pattern.startswith("^")
    exact = (pattern := pattern.removeprefix("^")).startswith("=")
    names = [name.partition(":")[0] for name in pattern.removeprefix("=").split(",") if name]
    return any(interface == name if exact else interface.startswith(name) for name in names) != excludes


def candidates(addresses: Sequence[InterfaceAddress], settings: Mapping[str, str]) -> list[InterfaceAddress]:
    """Return the first address of each interface, among those of the family that NCCL may use."""
    family = settings.get("NCCL_SOCKET_FAMILY", "")
    found: dict[str, InterfaceAddress] = {}
    for entry in addresses:
        if entry.address != "::1" and family != ("AF_INET" if ":" in entry.address else "AF_INET6"):
            found.setdefault(entry.interface, entry)
    return list(found.values())


def by_name(
    addresses: Sequence[InterfaceAddress], settings: Mapping[str, str], version: str
) -> InterfaceAddress | None:
    """Return the interface that NCCL picks without NCCL_COMM_ID. Before 2.28, it may be a libvirt bridge or down."""
    is_old = is_before(version, 2, 28)
    defaults = _OLD_DEFAULT_PATTERNS if is_old else _DEFAULT_PATTERNS
    patterns = (given,) if (given := given_pattern(settings)) else defaults
    usable = [entry for entry in candidates(addresses, settings) if entry.up or is_old]
    return next((entry for pattern in patterns for entry in usable if matches(entry.interface, pattern)), None)


def by_subnet(addresses: Sequence[InterfaceAddress], root: str) -> InterfaceAddress | None:
    """Return the interface that NCCL picks if NCCL_COMM_ID has the address `root`. No other setting then counts."""
    return next((entry for entry in addresses if _is_in_subnet(root, entry)), None)


def _is_in_subnet(address: str, own: InterfaceAddress) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(f"{own.address}/{own.prefix}", strict=False)
    except ValueError:
        return False
