"""The query of NCCL's RAS port, against a server on loopback."""

import asyncio

import pytest
from harness import ras_server

from collectors import ras


def query(world_size=4, frozen=0, report_after_s=0):
    """Return the report and the commands received. The first `frozen` connections land on ranks that never answer."""
    commands, connections = [], []

    async def answer(reader, writer):
        connections.append(writer)
        if len(connections) <= frozen:
            return
        async for line in reader:
            commands.append(line.decode().strip())
            if commands[-1].endswith("STATUS"):
                break
            writer.write(b"SERVER PROTOCOL 2\n" if line.startswith(b"CLIENT") else b"OK\n")
        await asyncio.sleep(report_after_s)
        writer.write((ras_server.JSON if "SET FORMAT json" in commands else ras_server.TEXT).encode())
        writer.close()

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            try:
                return await ras.fetch(server.sockets[0].getsockname(), world_size)
            finally:
                for writer in connections:
                    writer.close()

    return ras.parse(asyncio.run(run())), commands


@pytest.mark.parametrize(("world_size", "last"), [(512, ["SET FORMAT json", "VERBOSE STATUS"]), (513, ["STATUS"])])
def test_a_large_job_is_asked_for_the_brief_text(world_size, last):
    report, commands = query(world_size)
    assert commands == ["CLIENT PROTOCOL 2", "TIMEOUT 1", *last]
    assert "incomplete" in [problem.kind for problem in report.problems]


def test_unanswered_handshakes_do_not_shorten_the_time_for_the_report(monkeypatch):
    monkeypatch.setattr(ras, "_REPORT_S", 1)
    assert query(frozen=2, report_after_s=0.2)[0].problems


def test_the_comma_that_nccl_2_28_leaves_out_of_a_missing_rank_is_put_in():
    valid = ras_server.JSON.replace('"status"', '"nvml_dev": 3,\n\n  "status"')
    ranks, heading, missing = valid.partition('"missing_ranks"')
    broken = ranks + heading + missing.replace('"nvml_dev": 3,', '"nvml_dev": 3')
    assert broken != valid
    assert ras.parse(broken.encode()) == ras.parse(valid.encode())
    assert (("10.0.0.12", 977),) in [problem.processes for problem in ras.parse(broken.encode()).problems]
