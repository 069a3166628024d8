"""What the kernel shows of another daemon's ranks."""

import os
import signal
import socket
import subprocess
from types import SimpleNamespace

from harness.processes import wait_for
from msgspec.structs import replace

from collectors import processes
from watchdog.daemon.ranks import peer_ranks


def rank_of(pid):
    return SimpleNamespace(process=processes.find(pid))


def test_ranks_run_until_all_are_stopped_or_gone_and_pids_of_another_machine_show_nothing():
    first, second = children = [subprocess.Popen(["sleep", "600"]) for _ in range(2)]
    try:
        pids = peer_ranks.pids_of(rank_of(child.pid) for child in children)
        first.kill()
        first.wait()
        assert peer_ranks.any_runs(pids) is True
        second.send_signal(signal.SIGSTOP)
        wait_for(lambda: peer_ranks.any_runs(pids) is False, "the stop to show")
        assert peer_ranks.any_runs(replace(pids, namespace="elsewhere")) is None
    finally:
        for child in children:
            child.kill()
            child.wait()


def test_a_connection_is_timed_from_its_close_and_not_from_its_last_data():
    def ages():
        found = peer_ranks.connections([rank_of(os.getpid())])
        return [connection.closed_s for connection in found if connection.host == "127.0.0.7"]

    with socket.create_server(("127.0.0.7", 0)) as server:
        early, late = (socket.create_connection(server.getsockname(), source_address=("127.0.0.1", 0)) for _ in "ab")
        with early, late:
            first, second = (server.accept()[0] for _ in "ab")
            assert ages() == [None, None]
            first.close()
            wait_for(lambda: max(age or 0 for age in ages()) > 0.5, "the first close to age")
            second.close()
            closed_s = wait_for(lambda: None not in (found := ages()) and found, "the second close")
            assert max(closed_s) - min(closed_s) > 0.4
