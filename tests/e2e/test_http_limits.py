"""Many or slow HTTP clients must not use up the daemon's file descriptors or its time."""

import asyncio
import contextlib
import json
import resource
import socket
import subprocess
import sys

import psutil
import pytest
from aiohttp import web
from harness.daemons import MESHDOG, Daemon
from harness.processes import clean_env, wait_for

from watchdog.daemon.main import allow_many_files

HALF = b"GET /healthz HTTP/1.1\r\nHost: a\r\n"


def connect(node, data):
    host, port = node.http.split(":")
    client = socket.create_connection((host, int(port)), timeout=30)
    client.sendall(data)
    return client


@pytest.mark.parametrize("sent", [b"", HALF, HALF + b"\r\n"], ids=["silent", "half a request", "kept alive"])
def test_idle_connections_lock_out_neither_a_probe_nor_a_scrape_nor_a_rank(plain, folder, sent):
    allow_many_files()
    node = Daemon(folder, "node0", command=["sh", "-c", 'ulimit -n 128; exec "$@"', "-", *MESHDOG]).ready()
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(connect(node, sent))
        assert node.get("/healthz") == "ok\n"
        assert node.metric("process_open_fds") < 64
        plain("train(lambda: 1 / 0)", nodes=[node], size=2).assert_ended("crash", [1])
    assert "cannot accept" not in node.log


def test_rubbish_and_a_shortage_of_descriptors_leave_one_line_in_the_log(folder):
    node = Daemon(folder, "node0").ready()
    daemon, before = psutil.Process(node.process.pid), node.log
    for rubbish in (b"hello\r\n\r\n", HALF + b"Long: " + b"x" * 9000 + b"\r\n\r\n", HALF + b"no colon\r\n\r\n"):
        with connect(node, rubbish) as client:
            assert b" 400 " in client.recv(100)
    limits = daemon.rlimit(resource.RLIMIT_NOFILE)
    daemon.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with connect(node, HALF + b"\r\n") as client:
        wait_for(lambda: "accept" in node.log, "the log line")
        daemon.rlimit(resource.RLIMIT_NOFILE, limits)
        assert b" 200 " in client.recv(100)
    assert node.log.removeprefix(before).count("accept") == 1


@pytest.mark.parametrize("answered", [0, 1])
def test_a_half_sent_request_is_dropped_in_time_but_a_slow_answer_is_not(monkeypatch, answered):
    from watchdog.daemon.api import http_server

    monkeypatch.setattr(http_server, "NEXT_REQUEST_S" if answered else "FIRST_REQUEST_S", 0.1)

    async def slow(request):
        await asyncio.sleep(0.3)
        return web.Response(text="ok")

    async def scenario():
        app = web.Application()
        app.router.add_get("/healthz", slow)
        server = http_server.HttpServer(app)
        reader, writer = await asyncio.open_connection(*await server.start(("127.0.0.1", 0)))
        for _ in range(2 * answered):
            writer.write(HALF + b"\r\n")
        writer.write(HALF)
        received = await asyncio.wait_for(reader.read(), 8)
        writer.close()
        await server.close()
        return received

    assert asyncio.run(scenario()).count(b" 200 OK") == 2 * answered


def test_only_the_latest_ended_jobs_are_scraped_and_shown_but_status_has_all(plain, folder):
    node = Daemon(folder, "node0").ready()
    running = plain("warm_up(10**9)", nodes=[node], size=1, timeouts={})
    late = plain("watchdog.beat(1); wait_for('go'); 1 / 0", nodes=[node], size=1, timeouts={})
    running.watched(), late.watched()
    for number in range(40):
        env = clean_env(MESHDOG_SOCKET=node.socket, MESHDOG_JOB=f"trial{number}")
        subprocess.run([sys.executable, "-c", "import watchdog; watchdog.beat(1); 1 / 0"], env=env, capture_output=True)
    late.touch("go")
    late.verdict("crash", [0])
    wait_for(lambda: [job["state"] for job in node.ask("status")["jobs"]].count("ended") == 41, "all to have ended")
    assert (node.metric("meshdog_jobs"), node.metric("meshdog_job_info")) == (42, 33)
    shown = [job["job"] for job in json.loads(node.get("/api/v1/overview"))["jobs"]]
    assert (len(shown), set(shown[:2]), shown[-1]) == (33, {running.name, late.name}, "trial39")
