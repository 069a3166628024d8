"""How the hook classifies a real thread: the kind of call that it is in, and whether it runs Python."""

import ctypes
import functools
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from harness.processes import wait_for

from watchdog.core.samples import Call
from watchdog.hook.introspection import call_kinds, frames
from watchdog.hook.introspection.training_thread import TrainingThread


class Handle:
    """A fake work handle, whose methods are native calls that block until the lock is released."""

    def __init__(self):
        self.lock = threading.Lock()
        self.lock.acquire()
        self.item = self.wait = self.compute = self.lock.acquire


def kinds_seen(source, file="train.py"):
    """Run one line of source in a thread, and return the kinds of call that the hook sees it in."""
    handle, names = Handle(), {"time": time}
    is_over = []
    handle.is_completed = handle.query = is_over.__len__
    handle.lookup = SimpleNamespace(query=functools.partial(next, iter(is_over.__len__, None)))
    exec(compile(f"def run(handle, os):\n  handle.started()\n  {source}", file, "exec"), names)
    started = threading.Event()
    handle.started = started.set
    thread = threading.Thread(target=names["run"], args=(handle, handle))
    thread.start()
    try:
        started.wait()
        wait_for(lambda: sys._current_frames()[thread.ident].f_lineno >= 3, "the call")
        wait_for(lambda: sys._current_frames()[thread.ident].f_code.co_name == "run", "the call")
        return {call_kinds.kind_of(time.sleep(0.01) or frames.frame_of(thread.ident)) for _ in range(3)}
    finally:
        is_over.append(True)
        handle.lock.release()
        thread.join()


@pytest.mark.parametrize(
    ("source", "file", "kind"),
    [
        ("handle.item()", "train.py", Call.SYNCHRONIZE),
        ("print(end=str(handle.item())[:0])", "train.py", Call.SYNCHRONIZE),
        ("handle.compute() or handle.item()", "train.py", Call.OTHER),
        ("handle.wait()", "train.py", Call.WAIT),
        ("os.wait()", "train.py", Call.OTHER),
        ("handle.wait()", "/env/torch/distributed/pipelining/schedules.py", Call.COMMUNICATION),
        ("handle.compute()", "/env/torch/distributed/pipelining/stage.py", Call.OTHER),
        ("handle.compute()", "/env/torch/distributed/distributed_c10d.py", Call.COMMUNICATION),
        ("while not handle.is_completed(): pass", "train.py", Call.WAIT),
        ("while not handle.query(): time.sleep(0.001)", "train.py", Call.WAIT),
        ("while not handle.lookup.query(handle): pass", "train.py", Call.OTHER),
        ("while not handle.is_completed(): sum(range(100))", "train.py", Call.OTHER),
    ],
)
def test_the_kind_of_call(source, file, kind):
    assert kinds_seen(source, file) == {kind}


def moves_seen(activity):
    """Run `activity`, and return for each of several samples whether this thread had run since the previous one."""
    assert threading.current_thread() is threading.main_thread()
    watched, done, moves = TrainingThread(), threading.Lock(), []
    done.acquire()
    began = threading.Event()

    def sample():
        began.wait()
        for _ in range(12):
            before = watched.ran_at
            time.sleep(0.03)
            watched.sample(closely=True)
            moves.append(watched.ran_at > before)
        done.release()

    threading.Thread(target=sample).start()
    began.set()
    activity(done)
    return moves[6:]


def test_a_tight_loop_moves_although_it_is_always_seen_at_one_instruction():
    def loop(done):
        usleep = ctypes.CDLL(None).usleep
        while done.locked():
            usleep(2000)

    assert any(moves_seen(loop))


def test_a_thread_in_one_native_call_stands_still():
    assert not any(moves_seen(lambda done: done.acquire()))


def test_the_hook_and_the_judge_have_the_same_names_for_calls():
    for name in ("COMMUNICATION", "WAIT", "SYNCHRONIZE", "BACKWARD", "OTHER"):
        assert getattr(call_kinds, name) == getattr(Call, name)
