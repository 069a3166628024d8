"""Waits that get more than `stall`: for a service, after training, for a CPU, and in a debugger."""

import os
import socket
import threading
import time

import pytest
from harness.jobs import SHORT

LONG = 3 * SHORT["stall"] + 0.5
REQUESTS = {
    "http.client": "link = http.client.HTTPConnection(*ADDRESS); link.request('GET', '/'); link.getresponse()",
    "a socket": "link = socket.create_connection(ADDRESS); link.sendall(b'GET'); link.recv(1)",
    "another thread": "ThreadPoolExecutor().submit(lambda: ask(socket.create_connection(ADDRESS))).result()",
    "asyncio": "asyncio.run(ask_in_a_loop())",
    "a child process": "subprocess.run([sys.executable, '-c', CHILD], check=True)",
}
CLIENT = """
        import asyncio, http.client, socket
        from concurrent.futures import ThreadPoolExecutor
        ADDRESS = {address}
        CHILD = "import socket; link = socket.create_connection({address}); link.send(b'GET'); link.recv(1)"
        def ask(link):
            link.sendall(b"GET")
            link.recv(1)
        async def ask_in_a_loop():
            reader, writer = await asyncio.open_connection(*ADDRESS)
            writer.write(b"GET")
            await reader.read(1)
"""


@pytest.fixture
def service():
    """Starts a loopback server that answers one request after so many seconds. Returns a script's client for it."""
    finished = threading.Event()

    def answer(server, delay_s):
        with server, server.accept()[0] as connection:
            connection.recv(4096)
            if not finished.wait(delay_s):
                connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
                finished.wait()

    def start(delay_s):
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=answer, args=(server, delay_s), daemon=True).start()
        return CLIENT.format(address=server.getsockname())

    yield start
    finished.set()


@pytest.mark.parametrize("request_", REQUESTS.values(), ids=REQUESTS)
def test_a_rank_may_wait_for_a_slow_service(gloo, service, request_):
    body = f"""
        for step in steps(20):
            if faulty(step, rank=0):
                {request_}
    """
    gloo(service(LONG) + body, timeouts=SHORT | {"external": 60}).assert_left_alone()


def test_a_service_that_never_answers_ends_the_job_at_external(gloo, service):
    job = gloo(service(3600) + "        train(lambda: ask(socket.create_connection(ADDRESS)))")
    assert "MESHDOG_TIMEOUT_EXTERNAL" in job.assert_ended("hang", [3])
    assert job.ended_at - float(job.read("fault")) > 5 * SHORT["stall"] - 0.5


def test_a_groups_own_longer_timeout_is_the_limit_of_a_wait_for_a_service(gloo, service):
    body = """
        import datetime
        patient = dist.new_group(timeout=datetime.timedelta(hours=2))
        for step in steps(20, together=lambda: sync(patient)):
            if faulty(step, rank=0):
                ask(socket.create_connection(ADDRESS))
    """
    gloo(service(LONG + 1) + body, timeouts=SHORT | {"external": 2}).assert_left_alone()


def test_a_rank_that_hangs_after_its_reply_gets_only_stall(gloo, service):
    body = """
        def hang():
            ask(link := socket.create_connection(ADDRESS))
            sleep_for_ever()
        train(hang)
    """
    job = gloo(service(0) + body, timeouts=SHORT | {"external": 600})
    assert "MESHDOG_TIMEOUT_STALL" in job.assert_ended("hang", [3])


AFTER_TRAINING = """
    warm_up()
    dist.destroy_process_group()
    if RANK == 0:
        mark("fault")
        {}
"""


@pytest.mark.parametrize("size", [2, 4])
def test_rank_0_may_idle_once_every_rank_has_destroyed_its_group(gloo, size):
    gloo(AFTER_TRAINING.format("time.sleep(LONG)"), size=size).assert_left_alone()


def test_a_rank_that_never_exits_after_training_is_a_teardown_and_is_not_retried(gloo):
    job = gloo(AFTER_TRAINING.format("sleep_for_ever()"), timeouts=SHORT | {"teardown": 3})
    assert job.statuses() == [-15, 0, 0, 0]
    assert not job.verdict("teardown", [0])["restart"]


def test_a_beat_after_the_group_is_destroyed_shows_that_training_goes_on(gloo):
    body = """
        warm_up()
        dist.destroy_process_group()
        warm_up(20, together=None)
        sleep_for_ever()
    """
    job = gloo(body, size=2, timeouts=SHORT | {"teardown": 600})
    job.statuses()
    assert job.verdict("hang", [])["restart"]


def test_a_crash_between_two_stages_ends_the_ranks_that_wait_to_make_the_next_group(gloo):
    body = """
        warm_up()
        dist.destroy_process_group()
        time.sleep(1)
        assert not LAST
        dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/second", rank=RANK, world_size=WORLD)
    """
    gloo(body, timeouts=SHORT | {"teardown": 600}).assert_ended("crash", [3])


def test_a_rank_whose_thread_is_ready_to_run_but_gets_no_cpu_is_not_idle(gloo):
    body = f"""
        def starve():
            os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])
            hog = "import time\\nend = time.time() + {LONG}\\nwhile time.time() < end: pass"
            # The shell leaves at once, so the hog is no descendant, and its CPU time is not the rank's.
            subprocess.run(["sh", "-c", '(sleep 0.2; exec "$@") &', "sh", sys.executable, "-c", hog])
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            compute_natively(LONG)
        for step in steps(20):
            if faulty(step):
                (thread := threading.Thread(target=starve)).start()
                thread.join()
    """
    gloo(body).assert_left_alone()


def test_a_forgotten_breakpoint_is_announced_at_once_and_ended_at_busy(gloo):
    body = """
        def stop():
            os.dup2(os.pipe()[0], 0)
            breakpoint()
        train(stop)
    """
    job = gloo(body, timeouts=SHORT | {"busy": 6})
    job.wait(lambda: "is in a debugger" in job.log(1), "the warning")
    assert len(job.running()) == 4
    assert "neither a terminal nor a client" in job.assert_ended("hang", [3])
    assert time.monotonic() - float(job.read("fault")) > 5.5


def test_a_prompt_that_was_left_holds_nothing(plain):
    body = """
        import code
        code.interact(banner="", exitmsg="")
        train(sleep_for_ever)
    """
    plain(body).assert_ended("hang", [3])


def test_a_write_to_a_childs_stdin_is_no_prompt(plain):
    body = """
        os.dup2(os.openpty()[1], 0)
        encoder = subprocess.Popen(["sleep", "infinity"], stdin=subprocess.PIPE)
        train(lambda: encoder.stdin.write(bytes(1 << 20)))
    """
    plain(body).assert_ended("hang", [3])
