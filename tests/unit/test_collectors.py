"""Reading cgroups, processes, process trees and the kernel log, against real processes and files."""

import os
import signal
import subprocess
import sys
import time

import pytest
from harness.processes import wait_for

from collectors import memory, processes
from collectors.families import ProcessTable, ProcessTree
from collectors.kernel_log import KernelLog


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/job", "job/memory.events"), ("4:memory:/job\n0::/", "memory/job/memory.oom_control")]
)
def test_out_of_memory_kills_are_read_from_either_kind_of_cgroup(tmp_path, membership, file):
    for name, text in {"proc/7/cgroup": membership, f"cgroup/{file}": "oom_kill_disable 0\noom_kill 3\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert memory.oom_kills(memory.counter_path(7, f"{tmp_path}/proc", f"{tmp_path}/cgroup")) == 3


@pytest.mark.parametrize(("code", "status"), [("exit 3", 3), ("kill -9 $$", -9)])
def test_a_zombie_gives_its_status_and_a_reaped_process_without_a_pidfd_does_not(code, status):
    with subprocess.Popen(["sh", "-c", code]) as child:
        process = processes.find(child.pid)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert process.exit_status(None) == status
    assert process.exit_status(None) is None


def test_a_later_process_with_the_same_pid_is_not_signalled(folder):
    child = subprocess.Popen(["sleep", "60"])
    process = processes.find(child.pid)
    process._replace(started=process.started - 1).send_signal(signal.SIGKILL)
    process.send_signal(signal.SIGTERM)
    assert child.wait() == -signal.SIGTERM


def test_a_process_tree_keeps_its_orphans_and_leaves_out_other_ranks(folder):
    code = "import subprocess as s; print(*(s.Popen(['sleep', '60']).pid for _ in 'ab'), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        worker, other_rank = (processes.find(int(pid)) for pid in head.stdout.readline().split())
        tree = ProcessTree(processes.find(head.pid), ProcessTable(), {other_rank})
        tree.refresh()
        head.kill()
    wait_for(lambda: worker.stat().parent != head.pid, "the worker to be orphaned")
    tree.refresh()
    assert tree.descendants == {worker}


def test_a_quick_scan_finds_a_new_child_at_once_and_its_children_within_ten(folder):
    script = "read a; (read b <&3; sleep 60 & echo; wait) 3<&4 & echo; wait"
    with subprocess.Popen(["sh", "-c", f"exec 4<&0; {script}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
        tree = ProcessTree(processes.find(head.pid), table := ProcessTable(), ())
        tree.quick_scan()
        for count, scans in ((1, 1), (2, 10)):
            os.write(head.stdin.fileno(), b"\n")
            head.stdout.readline()
            for _ in range(scans):
                table.expire()
                tree.quick_scan()
            assert len(tree.descendants) == count
        head.kill()


def test_only_a_device_with_nothing_to_read_counts_as_drained(tmp_path, monkeypatch):
    """A terminal stands in for /dev/kmsg, to which no test should write."""
    writer, device = os.openpty()
    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "lseek", lambda *arguments: 0)
    log, file = KernelLog(os.ttyname(device)), KernelLog(str(tmp_path / "file"))
    assert (log.is_drained(), log.read(), file.read()) == (False, [], [])
    assert (log.is_drained(), file.is_drained()) == (True, False)
    before = time.monotonic()
    log.is_drained()
    os.write(writer, b"4,1,1,-;NVRM: Xid (PCI:0000:1a:00): 79, fallen\n")
    wait_for(lambda: not log.is_drained(), "the record")
    assert [(event.code, event.after >= before) for event in log.read()] == [(79, True)]
