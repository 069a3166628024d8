"""SIGHUP, and the daemon's notifications to systemd."""

import signal
import socket

from harness.daemons import Daemon, meshdog
from harness.jobs import SHORT, Job
from harness.processes import wait_for
from harness.receivers import Receiver

HANGS_ON_REQUEST = """
    for step in steps():
        if LAST and os.path.exists("strike"):
            os.kill(os.getpid(), signal.SIGSTOP)
"""


def reload(node, config, text, expected):
    before = node.log.count(expected)
    config.write_text(text)
    node.process.send_signal(signal.SIGHUP)
    wait_for(lambda: node.log.count(expected) > before, lambda: f"{expected!r} in {node.log}")


def test_a_reload_reaches_a_running_job_and_a_bad_config_changes_nothing(folder):
    (config := folder / "meshdog.toml").write_text('mode = "observe"')
    nodes = [Daemon(folder, f"node{index}", flags=["--config", config]) for index in range(2)]
    timeouts = {name: value for name, value in SHORT.items() if name != "stall"}
    job = Job(folder, [node.ready() for node in nodes], HANGS_ON_REQUEST, size=2, timeouts=timeouts)
    job.wait(lambda: [node.status(job).get("ranks_seen") for node in nodes] == [1, 1], "each node's own rank")
    with Receiver() as receiver:
        good = f'peers = ["{nodes[0].mesh}"]\nnvml = false\n[timeouts]\nstall = 1\n{receiver.hook("json")}'
        for node in nodes:
            reload(node, config, good, "reloaded the settings: mode enforce")
        assert "nvml: changed, but only a restart applies that" in nodes[0].troubles()
        job.watched()
        reload(nodes[0], config, 'mode = "observe"\n[timeouts]\nstall = "soon"', "not reloaded")
        assert "timeouts.stall" in nodes[0].troubles()
        assert [node.metric("meshdog_config_reload_success") for node in nodes] == [0, 1]
        check = meshdog("daemon", "--check", "--config", config)
        assert (check.returncode, "timeouts.stall" in check.stderr) == (1, True)
        job.touch("strike")
        job.assert_ended("hang", [1])
        receiver.wait(lambda: receiver.alerts(kind="hang"))
    reload(nodes[0], config, "", "reloaded the settings")
    assert (nodes[0].troubles(), nodes[0].metric("meshdog_config_reload_success")) == ("", 1)


def test_systemd_is_notified_of_each_change_on_an_abstract_socket_too(folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{folder}")
        systemd.settimeout(60)
        node = Daemon(folder, "node0", env={"NOTIFY_SOCKET": f"@{folder}", "WATCHDOG_USEC": 400_000})

        def received_before(last):
            return [*iter(lambda: systemd.recv(100).decode(), last)]

        assert received_before("READY=1") == []
        assert [received_before("WATCHDOG=1") for _ in range(2)] == [[], ["STATUS=Watching 0 jobs"]]
        node.process.send_signal(signal.SIGHUP)
        assert set(received_before("READY=1")) - {"WATCHDOG=1"} == {"RELOADING=1"}
        node.process.terminate()
        received_before("STOPPING=1")
        assert node.process.wait() == 0
