"""Automatic beats, for a script that never imports `watchdog`. `meshdog run` installs them when torch is imported.

A process becomes a rank when it joins a process group or steps an optimizer. Launchers and loader workers do neither.
Keep the name `watchdog.hook.automatic.Automatic`: `meshdog run` may be of another release than the trainer's package.
"""

import contextlib
import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from watchdog.common import shm_layout, sockets
from watchdog.hook import calls, check_calls
from watchdog.hook.collectives import recorder_settings
from watchdog.hook.saves import signals

_STARTUP_COLLECTIVES = 10  # Collectives count as beats only after this many: the first ones belong to start-up.
_ALONE = (0, 1)  # Rank 0 of world size 1.
_OTHER_FRAMEWORKS = ("horovod", "torch_xla", "mpi4py")  # These connect ranks without a process group.


class Automatic:
    """Beats at optimizer steps, or at collectives if no optimizer has stepped, until the script itself beats."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)  # Since torch 2.3.
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._has_stepped = self._stepped_compiled = False
        self._completed = 0
        self._counted: int | None = None  # The step of the last automatic beat, until another kind of beat follows.
        self._capturing: weakref.ref[Any] | None = None
        # The CUDA graphs that have captured an optimizer step, each with its optimizer.
        self._stepping_graphs: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        """Hook into torch's optimizer steps, process group set-up, CUDA graphs and loader workers."""
        signals.hold_in_relatives()
        with contextlib.suppress(ImportError, AttributeError):
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self._after_step)
        # init_process_group() looks these two names up when it runs, so patching works even if it is already imported.
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        for name, callback in (("rendezvous", self._before_rendezvous), ("_update_default_pg", self._on_default_group)):
            if hasattr(c10d, name):
                setattr(c10d, name, _preceded_by(callback, getattr(c10d, name)))
        graph = getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
        hooks = {"capture_begin": self._begin_capture, "capture_end": self._end_capture, "replay": self._before_replay}
        for name in hooks.keys() & vars(graph or object):
            setattr(graph, name, _preceded_by(hooks[name], getattr(graph, name)))

    def _begin_capture(self, graph: Any, *arguments: object, **options: object) -> None:
        self._capturing = weakref.ref(graph)

    def _end_capture(self, graph: Any) -> None:
        self._capturing = None

    def _before_replay(self, graph: Any) -> None:
        """Count a CUDA graph's replay as a step if the graph contains an optimizer step, and otherwise as progress.

        Nothing else shows a replay: it runs no optimizer hook, and the Flight Recorder does not record it.
        """
        if (optimizer := self._stepping_graphs.get(graph)) is not None:
            self._count_step(optimizer() or graph)
        elif (client := calls.current_client()) is not None:
            client.cells[shm_layout.REPLAYS] += 1

    def _before_rendezvous(self, url: str, rank: int = -1, world_size: int = -1, **options: object) -> None:
        recorder_settings.turn_on_here()
        self._join((rank, world_size) if 0 <= rank < world_size else None, init_method=url)

    def _on_default_group(self, group: Any) -> None:
        if group is not None:
            self._join((group.rank(), group.size()))
            if group.size() > 1:
                self._watch_all_models()

    def _watch_all_models(self) -> None:
        """Watch every DDP and FSDP2 model from now on. None can have been made before the first process group."""
        if calls.current_client() is not None and (checks := check_calls.start_checks()) is not None:
            from watchdog.hook.checks import torch_hooks

            checks.models.watch_all()
            torch_hooks.install(self._torch)

    def _join(self, rank_and_size: tuple[int, int] | None, forked_too: bool = True, init_method: str = "") -> None:
        """Start the hook with this rank and world size, and turn automatic beats on if there has been no beat."""
        if calls.current_client() is None and _is_checkpoint_writer():
            return
        is_worker = calls.current_client() is None and _looks_like_a_worker()
        if (client := calls.join(rank_and_size, forked_too, is_worker, init_method)) is not None:
            client.on_tick = self._tick
            if not client.cells[shm_layout.BEATS]:
                client.cells[shm_layout.AUTOMATIC] = 1

    def _after_step(self, optimizer: Any, *arguments: object) -> None:
        if self._is_compiling():
            # Only set a flag, as anything more would break the graph. Every compiled step sets it, and `_tick` beats.
            self._stepped_compiled = True
            return
        try:
            if calls.current_client() is None:
                # Tasks of one srun that do not communicate are separate jobs, so ignore Slurm's rank for them.
                joined = any(name in sys.modules for name in _OTHER_FRAMEWORKS)
                self._join(None if joined else _ALONE, forked_too=False)
            if self._capturing is not None and (graph := self._capturing()) is not None:
                self._stepping_graphs[graph] = weakref.ref(optimizer)
            else:
                self._count_step(optimizer)
        except Exception:
            pass

    def _count_step(self, optimizer: Any) -> None:
        self._steps[optimizer] = steps = self._steps.get(optimizer, 0) + 1
        self._has_stepped = True
        self._beat_if_automatic(steps - 1, calls.beat)

    def _tick(self) -> None:
        """Beat for compiled steps, or for collectives if no optimizer has stepped. Runs on the hook's thread."""
        if self._stepped_compiled:
            self._stepped_compiled, self._has_stepped = False, True
            self._beat_if_automatic(None, calls.count_beat)
        if (client := calls.current_client()) is None:
            return
        # BEATS can equal AUTOMATIC in the middle of an automatic beat. If it is higher, the script has called `beat()`.
        if client.called_init or client.cells[shm_layout.BEATS] > client.cells[shm_layout.AUTOMATIC]:
            client.identity.is_worker = False  # The script calls `watchdog` itself, so drop what we guessed.
            client.identity.hint = None if client.identity.hint is _ALONE else client.identity.hint
        client.cells[shm_layout.BEATS_ARE_COLLECTIVES] = not (client.called_init or self._has_stepped)
        if client.called_init or self._has_stepped:
            return
        completed = client.cells[shm_layout.COLLECTIVES_COMPLETED]
        if completed != self._completed and completed >= _STARTUP_COLLECTIVES:
            self._beat_if_automatic(None, calls.count_beat)
        self._completed = completed

    def _beat_if_automatic(self, step: int | None, beat: Callable[[int | None], None]) -> None:
        """Beat, unless the script calls `beat()` or has finished. A beat would cancel `done()` or the shutdown."""
        if (client := calls.current_client()) is None:
            return
        cells = client.cells
        is_automatic = shm_layout.beats_are_automatic(cells)
        if self._counted is not None and (step is None or not is_automatic):
            # A beat with no step leaves the last one in place, where our count would pass for the script's step.
            if cells[shm_layout.STEP] == self._counted:
                cells[shm_layout.STEP] = shm_layout.NO_STEP
            self._counted = None
        if is_automatic and not (cells[shm_layout.DONE_AT] or cells[shm_layout.SHUTDOWN_AT]):
            self._counted = step
            beat(step)
            cells[shm_layout.AUTOMATIC] = cells[shm_layout.BEATS] + 1


def _is_checkpoint_writer() -> bool:
    """Return whether this is the process in which `async_save` writes. It joins a process group, but is no rank."""
    callers = traceback.walk_stack(sys._getframe())
    return any("torch/distributed/checkpoint/" in frame.f_code.co_filename for frame, _ in callers)


def _looks_like_a_worker() -> bool:
    """Return whether this process runs under Ray, or has a Python ancestor other than torchrun.

    It may then be a worker of a pool or a sweep, whose parent may leave it idle or kill it on purpose.
    """
    pythons, pid = 0, os.getppid()
    with contextlib.suppress(OSError, ValueError):
        while pid > 1 and str(pid) != os.environ.get(sockets.UNDER_RUN):
            pythons += os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    return pythons > ("TORCHELASTIC_RUN_ID" in os.environ) or "RAY_RAYLET_PID" in os.environ


def _preceded_by(callback: Any, call: Any) -> Any:
    """Return a wrapper that runs `callback` before `call`, with the same arguments, and ignores its errors."""

    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            callback(*args, **kwargs)
        return call(*args, **kwargs)

    return wrapper
