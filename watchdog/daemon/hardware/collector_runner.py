"""Runs node collectors side by side, each with a timeout and retries, and keeps the state of every collector."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from watchdog.core.fmt import printable
from watchdog.core.hardware import Absent, CollectorState
from watchdog.daemon.base.routine_timers import rest
from watchdog.daemon.hardware.node_collector import NodeCollector

log = logging.getLogger(__name__)
_RETRY_ABSENT_S = 300  # A missing driver or permission seldom appears, and trying NVML starts a process.
_MAX_RETRY_FAILED_S = 60  # The wait doubles with each failure, but a recovery should be noticed within a minute.


class CollectorRunner:
    """Runs node collectors, and records how each collector's last run went."""

    def __init__(self, timeout_s: float) -> None:
        self.states: dict[str, CollectorState] = {}
        self._timeout_s = timeout_s
        self._wake: dict[str, asyncio.Event] = {}

    def record(self, state: CollectorState) -> None:
        """Store a collector's state, and log it if the collector has stopped or started working."""
        before, self.states[state.name] = self.states.get(state.name), state
        if state.detail and (before is None or before.state != state.state):
            level = logging.INFO if state.state == "absent" else logging.WARNING
            log.log(level, "collector %s is %s: %s", state.name, state.state, state.detail)
        elif before is not None and before.is_failing and state.state == "ok":
            log.info("collector %s works again", state.name)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Record the block as one run of a per-rank collector, which reads memory or /proc on the event loop itself."""
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            self.record(CollectorState(name, "failed", time.monotonic() - began, printable(repr(error), 200)))
            raise
        self.record(CollectorState(name, "ok", time.monotonic() - began))

    def wake_working(self) -> None:
        """Run every working node collector now, without waiting for its interval."""
        for name, wake in self._wake.items():
            if self.states[name].state == "ok":
                wake.set()

    def wake(self, name: str) -> None:
        """Run a node collector now, whatever its state, unless it is off."""
        if name in self._wake:
            self._wake[name].set()

    async def run(self, collector: NodeCollector) -> None:
        """Run a collector at its interval until cancelled, or return at once if it is not enabled."""
        self.record(CollectorState(collector.name, "starting" if collector.enabled else "off"))
        if not collector.enabled:
            return
        wake, failures = self._wake.setdefault(collector.name, asyncio.Event()), 0
        while True:
            wake.clear()
            state = self.states[collector.name]
            if state.state != "ok" or not collector.has_nothing_new():
                state = await self._run_once(collector)
            self.record(state)
            failures = min(failures + 1, 16) if state.state == "failed" else 0
            wait_s = min(collector.interval_s * 2**failures, _MAX_RETRY_FAILED_S) if failures else collector.interval_s
            wait_s = _RETRY_ABSENT_S if state.state == "absent" else wait_s
            await rest(wait_s, wake)

    async def _run_once(self, collector: NodeCollector) -> CollectorState:
        """Call `collect` once. After the timeout, report `hung` but keep waiting, so that hung calls cannot pile up."""
        name, began, call = collector.name, time.monotonic(), asyncio.ensure_future(collector.collect())
        try:
            while not (await asyncio.wait([call], timeout=self._timeout_s))[0]:
                self.record(CollectorState(name, "hung", time.monotonic() - began, "it has not answered in time"))
            call.result()
        except Absent as absence:
            return CollectorState(name, "absent", time.monotonic() - began, printable(str(absence), 200))
        except TimeoutError as error:
            return CollectorState(name, "hung", time.monotonic() - began, str(error))
        except Exception as error:
            return CollectorState(name, "failed", time.monotonic() - began, printable(str(error) or repr(error), 200))
        finally:
            call.cancel()
        return CollectorState(name, "ok", time.monotonic() - began)
