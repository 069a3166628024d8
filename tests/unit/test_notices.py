"""Lines for the job's own stderr."""

import asyncio
import os
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from harness.desks import on_a_loop

from watchdog.daemon import background, notices
from watchdog.daemon.background import in_thread, until


def test_a_verdict_that_comes_while_a_warning_is_written_follows_it_once(tmp_path):
    path = tmp_path / "stderr"

    async def tell_both(ranks):
        await asyncio.gather(notices.tell(ranks, "warning\n"), notices.tell(ranks, "verdict\n"))
        await until(lambda: "verdict" in path.read_text(), 10)

    with open(path, "ab") as file:
        asyncio.run(tell_both([SimpleNamespace(uid=0, stderr_fd=file.fileno())] * 2))
    assert path.read_text() == "warning\nverdict\n"


@pytest.fixture
def no_threads():
    refusal = RuntimeError("can't start new thread")
    with mock.patch.object(background, "_spare", []), mock.patch.object(threading.Thread, "start", side_effect=refusal):
        yield


@on_a_loop
async def test_a_thread_that_cannot_start_is_an_os_error_on_its_future(no_threads):
    future = in_thread(print)
    with pytest.raises(OSError, match="thread"):
        await future


@on_a_loop
async def test_a_notice_without_a_thread_leaks_no_descriptor_and_logs_no_traceback(no_threads, tmp_path, caplog):
    with open(tmp_path / "stderr", "ab") as file:
        before = len(os.listdir("/proc/self/fd"))
        await notices.tell([SimpleNamespace(uid=0, stderr_fd=file.fileno())], "verdict\n")
        assert await until(lambda: caplog.text, 10)
        assert len(os.listdir("/proc/self/fd")) <= before
    assert "Traceback" not in caplog.text


@on_a_loop
async def test_one_stderr_that_fails_does_not_silence_the_others(tmp_path):
    path = tmp_path / "stderr"
    with open(path, "ab") as file:
        await notices.tell([SimpleNamespace(uid=0, stderr_fd=fd) for fd in (2**20, file.fileno())], "verdict\n")
        assert await until(path.read_text, 10)
