"""Lines for the job's own stderr."""

import asyncio
import re
from types import SimpleNamespace

from harness.dispatchers import on_a_loop

from watchdog.daemon.base.tasks import until
from watchdog.daemon.ranks import stderr_writer


def test_a_verdict_that_comes_while_a_warning_is_written_follows_it_once(tmp_path):
    path = tmp_path / "stderr"

    async def write_both(ranks):
        await asyncio.gather(stderr_writer.write(ranks, "warning\n"), stderr_writer.write(ranks, "verdict\n"))
        await until(lambda: "verdict" in path.read_text(), 10)

    with open(path, "ab") as file:
        asyncio.run(write_both([SimpleNamespace(uid=0, hook=SimpleNamespace(stderr_fd=file.fileno()))] * 2))
    assert re.fullmatch(r"\nwarning \[[^]]+\]\n\nverdict \[[^]]+\]\n", path.read_text())


@on_a_loop
async def test_one_stderr_that_fails_does_not_silence_the_others(tmp_path):
    path = tmp_path / "stderr"
    with open(path, "ab") as file:
        await stderr_writer.write(
            [SimpleNamespace(uid=0, hook=SimpleNamespace(stderr_fd=fd)) for fd in (2**20, file.fileno())], "verdict\n"
        )
        assert await until(path.read_text, 10)
