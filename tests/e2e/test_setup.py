"""Starting the daemon: right and wrong settings, keys, and a disk that fails."""

import os
import re
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest
from harness.daemons import Daemon, meshdog
from harness.processes import clean_env, wait_for
from harness.sidecars import RUN, Launch


def start(folder, *flags, **env):
    defaults = ["--socket", folder / "s", "--state-dir", folder / "state", "--bind", "127.0.0.1:0", "--http", "off"]
    return meshdog("daemon", *defaults, *flags, env=clean_env(**env), timeout=30)


def check(folder, *flags, **env):
    return start(folder, "--check", *flags, **env)


def assert_refused(done, *words):
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1, done.stderr
    assert all(word in done.stderr for word in words), done.stderr


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('mod = "observe"', ["mod in ", "did you mean mode?"]),
        ('[timeouts]\nstall = "2 fortnights"', ["timeouts.stall in ", "write seconds, or 500ms"]),
        ("[timeouts]\nstall = 2m", ["is not TOML", "line 2", "in quotes"]),
    ],
)
def test_a_wrong_config_gets_one_line(folder, config, words):
    (folder / "meshdog.toml").write_text(config)
    assert_refused(start(folder, "--config", folder / "meshdog.toml"), *words)


@pytest.mark.parametrize("start", [start, check])
def test_wrong_flags_and_variables_get_one_line(folder, start):
    (folder / "short").write_text("abc\n")
    assert_refused(start(folder, "--config", folder / "absent"), "config: cannot read", "correct the path")
    assert_refused(start(folder, "--key-file", folder / "absent"), "key_file: cannot read", "meshdog keygen")
    assert_refused(start(folder, "--key-file", folder), "key_file: cannot read", "Is a directory")
    assert_refused(start(folder, "--key-file", folder / "short"), "key_file: ", "meshdog keygen")
    assert_refused(start(folder, "--bind", "0.0.0.0:0"), "bind: ", "needs a key")
    assert_refused(start(folder, "--peer", "host:port"), "--peer: ", "write HOST:PORT")
    assert_refused(start(folder, "--state-dir", folder / "short/state"), "state_dir: ", "--state-dir")
    assert_refused(start(folder, "--socket", folder / "short"), "socket: ", "not a socket")
    assert_refused(start(folder, MESHDOG_TIMEOUT_GRACE="soon"), "MESHDOG_TIMEOUT_GRACE: ", "not a duration")
    assert_refused(start(folder, "--socket", folder / ("long" * 30)), "socket: ", "too long")
    assert_refused(start(folder, "--http", "203.0.113.1:9847"), "http: cannot listen", "--http")
    assert_refused(start(folder, "--bind", "203.0.113.1", MESHDOG_KEY="k" * 16), "bind: cannot listen", "--bind")
    assert (folder / "short").read_text() == "abc\n"


def test_a_check_makes_nothing_and_passes_beside_the_daemon_that_has_the_ports(folder):
    assert check(folder, "--http", "OFF").stdout == "The settings are good.\n"
    assert not list(folder.iterdir())
    node = Daemon(folder, "node0").ready()
    done = check(folder, "--socket", node.socket, "--bind", node.mesh, "--http", node.http, MESHDOG_MOD="observe")
    assert (done.returncode, "did you mean MESHDOG_MODE?" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("setting", "kind"), [("bind", socket.SOCK_DGRAM), ("bind", socket.SOCK_STREAM), ("http", socket.SOCK_STREAM)]
)
def test_a_port_in_use_gets_one_line(folder, setting, kind):
    with socket.socket(type=kind) as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(start(folder, f"--{setting}", address), f"{setting}: ", address, "in use", f"--{setting}")


def test_a_second_daemon_on_one_socket_is_refused_and_the_first_still_answers(folder):
    first = Daemon(folder, "first").ready()
    assert_refused(start(folder, "--socket", first.socket), "socket: another daemon", "--socket")
    hardware = dict.fromkeys(("gpus", "links", "concerns", "collectors"), ANY)
    assert first.json("status") == {"node": "first", "jobs": [], "troubles": [], **hardware}


def test_commands_say_so_when_no_daemon_runs(folder):
    assert_refused(meshdog("status", "--socket", folder / "absent"), "no daemon at", "meshdog daemon")
    assert_refused(meshdog("incidents", "--state-dir", folder / "absent"), "--state-dir: cannot read")
    assert_refused(meshdog("explain", "--state-dir", folder), "no incidents yet")


def test_keygen_writes_a_private_key_and_never_overwrites_one(folder):
    assert meshdog("keygen", folder / "key").returncode == 0
    key = (folder / "key").read_text()
    assert stat.S_IMODE((folder / "key").stat().st_mode) == 0o600
    assert_refused(meshdog("keygen", folder / "key"), "never overwritten")
    assert (folder / "key").read_text() == key
    assert meshdog("keygen", folder / "other").returncode == 0
    assert (folder / "other").read_text() != key


def test_config_and_key_saved_with_a_bom_and_crlf_work(plain, folder):
    (folder / "meshdog.toml").write_bytes(b'\xef\xbb\xbfmode = "enforce"\r\n[timeouts]\r\nstall = "1s"\r\n')
    flags = ["--config", folder / "meshdog.toml"]
    first = Daemon(folder, "node0", flags=flags).ready()
    (folder / "key").write_bytes(b"\xef\xbb\xbf" + (folder / "key").read_bytes().strip() + b"\r\n\r\n")
    second = Daemon(folder, "node1", [first], flags=flags).ready()
    plain("train(sleep_for_ever)", nodes=[first, second], timeouts={}).assert_ended("hang", [3])


def test_incidents_outlive_the_daemon_and_a_torn_file_is_skipped(plain, folder):
    node = Daemon(folder, "node0").ready()
    jobs = [plain("train(lambda: 1 / 0)", nodes=[node], size=1) for _ in range(2)]
    torn, whole = (job.verdict("crash", [0]) for job in jobs)
    node.process.terminate()
    assert node.process.wait() == 0
    path = node.state_dir / f"incidents/{torn['id']}.json"
    path.write_bytes(path.read_bytes()[:100])
    node.start()
    assert [incident["id"] for incident in node.ready().json("incidents")] == [whole["id"]]
    assert node.json("explain")["evidence"]["exceptions"][0]["error"]["type"] == "ZeroDivisionError"
    assert f"skipped {torn['id']}.json" in node.log
    assert path.stat().st_size == 100


@pytest.fixture
def small_disk(folder):
    (folder / "node0").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", folder / "node0"]
    if os.geteuid() != 0 or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield folder / "node0"
    subprocess.run(["umount", "--lazy", folder / "node0"], check=True)


def test_a_full_disk_stops_no_kill_and_loses_no_incident(plain, folder, small_disk):
    node = Daemon(folder, "node0").ready()

    def stored():
        return meshdog("incidents", "--state-dir", small_disk).stdout.count("killed")

    plain("train(lambda: 1 / 0)", nodes=[node], size=2).assert_ended("crash", [1])
    wait_for(lambda: stored() == 1 and "meshdog_incidents_unsaved 0" in node.get("/metrics"), "the first incident")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(b"x" * 100_000)
    plain("train(lambda: 1 / 0)", nodes=[node], size=2).assert_ended("crash", [1])
    wait_for(lambda: "cannot save incidents" in node.log, "the warning")
    assert stored() == 1
    (small_disk / "filler").unlink()
    wait_for(lambda: stored() == 2, "the second incident")


def remount(disk, mode):
    subprocess.run(["mount", "-o", f"remount,{mode}", disk], check=True)


def test_a_disk_that_turns_read_only_loses_no_incident_over_restarts(plain, folder, small_disk):
    node = Daemon(folder, "node0").ready()
    remount(small_disk, "ro")
    incident = plain("train(lambda: 1 / 0)", nodes=[node], size=1).verdict("crash", [0])
    assert_refused(start(folder, "--state-dir", small_disk / "new"), "Read-only file system")
    node.process.terminate()
    assert node.restart().evidence(incident)["exceptions"]
    remount(small_disk, "rw")
    wait_for((small_disk / f"incidents/{incident['id']}.json").exists, "the incident on the disk")
    wait_for(lambda: not list(folder.glob("*.state/incidents/*")), "the spare copy to go")


def test_a_sidecar_whose_disk_turns_read_only_says_where_else_the_evidence_is(folder, small_disk):
    script = f"import os, watchdog; os.system('mount -o remount,ro {small_disk}'); watchdog.beat(1); 1 / 0"
    launch = Launch(folder, script).start(
        *RUN, sys.executable, "train.py", node=folder.name, MESHDOG_STATE_DIR=small_disk
    )
    assert launch.statuses() == [75]
    spare = Path(re.search("the evidence is in (.*)/incidents, ", launch.log())[1])
    incident = launch.log().partition("meshdog explain ")[2].split()[0]
    try:
        assert "ZeroDivisionError" in meshdog("explain", incident).stdout
    finally:
        shutil.rmtree(spare)
