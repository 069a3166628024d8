"""Watching a script that never imports `watchdog`. `meshdog run` has this installed once torch is imported.

A process becomes a rank when it joins a process group or steps an optimizer. Launchers and loader workers do neither.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from watchdog.common import shm_layout, sockets
from watchdog.hook import calls
from watchdog.hook.collectives import recorder_settings

_COLLECTIVES_OF_START_UP = 10
_ALONE = (0, 1)
_JOINED_WITHOUT_TORCH = ("horovod", "torch_xla", "mpi4py")


class Automatic:
    def __init__(self, torch: Any) -> None:
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)  # Since torch 2.3.
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._has_stepped = self._stepped_compiled = False
        self._completed = 0
        self._capturing: weakref.ref[Any] | None = None
        self._stepping_graphs: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        with contextlib.suppress(ImportError, AttributeError):
            sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self._after_step)
        # Both are looked up by init_process_group() as it runs, however that was imported.
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        for name, note in (("rendezvous", self._before_rendezvous), ("_update_default_pg", self._with_group)):
            if hasattr(c10d, name):
                setattr(c10d, name, _preceded_by(note, getattr(c10d, name)))
        graph = getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
        notes = {"capture_begin": self._begin_capture, "capture_end": self._end_capture, "replay": self._before_replay}
        for name in notes.keys() & vars(graph or object):
            setattr(graph, name, _preceded_by(notes[name], getattr(graph, name)))

    def _begin_capture(self, graph: Any, *arguments: object, **options: object) -> None:
        self._capturing = weakref.ref(graph)

    def _end_capture(self, graph: Any) -> None:
        self._capturing = None

    def _before_replay(self, graph: Any) -> None:
        """A replay runs no Python hook and leaves no record. It is a step if it holds one, and progress otherwise."""
        if (optimizer := self._stepping_graphs.get(graph)) is not None:
            self._count_step(optimizer() or graph)
        elif (link := calls.current_link()) is not None:
            link.cells[shm_layout.REPLAYS] += 1

    def _before_rendezvous(self, url: str, rank: int = -1, world_size: int = -1, **options: object) -> None:
        recorder_settings.turn_on_here()
        self._join((rank, world_size) if 0 <= rank < world_size else None)

    def _with_group(self, group: Any) -> None:
        if group is not None:
            self._join((group.rank(), group.size()))

    def _join(self, place: tuple[int, int] | None, forked_too: bool = True) -> None:
        is_worker = calls.current_link() is None and _is_a_worker()
        if (link := calls.join(place, forked_too, is_worker)) is not None:
            link.on_tick = self._tick
            if not link.cells[shm_layout.BEATS]:
                link.cells[shm_layout.AUTOMATIC] = 1

    def _after_step(self, optimizer: Any, *arguments: object) -> None:
        if self._is_compiling():
            # Compiled code repeats this store at each call. Anything more would break the graph.
            self._stepped_compiled = True
            return
        try:
            if calls.current_link() is None:
                # Tasks that share nothing but their srun are jobs of their own.
                joined = any(name in sys.modules for name in _JOINED_WITHOUT_TORCH)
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
        self._beat(steps - 1, calls.beat)

    def _tick(self) -> None:
        """On the hook's thread. With no optimizer in sight, collectives stand for steps."""
        if self._stepped_compiled:
            self._stepped_compiled, self._has_stepped = False, True
            self._beat(None, calls.count_beat)
        if (link := calls.current_link()) is None:
            return
        # Two beats ahead, since one of ours may be half counted.
        if link.announced or link.cells[shm_layout.BEATS] > link.cells[shm_layout.AUTOMATIC]:
            link.identity.is_worker = False  # The script speaks for itself, so our guesses end.
            link.identity.hint = None if link.identity.hint is _ALONE else link.identity.hint
        link.cells[shm_layout.BEATS_ARE_COLLECTIVES] = not (link.announced or self._has_stepped)
        if link.announced or self._has_stepped:
            return
        completed = link.cells[shm_layout.COLLECTIVES_COMPLETED]
        if completed != self._completed and completed >= _COLLECTIVES_OF_START_UP:
            self._beat(None, calls.count_beat)
        self._completed = completed

    @staticmethod
    def _beat(step: int | None, beat: Callable[[int | None], None]) -> None:
        """Never once the script has beaten for itself, or has finished: a beat would take that back."""
        if (link := calls.current_link()) is None:
            return
        cells = link.cells
        if cells[shm_layout.AUTOMATIC] == cells[shm_layout.BEATS] + 1 and not (
            cells[shm_layout.DONE_AT] or cells[shm_layout.SHUTDOWN_AT]
        ):
            beat(step)
            cells[shm_layout.AUTOMATIC] = cells[shm_layout.BEATS] + 1


def _is_a_worker() -> bool:
    """Of a pool or a sweep, which may leave it idle or kill it: some Python other than torchrun stands above it."""
    pythons, pid = 0, os.getppid()
    with contextlib.suppress(OSError, ValueError):
        while pid > 1 and str(pid) != os.environ.get(sockets.UNDER_RUN):
            pythons += os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    return pythons > ("TORCHELASTIC_RUN_ID" in os.environ) or "RAY_RAYLET_PID" in os.environ


def _preceded_by(note: Any, call: Any) -> Any:
    @functools.wraps(call)
    def noted(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            note(*args, **kwargs)
        return call(*args, **kwargs)

    return noted
