"""The five calls of the trainer API. Everything costly is imported when the hook starts."""

from __future__ import annotations

import _thread
import os
import sys

from watchdog.common import shm_layout
from watchdog.common.shm_layout import BEATS, STEP

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn, TypeVar, overload

    from watchdog.hook.client import Link

    F = TypeVar("F", bound=Callable[..., Any])

_SLOW_BEATS = 100
_cells: Any = None  # None until the hook has started, or has failed to.
# The same cells, or None to send the next beat down the slow path, which also notes the thread that beats.
_fast_cells: Any = None
_beats = 0  # As in the cells, from which it is slow to read.
_link: Link | None = None
_starting = _thread.allocate_lock()
_is_inert = False  # A forked child of one rank among several.
_handles_forks = False


def beat(step: object = None) -> None:
    """Say that this rank has made progress. The step is only a label: it may repeat or go back."""
    global _beats
    try:
        if type(step) is int:
            _fast_cells[STEP] = step
        elif step is not None:
            _fast_cells[STEP] = _label(step)
        _fast_cells[BEATS] = _beats = _beats + 1
        return
    except (TypeError, ValueError):  # There are no fast cells, or the step needs more than 64 bits.
        pass
    _start()
    count_beat(step)
    _follow_caller()


def count_beat(step: object) -> None:
    """Beat on behalf of the training thread."""
    global _beats, _fast_cells
    if (cells := _cells) is not None:
        if step is not None:
            label = _label(step)
            cells[STEP] = label if abs(label) < 2**63 else shm_layout.NO_STEP
        cells[BEATS] = _beats = _beats + 1
        if _beats >= _SLOW_BEATS:
            _fast_cells = cells


def _follow_caller() -> None:
    if _link is not None:
        _link.probe.thread.follow_caller()


def _ask_who_beats() -> None:
    global _fast_cells
    _fast_cells = None


def _label(step: Any) -> int:
    # Only types that are known to be cheap: int() of a tensor on a GPU would wait for the GPU.
    try:
        library = type(step).__module__.partition(".")[0]
        if isinstance(step, (int, float)) or library == "numpy":
            return int(step) if getattr(step, "ndim", 0) == 0 else shm_layout.NO_STEP
        if library == "torch" and step.device.type == "cpu":
            return int(step.item())
    except Exception:
        pass
    return shm_layout.NO_STEP


def init(job: str | None = None, rank: int | None = None, world_size: int | None = None, daemon: bool = False) -> None:
    """Start watching before the first beat. The arguments override what the launcher says.

    `daemon` starts this node's sidecar, for platforms on which `meshdog run` cannot be put in front of the command.
    """
    _become_a_rank()
    _start({"job": job, "rank": rank, "world_size": world_size}, daemon)
    if _link is not None:
        from watchdog.hook.collectives import recorder_settings

        _link.announced = True
        recorder_settings.turn_on_here()
        if not _beats:
            _follow_caller()


def join(place: tuple[int, int] | None, forked_too: bool = True, is_worker: bool = False) -> Link | None:
    """For integrations, which know a rank and a world size that the script's own word overrides."""
    if forked_too:
        _become_a_rank()
    _start({"hint": place, "is_worker": is_worker})
    if not _beats:
        _follow_caller()
    return _link


def current_link() -> Link | None:
    return _link


def _become_a_rank() -> None:
    """An inert child stays so until it asks not to be."""
    global _cells, _fast_cells, _beats, _is_inert
    if _is_inert:
        _cells, _fast_cells, _beats, _is_inert = None, None, 0, False


def done() -> None:
    """Say that training is over, and that only teardown remains. A later beat takes it back."""
    _start()
    if _cells is not None:
        _cells[shm_layout.DONE_AT] = _cells[BEATS] + 1


def abort(reason: object = "", restart: bool = True) -> NoReturn:
    """End the job on every node, and exit with 75, or with 76 if it should not be restarted."""
    try:
        from watchdog.common import termination_message
        from watchdog.common.stderr import flush_streams, say

        flush_streams()
        say(f"this rank aborts the job: {reason}")
        _start()
        if _link is not None:
            _link.report_abort(str(reason), bool(restart))
        if _link is None or _link.cells[shm_layout.VERDICT_UNHEARD]:
            termination_message.leave(f"meshdog: a rank aborted the job: {reason}", recoverable=bool(restart))
    finally:
        # Not SystemExit: it can be caught, and ends only the thread that raises it.
        os._exit(shm_layout.EXIT_RETRY if restart else shm_layout.EXIT_FINAL)


class phase:
    """A pause with its own budget, as a context manager or a decorator. Phases nest.

    `timeout` is seconds or a duration such as "20m", and defaults to the `busy` timeout. With
    `protect`, a rank that is working in the phase may finish it before a broken job is ended.
    As a decorator without brackets, it takes the function's name.
    """

    if TYPE_CHECKING:

        @overload
        def __new__(cls, name: F) -> F: ...  # type: ignore[misc]
        @overload
        def __new__(cls, name: str = ..., timeout: float | str | None = None, protect: bool = False) -> phase: ...

    def __new__(cls, name: Any = "", timeout: Any = None, protect: bool = False) -> Any:
        if callable(name) or isinstance(name, (classmethod, staticmethod)):
            return cls(str(getattr(name, "__name__", type(name).__name__)), timeout, protect)(name)
        return super().__new__(cls)

    def __init__(self, name: Any = "phase", timeout: float | str | None = None, protect: bool = False) -> None:
        self.name, self.timeout, self.protect = name, timeout, protect

    def __enter__(self) -> None:
        _start()
        if _link is not None:
            _link.phases.enter(self)

    def __exit__(self, *exception: object) -> None:
        if _link is not None:
            _link.phases.leave(self)

    def __call__(self, function: F) -> F:
        from watchdog.hook.decorators import run_within

        return run_within(self, function)  # type: ignore[no-any-return]


def _start(given: dict[str, Any] | None = None, daemon: bool = False) -> None:
    global _cells, _link, _handles_forks
    if _link is not None and given:
        _link.identity.override(given)
        if daemon:
            _link.move_to_sidecar()
    if _cells is not None or not _starting.acquire(blocking=False):
        return
    try:
        from watchdog.hook.client import start_link

        _link = start_link(given or {}, daemon, _ask_who_beats)
        if _link is not None and not _handles_forks:
            _handles_forks = True
            os.register_at_fork(before=_around_fork, after_in_parent=_around_fork, after_in_child=_after_fork_in_child)
    except Exception as error:
        _say_not_watched(error)
    finally:
        _cells = _link.cells if _link is not None else _private_cells()
        _starting.release()


def _say_not_watched(error: Exception) -> None:
    """With no import, since that may be what has failed."""
    try:
        if sys.__stderr__ is not None and os.get_inheritable(2):
            os.write(2, f"meshdog: this process is not watched: the hook failed: {error!a}\n".encode())
    except Exception:
        pass


def _private_cells() -> memoryview:
    return memoryview(bytearray(shm_layout.SIZE)).cast("q")


def _around_fork() -> None:
    if _link is not None:
        _link.hide_from_fork()


def _after_fork_in_child() -> None:
    """The child of a job's only rank may be a trial or a rank of its own, so its first call starts the hook anew."""
    global _cells, _fast_cells, _beats, _link, _is_inert
    if _link is not None:
        _link.abandon()
        _is_inert = not _link.identity.is_alone
        _cells, _fast_cells, _beats, _link = _private_cells() if _is_inert else None, None, 0, None
