"""The calls of the trainer API: `beat`, `should_save`, `init`, `done`, `abort` and `phase`.

Importing this module must stay cheap, so the rest of the hook is imported by the first call. The import finder
(`install/_meshdog_finder.py`) recognises meshdog's package by this file's path.
"""

from __future__ import annotations

import _thread
import os
import sys

from watchdog.common import shm_layout
from watchdog.common.shm_layout import BEATS, SAVE_CALLS, SAVE_ORDERED, STEP

if (3, 13) <= sys.version_info < (3, 15):
    # There, the hook's `import ctypes` would import this, which calls functions of `os` that a test may have mocked.
    import sysconfig  # noqa: F401

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal, NoReturn, TypeVar, overload

    from watchdog.hook.checks.checks import Checks
    from watchdog.hook.client import HookClient
    from watchdog.hook.saves.requests import SaveRequest

    F = TypeVar("F", bound=Callable[..., Any])


class _Count:
    """A number in a slot, which is quicker to change than a global variable."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


_beats = _Count()  # A copy of the BEATS cell, because reading a cell is slow.
_SLOW_BEATS = 100  # This many first beats take the slow path. After them, only one beat in each tick does.
_cells: Any = None  # The shared memory. None before the first call, and a private buffer if the hook is not running.
# The same as `_cells`, or None to send the next beat down the slow path, which also records which thread beats.
_fast_cells: Any = None
_save_cells: Any = None  # The same as `_cells`, or None before the first call of `should_save`.
_save_calls = 0  # A copy of the SAVE_CALLS cell.
_every: object = None  # The latest `every` that was given to `should_save`.
after_beat: Callable[[], None] | None = None  # Set by `check_calls`. It never raises.
checks: Checks | None = None  # The client's, once `check_calls` has set this. Steps reach them without a call.
_client: HookClient | None = None
_starting = _thread.allocate_lock()
_is_inert = False  # True in a forked child of a job with several ranks. Its calls have no effect.
_handles_forks = False


def beat(step: object = None) -> None:
    """Report that this rank has made progress. Call it once in every training step.

    The first call starts the hook. Later calls write to shared memory, and never wait for the daemon or the GPU.

    Args:
        step: The step number to show in reports. It is only a label, so it may repeat or go back. Python numbers,
            NumPy scalars and one-element CPU tensors are used. Anything else, such as a GPU tensor, gives no label.
    """
    try:
        if type(step) is int:
            _fast_cells[STEP] = step
        elif step is not None:
            _fast_cells[STEP] = label_of(step)
        _fast_cells[BEATS] = _beats.value = _beats.value + 1
    except (TypeError, ValueError):  # `_fast_cells` is None to ask for the slow path, or the step exceeds 64 bits.
        pass
    else:
        if after_beat is not None:
            after_beat()
        return
    _start()
    count_beat(step)
    _record_calling_thread()
    if _client is not None and _client.timing.at_beat():
        _force_slow_beat()
    if after_beat is not None:
        after_beat()


def count_beat(step: object) -> None:
    """Count a beat without making the caller the training thread. This is also the slow path of `beat`."""
    global _fast_cells
    if (cells := _cells) is not None:
        if step is not None:
            label = label_of(step)
            cells[STEP] = label if abs(label) < 2**63 else shm_layout.NO_STEP
        cells[BEATS] = _beats.value = _beats.value + 1
        if _beats.value >= _SLOW_BEATS:
            _fast_cells = cells


def _record_calling_thread() -> None:
    if _client is not None:
        _client.sampler.thread.follow_caller()


def _force_slow_beat() -> None:
    """Send the next beat down the slow path, to time it, or to find out whether another thread now trains."""
    global _fast_cells
    _fast_cells = None


def label_of(step: Any) -> int:
    """Return the step as an integer, or NO_STEP if it cannot be converted cheaply."""
    # Convert only known types: int() of a GPU tensor would wait for the GPU.
    try:
        library = type(step).__module__.partition(".")[0]
        if isinstance(step, (int, float)) or library == "numpy":
            return int(step) if getattr(step, "ndim", 0) == 0 else shm_layout.NO_STEP
        if library == "torch" and step.device.type == "cpu":
            return int(step.item())
    except Exception as error:
        from watchdog.hook.isolation.signal_errors import passes_through_a_handler

        if passes_through_a_handler(error.__traceback__):
            raise
    return shm_layout.NO_STEP


def should_save(every: object = None) -> SaveRequest | Literal[False]:
    """Return a request to save a checkpoint now, or False. Call it once in every step, on every rank.

        if request := watchdog.should_save(every="15m"):
            with request:
                save(step)

    Every rank gets a request at the same call, or none does. Calls are counted, so the step's label does not matter.
    An ordinary call only writes to shared memory. While a save is being agreed, a call may wait for the other ranks,
    by default for up to 10 s. If neither the daemons nor torch's store answer, it may wait for 5 minutes more.

    Args:
        every: Also ask for a save when this much time has passed since the last one: seconds, a `timedelta`, or a
            duration such as "15m". "off" ends that, and None changes nothing.
    """
    global _save_calls
    _save_calls += 1
    try:
        _save_cells[SAVE_CALLS] = _save_calls
        if not _save_cells[SAVE_ORDERED] and (every is None or every == _every):
            return False
    except Exception:  # `_save_cells` is None to ask for the slow path, or `every` cannot be compared.
        pass
    return _should_save_slowly(every)


def _should_save_slowly(every: object) -> SaveRequest | Literal[False]:
    global _save_cells, _every
    _start()
    _save_cells, _every = _cells, _every if every is None else every
    if _client is None:
        return False
    saves = _client.saves()
    if every is not None:
        saves.set_interval(every)
    _client.cells[SAVE_CALLS] = _save_calls
    return saves.at_call(_save_calls)


def _forget_save_calls() -> None:
    global _save_cells, _save_calls, _every
    _save_cells, _save_calls, _every = None, 0, None


def init(job: str | None = None, rank: int | None = None, world_size: int | None = None, daemon: bool = False) -> None:
    """Start watching this rank before its first beat. Optional.

    With it, a hang during start-up is ended too, after the `startup` timeout. Call it before `init_process_group()`,
    so that it can turn on torch's Flight Recorder where that is off by default.

    Args:
        job: The job's name, the same on every rank. Overrides MESHDOG_JOB.
        rank: This process's global rank. Overrides torch.distributed and the launcher's variables.
        world_size: The number of ranks in the job. Overrides them too.
        daemon: Start a daemon for this node's ranks (a sidecar), and wait until it is ready. Use it on platforms
            where you cannot put `meshdog run` in front of the command.
    """
    _reactivate()
    _start({"job": job, "rank": rank, "world_size": world_size}, daemon)
    if _client is not None:
        from watchdog.hook.collectives import recorder_settings

        _client.called_init = True
        recorder_settings.turn_on_here()
        if not _beats.value:
            _record_calling_thread()


def join(
    rank_and_size: tuple[int, int] | None, forked_too: bool = True, is_worker: bool = False, init_method: str = ""
) -> HookClient | None:
    """Start the hook for an integration or for automatic beats, and return its client if it runs.

    `rank_and_size` is a hint, which torch.distributed and the arguments of `init()` override. With `forked_too`, the
    forked child of a rank becomes a rank too. `is_worker` says that the process may be a pool's worker.
    `init_method` is the URL at which the ranks are about to meet.
    """
    if forked_too:
        _reactivate()
    _start({"hint": rank_and_size, "is_worker": is_worker, "init_method": init_method})
    if not _beats.value:
        _record_calling_thread()
    return _client


def current_client() -> HookClient | None:
    return _client


def started_client() -> HookClient | None:
    """Start the hook if this is the first call, and return its client if it runs."""
    if _cells is None:
        _start()
    return _client


def _reactivate() -> None:
    """Let the forked child of a rank start its own hook. Until then, its calls have no effect."""
    global _cells, _fast_cells, _is_inert
    if _is_inert:
        _cells, _fast_cells, _beats.value, _is_inert = None, None, 0, False
        _forget_save_calls()


def done() -> None:
    """Report that this rank has finished training, and that only teardown remains. Optional.

    If the rank dies afterwards, that is not a crash. A later `beat()` cancels this call.
    """
    _start()
    if _cells is not None:
        _cells[shm_layout.DONE_AT] = _cells[BEATS] + 1


def ignore_further_beats() -> None:
    """Send all further beats to memory that no daemon reads, so that they do not cancel `done()`."""
    global _cells, _fast_cells
    _cells = _fast_cells = _private_cells()


def abort(reason: object = "", restart: bool = True) -> NoReturn:
    """End the job on every node, for example when the loss is NaN. Never returns.

    This process flushes stdout and stderr and exits through `os._exit`, so no `finally` block or exit handler runs.
    It exits even if no daemon is running.

    Args:
        reason: The text to print on stderr and to show in the report.
        restart: Whether the job should be restarted. The exit status is 75 if so, and 76 if not.
    """
    try:
        from watchdog.common import termination_message
        from watchdog.common.stderr import expect_job_output, flush_streams, print_notice

        flush_streams()
        expect_job_output()
        print_notice(f"this rank aborts the job: {reason}")
        _start()
        if _client is not None:
            _client.report_abort(str(reason), bool(restart))
        if _client is None or _client.cells[shm_layout.REASON_UNWRITTEN]:
            termination_message.write(f"meshdog: a rank aborted the job: {reason}", recoverable=bool(restart))
    finally:
        # Not SystemExit: it can be caught, and ends only the thread that raises it.
        os._exit(shm_layout.EXIT_RETRY if restart else shm_layout.EXIT_FINAL)


class phase:
    """Give a slow part of the job, such as an evaluation or a checkpoint, its own timeout.

    Use it as a context manager or as a decorator:

        with watchdog.phase("checkpoint", timeout="20m", protect=True):
            save(model)

        @watchdog.phase
        def evaluate(): ...

    Phases nest, and the innermost one's timeout applies. If several threads are in phases, the longest timeout
    applies. A decorated generator is in the phase while it runs, and not while it is suspended at a `yield`.

    Args:
        name: The name to show in reports. A decorator without brackets uses the function's name.
        timeout: Seconds, a `timedelta`, a duration such as "20m", or "off" for no limit. The default is the job's
            `busy` timeout, which is also used, with a warning, if the value is invalid.
        protect: If the job breaks while this rank is working in the phase, let the rank finish the phase, within
            its timeout, before it is killed.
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
        if _client is not None:
            _client.phases.enter(self)

    def __exit__(self, kind: object = None, *details: object) -> None:
        if _client is not None:
            _client.phases.leave(self, has_failed=kind is not None and kind is not SystemExit)

    def __call__(self, function: F) -> F:
        from watchdog.hook.decorators import run_within

        return run_within(self, function)  # type: ignore[no-any-return]


def _start(given: dict[str, Any] | None = None, daemon: bool = False) -> None:
    """Start the hook if this is the first call. If it already runs, apply `given` to the rank's identity."""
    global _cells, _client, _handles_forks
    if _client is not None and given:
        _client.identity.override(given)
        if daemon:
            _client.start_sidecar_if_unwatched()
    if _cells is not None or not _starting.acquire(blocking=False):
        return
    try:
        from watchdog.hook.start import start_client

        _client = start_client(given or {}, daemon, _force_slow_beat)
        if _client is not None and not _handles_forks:
            _handles_forks = True
            os.register_at_fork(before=_around_fork, after_in_parent=_around_fork, after_in_child=_after_fork_in_child)
    except Exception as error:
        _print_not_watched(error)
    finally:
        _cells = _client.cells if _client is not None else _private_cells()
        _starting.release()


def _print_not_watched(error: Exception) -> None:
    """Print that the hook failed to start. This imports nothing, because an import may be what failed."""
    try:
        if sys.__stderr__ is not None and os.get_inheritable(2):
            when = sys.modules["time"].strftime("%Y-%m-%d %H:%M:%S %Z")  # Python imports `time` as it starts.
            start = "\n" if "tqdm.std" in sys.modules else ""  # A progress bar leaves its line unfinished.
            os.write(2, f"{start}meshdog: this process is not watched: the hook failed: {error!a} [{when}]\n".encode())
    except Exception:
        pass


def _private_cells() -> memoryview:
    """Return cells that no daemon reads, so that the calls still work when the hook is not running."""
    return memoryview(bytearray(shm_layout.SIZE)).cast("q")


def _around_fork() -> None:
    if _client is not None:
        _client.hide_from_fork()


def _after_fork_in_child() -> None:
    """Drop the parent's hook in a forked child.

    If the parent is its job's only rank, the child may be a sweep's trial or a rank itself, so its first call starts
    a new hook. The child of any other rank is inert.
    """
    global _cells, _fast_cells, _client, _is_inert, checks
    if _client is not None:
        _client.abandon()
        checks = None
        _is_inert = not _client.identity.is_alone
        _cells, _fast_cells, _beats.value, _client = _private_cells() if _is_inert else None, None, 0, None
        _forget_save_calls()
