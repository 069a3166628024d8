"""Detects from the stack whether this process is a pool's worker, and whether its current task trains."""

from collections.abc import Mapping
from types import CodeType

from watchdog.common import shm_layout
from watchdog.hook.introspection.frames import Frame, calls_of, outwards

# The name of each pool's worker loop, with the path suffixes of the files that define it.
_PROCESS_POOLS = {
    "_process_worker": ("concurrent/futures/process.py", "loky/process_executor.py"),
    "worker": ("multiprocessing/pool.py", "multiprocess/pool.py"),
    "workloop": ("billiard/pool.py",),
}
_THREAD_POOLS = {
    "_worker": ("concurrent/futures/thread.py", "distributed/threadpoolexecutor.py"),
    "worker": ("multiprocessing/pool.py",),
}
_RAY = {"main_loop": ("ray/_private/worker.py",)}
_QUEUE_FILES = ("/queues.py", "/connection.py", "/synchronize.py", "/managers.py")
_QUEUE_PACKAGES = ("/multiprocessing/", "/multiprocess/", "/loky/", "/billiard/")
_POOL_PACKAGES = (*_QUEUE_PACKAGES, "/concurrent/futures/", "/joblib/", "/celery/")
_WAITING_FILES = ("/selectors.py", "/queue.py", "/threading.py")


class TaskTracker:
    """Tells whether a process pool's worker has finished the task in which it trained.

    After that it need not beat while it waits for a task or, in a job of one rank, while it runs another.
    """

    def __init__(self, frame: Frame | None) -> None:
        self._beats = 0
        self._task = self._training_task = _task_of(frame)  # Code of the latest task, and of the last with a beat.
        self._has_finished = False  # Whether the last task with a beat has ended.

    def sample(self, frame: Frame | None, beats: int, is_done: bool, is_alone: bool) -> int:
        """Take a new sample of the training thread, and return the value of the BETWEEN_TASKS cell."""
        task = _task_of(frame)
        if beats != self._beats and task is self._task:  # If the task has changed, the beat may be the earlier task's.
            self._training_task, self._has_finished = task, False
        self._beats, self._task = beats, task
        if _is_in(_outside_queues(frame), _PROCESS_POOLS) or _is_in(frame, _RAY):
            self._has_finished = True
            return shm_layout.WAITS_FOR_A_TASK
        if not is_alone:
            return 0
        if is_pool_worker(frame):
            self._has_finished |= is_done or task is not self._training_task
            return shm_layout.MAY_HAVE_A_TASK if self._has_finished else 0
        return shm_layout.MAY_HAVE_A_TASK if _may_be_in_a_hand_made_pool(frame) else 0


def is_pool_worker(main: Frame | None) -> bool:
    """Return whether this main thread's stack is a process pool worker's. Killing one breaks the whole pool."""
    return any(_is_in(frame, _PROCESS_POOLS) for frame in calls_of(main, _PROCESS_POOLS))


def is_idle_pool_thread(frame: Frame | None) -> bool:
    """Return whether the stack is that of a thread pool's worker that waits for a task."""
    return _is_in(_outside_queues(frame), _THREAD_POOLS)


def _task_of(innermost: Frame | None) -> CodeType | None:
    """Return the outermost function that a process pool has called and that is not the pool's own."""
    task = None
    for frame in outwards(innermost) if is_pool_worker(innermost) else ():
        if _is_in(frame, _PROCESS_POOLS):
            return task
        if not any(package in frame.file for package in _POOL_PACKAGES):
            task = frame.code
    return None


def _may_be_in_a_hand_made_pool(frame: Frame | None) -> bool:
    """Return whether the stack is that of a `multiprocessing` child that waits on a queue."""
    caller = _outside_queues(frame)
    if caller is None or caller is frame or "torch/utils/data/" in caller.file:
        return False
    files = [outer.file for outer in outwards(frame)]
    return any(map(_is_process_queue, files)) and any(file.endswith("multiprocessing/process.py") for file in files)


def _outside_queues(frame: Frame | None) -> Frame | None:
    """Return the innermost frame that is not part of a queue."""
    while frame is not None and (frame.file.endswith(_WAITING_FILES) or _is_process_queue(frame.file)):
        frame = frame.caller
    return frame


def _is_process_queue(file: str) -> bool:
    return file.endswith(_QUEUE_FILES) and any(package in file for package in _QUEUE_PACKAGES)


def _is_in(frame: Frame | None, functions: Mapping[str, tuple[str, ...]]) -> bool:
    return frame is not None and frame.file.endswith(functions.get(frame.function, ()))
