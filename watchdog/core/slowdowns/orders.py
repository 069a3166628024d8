"""What the node of rank 0 and the other nodes exchange while steps are being timed."""

from typing import Annotated

from msgspec import Meta

from watchdog.core.samples import Sample
from watchdog.core.slowdowns.slowdown import Slowdowns, Stragglers
from watchdog.core.slowdowns.step_times import RankTimes


class TimingOrder(Sample, frozen=True):
    """Tells a node to time its ranks' steps, and what has been found so far."""

    seconds: Annotated[float, Meta(ge=0, le=86400)] = 0  # For how much longer. Zero ends the measurement.
    slowdowns: Slowdowns = Slowdowns()
    stragglers: Stragglers = Stragglers()


class NodeTimes(Sample, frozen=True):
    """The steps that a node's ranks have timed since the last order. From an earlier release, this is empty."""

    times: tuple[RankTimes, ...] = ()
