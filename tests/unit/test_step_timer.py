"""What the hook takes a sampled stack for, and that timing a beat hides no exception of the program's."""

import os
import signal
import sys
import threading

import pytest

from watchdog.common import shm_layout
from watchdog.hook.introspection import frames
from watchdog.hook.timing import beats
from watchdog.hook.timing.activities import activity_of
from watchdog.hook.timing.step_timer import StepTimer


def function(name, file, body="return inner()"):
    """Return a function that calls the next one, as if it were written in that file."""
    scope = {}
    exec(compile(f"def {name}(inner):\n    {body}", file, "exec"), scope)
    return scope[name]


def purpose(*calls):
    """Return what the innermost of these calls, made by a training loop, counts as."""
    found = []

    def look():
        found.append(frames.frame_of(threading.get_ident()).caller)
        return ()

    call = look
    for name, file, *body in reversed(calls):
        call = (lambda outer, inner: lambda: outer(inner))(function(name, file, *body), call)
    call()
    return activity_of(found[0], {id(sys._getframe().f_code)}).running


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([("get_batch", "train.py")], "input"),
        ([("__next__", "torch/utils/data/dataloader.py"), ("forward", "torch/nn/modules/module.py")], "input"),
        ([("train_step", "train.py")], "work"),
        ([("get_batch_loss_metrics", "train.py")], "work"),
        ([("get_batch", "train.py"), ("forward", "torch/nn/modules/module.py")], "work"),
    ],
)
def test_what_counts_as_input(calls, expected):
    assert purpose(*calls) == expected


@pytest.fixture
def timer():
    timer = StepTimer(memoryview(bytearray(shm_layout.SIZE)).cast("q"), threading.RLock())
    timer.extend(10)
    return timer


def test_an_error_of_the_hook_is_hidden_from_the_program(timer, monkeypatch):
    monkeypatch.setattr(beats, "issued", lambda: 1 / 0)
    timer.at_beat()
    assert not timer._log.beats


@pytest.mark.parametrize("handler", [lambda number, frame: 1 / 0, lambda *_: 1 / 0])
def test_an_exception_from_a_signal_handler_reaches_the_program(timer, monkeypatch, handler):
    monkeypatch.setattr(beats, "issued", lambda: [os.kill(os.getpid(), signal.SIGUSR2), *range(3)][1])
    earlier = signal.signal(signal.SIGUSR2, handler)
    try:
        with pytest.raises(ZeroDivisionError):
            timer.at_beat()
    finally:
        signal.signal(signal.SIGUSR2, earlier)


def test_beats_in_a_phase_are_not_timed(timer):
    assert timer.wants_beats
    timer._cells[shm_layout.PHASE_BUDGET_MS] = 1000
    assert not timer.wants_beats
