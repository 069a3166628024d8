"""Answers scrapes: it reads the daemon's state on the event loop, a job at a time, and encodes that in a thread."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from watchdog.daemon.base.low_priority import SharedCall, compute_in_order, give_way
from watchdog.daemon.metrics.jobs import JobMetrics


class _Snapshot(Collector):
    """Metrics that no longer depend on the daemon's state."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Scrapes:
    """Gives the metrics of the node, of its jobs and of the other collectors. Concurrent scrapes share one reading."""

    def __init__(self, node: Collector, jobs: JobMetrics, others: Iterable[Collector]) -> None:
        self._node, self._jobs, self._others = node, jobs, tuple(others)
        self._by_format: dict[str, SharedCall[bytes]] = {}

    async def scrape(self, accept: str) -> tuple[bytes, str]:
        """Return the metrics in a format that the `Accept` header asks for, and their content type."""
        encode, content_type = choose_encoder(accept)
        name = re.sub(r"version=[^;]*", "", content_type)  # A client may name any version, and gets the same text.
        if name not in self._by_format:
            self._by_format[name] = SharedCall(partial(self._read, encode))
        return await self._by_format[name].result(), content_type

    async def _read(self, encode: Callable[[Collector], bytes]) -> bytes:
        jobs = await self._jobs.read()
        families = [list(self._node.collect()), jobs]
        for collector in self._others:
            await give_way()
            families.append(list(collector.collect()))
        return await compute_in_order(partial(encode, _Snapshot(chain.from_iterable(families))))
