"""Jobs that pause for at least three times `stall`, or end untidily, and must be left alone."""

import os
import signal
import socket
import textwrap
import threading
import time

import pytest
from harness.daemons import start_nodes
from harness.jobs import SHORT

LONG = 3 * SHORT["stall"] + 0.5


def test_rank_0_waits_on_busy_children_before_the_first_step(gloo):
    body = """
        watchdog.init()
        if RANK == 0:
            busy = "import time\\nend = time.time() + 0.5\\nwhile time.time() < end: pass"
            for _ in range(7):
                subprocess.run([sys.executable, "-c", busy])
        dist.barrier()
        warm_up()
    """
    gloo(body, timeouts=SHORT | {"startup": 1}).assert_left_alone()


@pytest.mark.parametrize(("together", "seconds"), [("sync", 10), ("spin", LONG)])
def test_rank_0_evaluates_alone_without_saying_so(gloo, together, seconds):
    body = f"""
        for step in steps(20, together={together}):
            if faulty(step, rank=0):
                compute({seconds})
    """
    gloo(body).assert_left_alone()


@pytest.mark.parametrize("by_child", [False, True])
def test_a_checkpoint_is_written_slowly_in_small_chunks(gloo, by_child):
    body = f"""
        for step in steps(20):
            if faulty(step, rank=0):
                if not {by_child}:
                    write_slowly("checkpoint", LONG)
                elif os.fork() == 0:
                    write_slowly("checkpoint", LONG)
                    os._exit(0)
                else:
                    os.wait()
    """
    gloo(body).assert_left_alone()


def test_a_thread_of_rank_0_sleeps_uninterruptibly_as_in_a_long_fsync(gloo):
    body = """
        def block_in_the_kernel():
            # The parent of a vfork sleeps uninterruptibly until its child, which here only sleeps, has exited.
            libc, stack, vfork = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 16), 0x4000
            top = ctypes.c_void_p(ctypes.addressof(stack) + len(stack) & ~15)
            os.waitpid(libc.clone(libc.usleep, top, vfork | signal.SIGCHLD, int(LONG * 1e6)), 0)
        for step in steps(20):
            if faulty(step, rank=0):
                (writer := threading.Thread(target=block_in_the_kernel)).start()
                writer.join()
    """
    gloo(body).assert_left_alone()


@pytest.mark.parametrize("work", ["compute", "compute_natively"])
def test_rank_0_works_with_a_collective_that_the_others_have_yet_to_issue(gloo, work):
    body = f"""
        other = dist.new_group()
        warm_up()
        if RANK == 0:
            early = dist.all_reduce(torch.ones(4), group=other, async_op=True)
            {work}(LONG)
        sync()
        early.wait() if RANK == 0 else sync(other)
    """
    gloo(body).assert_left_alone()


def test_ranks_load_each_epoch_at_different_speeds_and_the_first_beats_meanwhile(gloo):
    body = """
        for epoch in range(2):
            compute(LONG + RANK * 0.8)
            watchdog.beat(0)
            warm_up(5)
    """
    gloo(body).assert_left_alone()


def test_one_rank_idles_in_a_phase_and_the_others_declare_nothing(gloo):
    body = """
        @watchdog.phase("upload", timeout="1m")
        def upload():
            with watchdog.phase("connect", timeout=1):
                pass
            time.sleep(LONG)
        for step in steps(20):
            if faulty(step):
                upload()
    """
    gloo(body).assert_left_alone()


def test_steps_repeat_restart_and_roll_back_and_a_second_fit_has_a_new_group(gloo):
    body = """
        for labels in ([7] * 60, list(range(20)) * 3, range(60, 0, -1)):
            for label in labels:
                time.sleep(0.03)
                watchdog.beat(label)
            sync()
        watchdog.done()
        dist.destroy_process_group()
        os.environ["MASTER_PORT"] = "1"
        dist.init_process_group("gloo", init_method=f"file://{Path.cwd()}/second", rank=RANK, world_size=WORLD)
        warm_up(60)
    """
    gloo(body).assert_left_alone()


def test_ddp_join_with_very_uneven_inputs(gloo):
    body = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        with model.join():
            for step in steps(130 if RANK == 0 else 5, together=None):
                model(torch.randn(8, 4)).sum().backward()
    """
    gloo(body).assert_left_alone()


def test_a_rank_sits_in_pdb(gloo):
    body = """
        import pdb
        for step in steps(20):
            if faulty(step):
                reader, writer = os.pipe()
                threading.Timer(LONG, os.write, (writer, b"continue\\n")).start()
                pdb.Pdb(stdin=open(reader), stdout=open(os.devnull, "w")).set_trace()
    """
    job = gloo(body)
    job.wait(lambda: job.nodes[0].status(job).get("state") == "held", "the hold", interval=0.1)
    job.assert_left_alone()


@pytest.mark.parametrize("daemons_too", [False, True])
def test_a_suspended_job_is_continued_rank_by_rank(gloo, folder, daemons_too):
    nodes = start_nodes(folder)
    job = gloo("warm_up(100)", nodes=nodes)
    job.watched()
    pids = [job.pid(rank) for rank in range(4)]
    daemons = [node.process.pid for node in nodes] * daemons_too
    for pid in pids + daemons:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(LONG)
    for pid in daemons + pids:
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.3)
    job.assert_left_alone()


SAVES_ON_SIGTERM = """
def save_and_leave(*_):
    write_slowly(f"state-{RANK}", [LONG + 1, LONG, 0.5, 0][RANK])
    sys.exit(1 if LAST else 0)
signal.signal(signal.SIGTERM, save_and_leave)
warm_up()
"""


def test_ranks_save_slowly_after_the_schedulers_sigterm_and_exit_at_different_times(gloo):
    job = gloo(SAVES_ON_SIGTERM + "warm_up(10**9, together=None)")
    job.watched()
    job.signal(signal.SIGTERM)
    job.assert_left_alone([0, 0, 0, 1])
    assert job.read("state-0").endswith("whole")


@pytest.mark.parametrize("waiters", [(0, 3), (0, 1, 3), (0, 2, 3)], ids=str)
def test_ranks_that_get_sigterm_in_a_collective_save_once_a_peers_exit_wakes_them(gloo, waiters):
    body = f"""
        if RANK in {waiters}:
            work = dist.all_reduce(torch.ones(4), async_op=True)
            mark(f"ready-{{RANK}}")
            work.wait()
        with watchdog.phase("waiting for the test"):
            mark(f"ready-{{RANK}}")
            sleep_for_ever()
    """
    job = gloo(SAVES_ON_SIGTERM + textwrap.dedent(body))
    job.watched()
    for rank in range(4):
        job.read(f"ready-{rank}")
    job.signal(signal.SIGTERM)
    job.assert_left_alone([0, 0, 0, 1])
    assert all(job.read(f"state-{rank}").endswith("whole") for rank in range(4))


def test_one_node_ends_untidily_while_rank_0_still_writes(gloo):
    body = """
        warm_up()
        if RANK == 0:
            write_slowly("model", LONG)
        elif RANK == 2:
            os._exit(0)
        elif RANK == 3:
            watchdog.done()
            os.kill(os.getpid(), signal.SIGSEGV)
    """
    gloo(body).assert_left_alone([0, 0, 0, -signal.SIGSEGV])


@pytest.fixture
def trickle():
    """A loopback server that sends 40 kB a second for a long time, and then falls silent."""
    finished = threading.Event()

    def send(server):
        with server.accept()[0] as connection:
            for _ in range(int(LONG * 10)):
                connection.sendall(b"x" * 4096)
                time.sleep(0.1)
            finished.wait()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send, args=(server,), daemon=True).start()
        yield server.getsockname()
        finished.set()


def test_a_slow_download_is_work_until_the_socket_falls_silent(gloo, trickle):
    body = f"""
        import socket
        def download():
            connection, left = socket.create_connection({trickle}), int(LONG * 10) * 4096
            while left:
                left -= len(connection.recv(65536))
            mark("downloaded")
            connection.recv(1)
        train(download)
    """
    job = gloo(body)
    assert "in download" in job.assert_ended("hang", [3])
    assert (job.folder / "downloaded").exists()


def test_rank_0_evaluates_on_a_node_that_has_no_daemon(gloo, nodes):
    body = """
        for step in steps(60):
            if step == 50 and RANK == 0:
                compute(LONG)
    """
    job = gloo(body, nodes=[None, nodes[1]])
    job.assert_left_alone()
    assert [warning["suspects"] for warning in nodes[1].warnings(job, "unwatched")] == [[0, 1]]


def test_async_collectives_in_opposite_order_are_no_deadlock(gloo):
    body = """
        groups = [dist.new_group(), dist.new_group()]
        warm_up()
        first = dist.all_reduce(torch.ones(4), group=groups[RANK % 2], async_op=True)
        time.sleep(3.5)
        second = dist.all_reduce(torch.ones(4), group=groups[1 - RANK % 2], async_op=True)
        first.wait(), second.wait()
        warm_up()
    """
    gloo(body, timeouts=SHORT | {"stall": 20}).assert_left_alone()
