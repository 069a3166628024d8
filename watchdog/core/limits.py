"""The timeouts that a job may set for itself. docs/timeouts.md explains how to choose them."""

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

MAX_WORLD_SIZE = 1 << 17
_STALLS_PER_EXTERNAL = 5  # The default `external` timeout, as a multiple of `stall`.


class Limits(Struct, frozen=True):
    """One job's timeouts, in seconds, and its limit on step skew. Infinity means `off`."""

    deadlock: float = 5  # For a wait that can never end, such as on a rank that exited or issued another collective.
    node_lost: float = 30  # For a job that has made no progress since a node stopped answering.
    stall: float = 120  # For a job that makes no progress while the ranks that it waits for are idle.
    uneven: float = 300  # For a rank that is idle while the others keep running, and for too much step skew.
    # For a job that makes no progress, but whose ranks work or are unwatched. Also for a phase that sets no timeout.
    busy: float = 1800
    startup: float = 1800  # Replaces the `stall` timeout before the job's first beat.
    teardown: float = 300  # Replaces the `stall` timeout after training has finished.
    grace: float = 10  # Between SIGTERM and SIGKILL.
    max_step_skew: float = math.inf  # How many steps apart the ranks may be.
    external: float = 0  # For a rank that waits for a reply or for I/O. 0 means the default: see `external_s`.
    save: float = 600  # From a request for a save until every rank has confirmed it.

    @property
    def external_s(self) -> float:
        """The `external` timeout in effect. By default it is a multiple of `stall`, or `busy` if `stall` is off."""
        return self.external or (_STALLS_PER_EXTERNAL * self.stall if self.stall < math.inf else self.busy)

    @property
    def shortest_s(self) -> float:
        """The shortest time after which a job that makes no progress could be ended."""
        return min(self.deadlock, self.node_lost, self.stall, self.uneven, self.busy, self.startup, self.teardown)


TIMEOUTS = tuple(name for name in Limits.__struct_fields__ if name != "max_step_skew")


def longest_limits(all_limits: Iterable[Limits]) -> Limits:
    """Return the highest value of each limit, for a job whose ranks have set different ones."""
    distinct = set(all_limits)
    longest = Limits(*(max(getattr(limits, name) for limits in distinct) for name in Limits.__struct_fields__))
    return replace(longest, external=max(limits.external_s for limits in distinct)) if longest.external else longest


def variable(timeout: str) -> str:
    """Return the name of the environment variable that sets this timeout."""
    return f"MESHDOG_TIMEOUT_{timeout.upper()}"
