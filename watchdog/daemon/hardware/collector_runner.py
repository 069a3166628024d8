"""Running collectors side by side, each under a deadline, and keeping how each last went."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from watchdog.core.fmt import printable
from watchdog.core.hardware import Absent, CollectorState

log = logging.getLogger(__name__)
_RETRY_S = {"absent": 300, "failed": 60}


class CollectorRunner:
    def __init__(self) -> None:
        self.states: dict[str, CollectorState] = {}
        self._wake: dict[str, asyncio.Event] = {}

    def note(self, state: CollectorState) -> None:
        before, self.states[state.name] = self.states.get(state.name), state
        if state.detail and (before is None or before.state != state.state):
            level = logging.INFO if state.state == "absent" else logging.WARNING
            log.log(level, "collector %s is %s: %s", state.name, state.state, state.detail)
        elif before is not None and before.is_failing and state.state == "ok":
            log.info("collector %s works again", state.name)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """For those that read memory or /proc on the loop itself."""
        began = time.monotonic()
        try:
            yield
        except Exception as error:
            self.note(CollectorState(name, "failed", time.monotonic() - began, printable(repr(error), 200)))
            raise
        self.note(CollectorState(name, "ok", time.monotonic() - began))

    def hasten(self) -> None:
        for name, wake in self._wake.items():
            if self.states[name].state == "ok":
                wake.set()

    def wake(self, name: str) -> None:
        """Run a collector now, whatever its state, unless it is off."""
        if name in self._wake:
            self._wake[name].set()

    async def run(
        self,
        name: str,
        collect: Callable[[], Awaitable[None]],
        interval_s: float,
        timeout_s: float,
        has_nothing_new: Callable[[], bool] = lambda: False,
    ) -> None:
        """For ever. A call that hangs is waited for, so that no second one joins it."""
        wake, failures = self._wake.setdefault(name, asyncio.Event()), 0
        self.note(CollectorState(name, "starting"))
        while True:
            wake.clear()
            state = self.states[name]
            if state.state != "ok" or not has_nothing_new():
                state = await self._once(name, collect, timeout_s)
            self.note(state)
            failures = min(failures + 1, 16) if state.state == "failed" else 0
            pause_s = min(interval_s * 2**failures, _RETRY_S["failed"]) if failures else interval_s
            pause_s = _RETRY_S["absent"] if state.state == "absent" else pause_s
            timer = asyncio.get_running_loop().call_later(pause_s, wake.set)
            await wake.wait()
            timer.cancel()

    async def _once(self, name: str, collect: Callable[[], Awaitable[None]], timeout_s: float) -> CollectorState:
        began, call = time.monotonic(), asyncio.ensure_future(collect())
        try:
            while not (await asyncio.wait([call], timeout=timeout_s))[0]:
                self.note(CollectorState(name, "hung", time.monotonic() - began, "it has not answered in time"))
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
