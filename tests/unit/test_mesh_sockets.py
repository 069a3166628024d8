"""The mesh's real sockets, on loopback."""

import asyncio
import contextlib
import math
import resource
import socket

from harness.dispatchers import on_a_loop
from harness.processes import free_port

from watchdog.core.mesh.wire import Echo
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock, until
from watchdog.daemon.net.mesh_transport import MeshTransport

ECHO = Echo("you", "me", "")


def new_mesh():
    return MeshTransport(("127.0.0.1", free_port()), [b"k" * 16], True, SetupProblems())


@contextlib.asynccontextmanager
async def serving():
    async def answer(request):
        return True if request.to == "you" else None

    mesh = new_mesh()
    await mesh.start(answer)
    with contextlib.closing(mesh):
        yield mesh


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@on_a_loop
async def test_a_mesh_without_descriptors_logs_it_once_and_then_serves_again(caplog):
    async with serving() as mesh:
        with socket.create_connection(mesh.address), socket.create_connection(mesh.address), no_descriptors():
            assert await until(lambda: caplog.records, 10)
        assert await mesh.call(mesh.address, ECHO, bool, 10)
    assert [("Too many open files" in record.message, record.exc_info) for record in caplog.records] == [(True, None)]


def reachability_of(mesh, address):
    """Return whether the other kernel answered, whether it only queued the call, and whether calls go unanswered."""
    check = mesh.reachability.check("you", address, clock())
    return math.isfinite(check.answered_s), check.queued, math.isfinite(check.unanswered_s)


@on_a_loop
async def test_a_kernel_that_refuses_and_a_daemon_that_knows_no_such_member_are_both_answers():
    async with serving() as mesh:
        for address in (("127.0.0.1", free_port()), mesh.address):
            assert await mesh.call(address, Echo("another", "me", ""), bool, 10) is None
            assert reachability_of(mesh, address) == (True, False, False)


@on_a_loop
async def test_a_kernel_accepts_for_a_frozen_daemon_until_its_queue_is_full():
    async with serving() as mesh:
        with socket.create_server(("127.0.0.1", 0), backlog=0) as frozen:
            for calls, is_full in ((1, False), (8, True)):
                answers = await asyncio.gather(*(mesh.call(frozen.getsockname(), ECHO, bool, 1) for _ in range(calls)))
                assert answers == [None] * calls
                assert reachability_of(mesh, frozen.getsockname()) == (True, True, is_full)


@on_a_loop
async def test_a_call_without_a_descriptor_records_nothing_about_the_other_node():
    async with serving() as mesh:
        began = clock()
        with no_descriptors():
            assert await mesh.call(mesh.address, ECHO, bool, 10) is None
        assert reachability_of(mesh, mesh.address) == (False, False, False)
        assert mesh.reachability.failed_here_at >= began
