"""Stores which incidents no longer count against a node.

Each `--forgive` adds a file, so two at once need no lock, and a damaged file is never overwritten. A file names
incidents by id and not by date, so it does not matter whether the nodes' clocks agree.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from watchdog.cli.client import Failure
from watchdog.common.stderr import print_line
from watchdog.daemon.base.files import read_stored, write_stored

FORMAT = 1


class _Forgiveness(msgspec.Struct, frozen=True):
    format: int
    node: str
    time: float
    incidents: list[str]


def _folder(state_dir: str) -> str:
    return os.path.join(state_dir, "forgiven")


def read_forgiven(state_dir: str) -> dict[str, set[str]]:
    """Return the ids of the forgiven incidents, by node. Warn of what cannot be read."""
    try:
        names = sorted(name for name in os.listdir(_folder(state_dir)) if name.endswith(".json"))
    except FileNotFoundError:
        return {}
    except OSError as error:
        print_line(f"cannot read {_folder(state_dir)}: {error.strerror}; forgiven nodes may be listed again")
        return {}
    forgiven = defaultdict(set)
    for path in (os.path.join(_folder(state_dir), name) for name in names):
        try:
            stored = read_stored(path, _Forgiveness, FORMAT)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            print_line(f"skipped {path}, and left it as it is: {error}; a forgiven node may be listed again")
        else:
            forgiven[stored.node].update(stored.incidents)
    return dict(forgiven)


def write_forgiven(state_dir: str, node: str, incident_ids: Iterable[str]) -> None:
    """Record that these incidents no longer count against the node. Raises Failure."""
    path = os.path.join(_folder(state_dir), f"{os.urandom(8).hex()}.json")
    try:
        write_stored(path, msgspec.json.encode(_Forgiveness(FORMAT, node, time.time(), sorted(incident_ids))) + b"\n")
    except OSError as error:
        fix = "make that folder writable, and try again"
        raise Failure(
            f"{node} is not forgiven: cannot write in {_folder(state_dir)}: {error.strerror}; {fix}"
        ) from None
