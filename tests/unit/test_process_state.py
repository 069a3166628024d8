"""The kernel function in which a process sleeps, as the evidence names it."""

import os

import pytest

from collectors import processes


@pytest.mark.parametrize(
    ("wchan", "name"),
    [("0", ""), ("do_wait", "do_wait"), ("poll_schedule_timeout.constprop.0", "poll_schedule_timeout")],
)
def test_a_wait_channel_is_named_without_the_compilers_suffix(monkeypatch, wchan, name):
    process, read_text = processes.find(os.getpid()), processes.read_text
    monkeypatch.setattr(processes, "read_text", lambda path: wchan if path.endswith("/wchan") else read_text(path))
    assert process.state().wait_channel == name
