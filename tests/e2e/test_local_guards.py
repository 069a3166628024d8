"""What a client of the Unix socket can and cannot do to others."""

import json
import operator
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest
from harness.daemons import Daemon
from harness.jobs import HERE, UNTIL_TOLD
from harness.processes import clean_env, is_running, wait_for
from harness.users import as_user, library_in, needs_other_users

from watchdog.common import sockets
from watchdog.daemon.base.tasks import _SPARE_THREADS

OWNER, STRANGER = 61001, 61002


def rogue(folder, node, *arguments, python=(sys.executable,), **options):
    shutil.copy(HERE / "rogue.py", folder)
    command = [*python, "rogue.py", *arguments]
    return subprocess.Popen(command, cwd=folder, env=clean_env(MESHDOG_SOCKET=node.socket), **options)


@pytest.mark.parametrize(
    ("habits", "complaints"),
    [
        (["floods_with_lines", "never_ends_its_line"], ["too many messages too fast", "a message over 4 MiB"]),
        (["floods_with_connections", "floods_with_commands"], ["over 32 connections"]),
        (["never_reads", "shrinks_and_scribbles_on_its_memory", "passes_pipes_for_memory"], []),
        (["claims_a_huge_world", "nests_without_end", "passes_memory_that_cannot_be_read"], ["cannot read"]),
    ],
    ids=lambda habits: "-".join(habits[:1]),
)
def test_beside_clients_that_misbehave_a_healthy_job_lives_and_a_hung_one_is_ended(plain, folder, habits, complaints):
    node = Daemon(folder, "node0").ready()
    healthy = plain(UNTIL_TOLD, nodes=[node], size=2)
    healthy.watched()
    for habit in habits:
        rogue(folder, node, habit, stderr=subprocess.DEVNULL)
        wait_for((folder / habit).exists, habit)
    plain("train(sleep_for_ever)", nodes=[node], size=3).assert_ended("hang", [2])
    assert all(complaint in node.log for complaint in complaints), node.log
    assert node.log.count("dropped pid") < 20
    healthy.touch("finish")
    healthy.assert_left_alone()


def test_a_client_that_repeats_its_fault_does_not_keep_anothers_out_of_the_log(folder):
    node = Daemon(folder, "node0").ready()

    def dropped_for(data):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(node.socket)
            client.sendall(data)
            assert b"the daemon dropped this process" in client.recv(1000)

    for _ in range(30):
        dropped_for(b"no JSON\n")
    rogue(folder, node, "never_ends_its_line")
    wait_for((folder / "never_ends_its_line").exists, "the other client to be dropped")
    assert "a message over 4 MiB" in node.log
    assert node.log.count(f"dropped pid {os.getpid()} ") == 1


def test_a_command_waits_while_the_daemons_queue_of_connections_is_full(folder):
    node = Daemon(folder, "node0").ready()
    node.process.send_signal(signal.SIGSTOP)
    os.waitpid(node.process.pid, os.WUNTRACED)
    while connection := sockets.connect(node.socket):
        connection.close()  # It keeps its place in the queue.
    assert "the daemon gave no answer" in node.run("status").stderr
    threading.Timer(0.5, node.process.send_signal, [signal.SIGCONT]).start()
    assert node.ask("status")["jobs"] == []


@needs_other_users
def test_one_user_can_neither_join_pause_end_nor_look_into_anothers_job(plain, folder):
    node = Daemon(folder, "node0").ready()
    options = {"nodes": [node], "size": 2, "python": as_user(OWNER), "env": library_in(folder)}
    crashed, job = plain("train(lambda: {}['a secret'])", **options), plain(UNTIL_TOLD, ranks=[0], **options)
    incident = crashed.verdict("crash", [1])["id"]
    job.advance(1)

    def answers(uid, *commands):
        asking = rogue(folder, node, "commands", json.dumps(commands), python=as_user(uid), stdout=subprocess.PIPE)
        return asking.communicate(timeout=30)[0].decode().splitlines()

    for answer in answers(STRANGER, *([name, job.name] for name in ("pause", "resume", "kill", "stacks"))):
        assert "belongs to another user" in answer
    looks = (["explain", incident], ["incidents", None], ["status", None])
    assert ["a secret" in answer for answer in answers(STRANGER, *looks)] == [False] * 3
    assert ["a secret" in answer for answer in answers(OWNER, *looks)] == [True] * 3
    looks = (["runs", crashed.name], ["runs", incident], ["runs", None])
    assert [json.loads(answer) for answer in answers(STRANGER, *looks)] == [{"result": []}] * 3
    assert [json.loads(answer)["result"][0]["uid"] for answer in answers(OWNER, *looks)] == [OWNER] * 3
    assert {path.stat().st_mode & 0o077 for path in (node.state_dir / "runs").glob("*.json")} == {0}

    identity = {"name": job.name, "host": "127.0.0.1", "port": str(job.port), "rank": 1, "world_size": 2}
    assert (
        rogue(folder, node, "aborts_in_anothers_name", json.dumps(identity), python=as_user(STRANGER)).wait(30) == -15
    )
    assert [verdict["uid"] for verdict in node.verdicts(job)] == [STRANGER]
    job.touch("finish")
    assert job.statuses() == [0]


@needs_other_users
def test_a_root_daemon_spares_a_ranks_child_that_belongs_to_another_user(plain, folder):
    node = Daemon(folder, "node0").ready()
    body = f"""
        children = [subprocess.Popen(["sleep", "600"], user=user) for user in (0, {OWNER})]
        Path("children").write_text(" ".join(str(child.pid) for child in children))
        os.setresuid({OWNER}, {OWNER}, {OWNER})
        train(sleep_for_ever, together=None)
    """
    job = plain(body, nodes=[node], size=1, python=["/usr/bin/python3"], env=library_in(folder))
    roots, owners = map(int, job.read("children").split())
    job.assert_ended("hang", [0])
    job.wait(lambda: not is_running(owners), "its own child to be ended")
    assert is_running(roots)


def test_finished_jobs_leave_no_descriptor_thread_or_series_behind(folder):
    node = Daemon(folder, "node0").ready()
    process = psutil.Process(node.process.pid)

    def held():
        return (
            process.num_fds(),
            max(process.num_threads(), 1 + _SPARE_THREADS),  # The daemon keeps that many idle ones for later calls.
            node.metric("meshdog_jobs"),
            node.get("/metrics").count("job_key"),
        )

    started = {"nvml", "kernel_log", "infiniband"}  # They open files of their own.
    wait_for(
        lambda: started <= {c["name"] for c in node.ask("status")["collectors"] if c["state"] != "starting"}, started
    )
    before = held()
    for number in range(20):
        script = f"import watchdog; watchdog.init(job='job{number}'); watchdog.beat(1)"
        subprocess.run([sys.executable, "-c", script], env=clean_env(MESHDOG_SOCKET=node.socket), check=True)
    assert held() > before
    wait_for(lambda: all(map(operator.le, held(), before)), lambda: f"{held()} to be {before}", interval=0.2)
