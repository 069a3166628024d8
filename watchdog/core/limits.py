"""The settings that a job may choose for itself. Infinity stands for `off`."""

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

MAX_WORLD_SIZE = 1 << 17
_STALLS_PER_EXTERNAL = 5


class Limits(Struct, frozen=True):
    deadlock: float = 5
    node_lost: float = 30
    stall: float = 120
    uneven: float = 300
    busy: float = 1800
    startup: float = 1800
    teardown: float = 300
    grace: float = 10
    max_step_skew: float = math.inf
    external: float = 0  # 0 stands for the default, which follows `stall`.

    @property
    def external_s(self) -> float:
        return self.external or (_STALLS_PER_EXTERNAL * self.stall if self.stall < math.inf else self.busy)

    @property
    def shortest_s(self) -> float:
        """The least time after which a quiet job could be ended."""
        return min(self.deadlock, self.node_lost, self.stall, self.uneven, self.busy, self.startup, self.teardown)


TIMEOUTS = tuple(name for name in Limits.__struct_fields__ if name != "max_step_skew")


def longest_limits(limits: Iterable[Limits]) -> Limits:
    distinct = set(limits)
    longest = Limits(*(max(getattr(each, name) for each in distinct) for name in Limits.__struct_fields__))
    return replace(longest, external=max(each.external_s for each in distinct)) if longest.external else longest


def variable(timeout: str) -> str:
    return f"MESHDOG_TIMEOUT_{timeout.upper()}"
