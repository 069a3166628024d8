"""The five calls of the trainer API. Everything costly is imported when the hook starts."""

from __future__ import annotations

import _thread
import os
import sys

from watchdog.hook import record
from watchdog.hook.record import BEATS, STEP

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn, ParamSpec, TypeVar

    from watchdog.hook.link import Link

    P = ParamSpec("P")
    R = TypeVar("R")

_cells: Any = None  # None until the hook starts, so that the first beat falls into the slow path.
_beats = 0  # As in the cells, from which it is slow to read.
_link: Link | None = None
_starting = _thread.allocate_lock()
_forked = False


def beat(step: object = None) -> None:
    """Say that this rank has made progress. The step is only a label: it may repeat or go back."""
    global _beats
    try:
        if type(step) is int:
            _cells[STEP] = step
        elif step is not None:
            _cells[STEP] = _label(step)
        _cells[BEATS] = _beats = _beats + 1
        return
    except (TypeError, ValueError):  # Not started yet, or the step needs more than 64 bits.
        pass
    _start()
    if _cells is not None:
        label = _label(step)
        _cells[STEP] = label if abs(label) < 2**63 else record.NO_STEP
        _cells[BEATS] = _beats = _beats + 1


def _label(step: Any) -> int:
    # Only types that are known to be cheap: int() of a tensor on a GPU would wait for the GPU.
    try:
        library = type(step).__module__.partition(".")[0]
        if isinstance(step, (int, float)) or library == "numpy":
            return int(step) if getattr(step, "ndim", 0) == 0 else record.NO_STEP
        if library == "torch" and step.device.type == "cpu":
            return int(step.item())
    except Exception:
        pass
    return record.NO_STEP


def init(job: str | None = None, rank: int | None = None, world_size: int | None = None, daemon: bool = False) -> None:
    """Start watching before the first beat. The arguments override what the launcher says.

    `daemon` starts this node's sidecar, for platforms on which `meshdog run` cannot be put in front of the command.
    """
    _become_a_rank()
    _start({"job": job, "rank": rank, "world_size": world_size}, daemon)
    if _link is not None:
        from watchdog.hook import recorder_settings

        _link.announced = True
        recorder_settings.turn_on_here()


def join(place: tuple[int, int] | None, forked_too: bool = True, is_worker: bool = False) -> Link | None:
    """For integrations, which know a rank and a world size that the script's own word overrides."""
    if forked_too:
        _become_a_rank()
    _start({"hint": place, "is_worker": is_worker})
    return _link


def current_link() -> Link | None:
    return _link


def _become_a_rank() -> None:
    """A forked child of a rank is inert until it asks not to be."""
    global _cells, _beats, _forked
    if _forked:
        _cells, _beats, _forked = None, 0, False


def done() -> None:
    """Say that training is over, and that only teardown remains. A later beat takes it back."""
    _start()
    if _cells is not None:
        _cells[record.DONE_AT] = _cells[BEATS] + 1


def abort(reason: object = "", restart: bool = True) -> NoReturn:
    """End the job on every node, and exit with 75, or with 76 if it should not be restarted."""
    try:
        from watchdog.hook import reasons
        from watchdog.hook.stderr import flush_streams, say

        flush_streams()
        say(f"this rank aborts the job: {reason}")
        _start()
        if _link is not None:
            _link.report_abort(str(reason), bool(restart))
        if _link is None or _link.cells[record.REASON_OWED]:
            reasons.leave(f"meshdog: a rank aborted the job: {reason}", recoverable=bool(restart))
    finally:
        # Not SystemExit: it can be caught, and ends only the thread that raises it.
        os._exit(record.EXIT_RETRY if restart else record.EXIT_FINAL)


class phase:
    """A pause with its own budget, as a context manager or a decorator. Phases nest.

    `timeout` is seconds or a duration such as "20m", and defaults to the `busy` timeout. With
    `protect`, a rank that is working in the phase may finish it before a broken job is ended.
    """

    def __init__(self, name: str, timeout: float | str | None = None, protect: bool = False) -> None:
        self.name, self.timeout, self.protect = name, timeout, protect

    def __enter__(self) -> None:
        _start()
        if _link is not None:
            _link.phases.enter(self)

    def __exit__(self, *exception: object) -> None:
        if _link is not None:
            _link.phases.leave(self)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        import functools
        import inspect

        @functools.wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)  # type: ignore[misc]

        return awaiting if inspect.iscoroutinefunction(function) else plain  # type: ignore[return-value]


def _start(given: dict[str, Any] | None = None, daemon: bool = False) -> None:
    global _cells, _link
    if _link is not None and given:
        _link.identity.override(given)
        if daemon:
            _link.move_to_sidecar()
    if _cells is not None or not _starting.acquire(blocking=False):
        return
    try:
        from watchdog.hook.link import start_link

        _link = start_link(given or {}, daemon)
        if _link is not None:
            os.register_at_fork(after_in_child=_go_inert)
    except Exception as error:
        if sys.stderr is not None:
            print(f"meshdog: this process is not watched: the hook failed: {error!r}", file=sys.stderr)
    finally:
        _cells = _link.cells if _link is not None else _private_cells()
        _starting.release()


def _private_cells() -> memoryview:
    return memoryview(bytearray(record.SIZE)).cast("q")


def _go_inert() -> None:
    global _cells, _link, _forked
    if _link is not None:
        _link.abandon()
        _cells, _link, _forked = _private_cells(), None, True
