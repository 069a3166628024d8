"""The shipped unit under a real systemd, installed from the wheel. One boot and one job serve every step."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness.daemons import Daemon
from harness.jobs import Job
from harness.processes import wait_for
from harness.systemd import booted
from harness.users import as_user, library_in

ENVIRONMENT = "/home/admin/100% of it"
MESHDOG, CONFIG = f"{ENVIRONMENT}/bin/meshdog", "/etc/meshdog/meshdog.toml"
ALICE, ADMIN = 1001, 1002
TRAINER = """
    import socket

    def download():
        with socket.create_connection(("127.0.0.1", 8000)) as connection:
            while os.path.exists("download"):
                connection.recv(1 << 16)

    def freeze():
        os.kill(os.getpid(), signal.SIGSTOP)

    for step in steps(pace=0.1):
        while os.path.exists("rest"):
            time.sleep(0.1)
        if RANK == 0 and os.path.exists("download"):
            download()
        if RANK == 0 and os.path.exists("freeze"):
            freeze()
"""
SERVER = """
import contextlib, socket, time
server = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
connection, _ = server.accept()
with contextlib.suppress(OSError):
    while True:
        connection.sendall(bytes(1 << 16))
        time.sleep(0.1)
"""
ON_INCIDENT = """
[[commands]]
run = ["/bin/sh", "-c", "cd /var/lib/meshdog; cat > told; touch /etc/x /home/admin/x; id -un > as; mv as ran-as"]
kinds = ["hang"]
where = "everywhere"
"""


class Service(Daemon):
    """The daemon that systemd runs."""

    def __init__(self, host):
        self.host, self.name, self.mesh = host, "n0", "127.0.0.1:7947"
        self.socket = str(host.path("/run/meshdog/meshdog.sock"))

    @property
    def log(self):
        return self.host.journal()

    def edit(self, old, new):
        text = self.host.path(CONFIG).read_text()
        assert old in text
        self.host.path(CONFIG).write_text(text.replace(old, new))


@pytest.fixture
def host(folder, machine, nvml_library):
    with booted(
        folder, {"/opt/dependencies": sys.prefix, "/opt/nvml": nvml_library, "/opt/gpus": machine.folder}
    ) as it:
        yield it


def install_package(host, folder):
    pip = [f"{ENVIRONMENT}/bin/python", "-m", "pip", "install", "--no-index", "--no-deps", "--force-reinstall"]
    host.run(*pip, next(folder.glob("*.whl")))


def prepare(host, folder):
    """A virtualenv in an administrator's closed home, and stand-in GPUs."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    host.run(Path(sys.executable).resolve(), "-m", "venv", "--without-pip", ENVIRONMENT)
    packages = "lib/python{}.{}/site-packages".format(*sys.version_info)
    host.path(f"{ENVIRONMENT}/{packages}/dependencies.pth").write_text(f"/opt/dependencies/{packages}")
    host.path(f"{ENVIRONMENT}/bin/py-spy").symlink_to("/opt/dependencies/bin/py-spy")
    install_package(host, folder)
    host.run("sh", "-c", f"chown {ADMIN} /home/admin && chmod 700 /home/admin")
    host.path("/etc/systemd/system/meshdog.service.d").mkdir()
    drop_in = "[Service]\nEnvironment=LD_LIBRARY_PATH=/opt/nvml STAND_IN_NVML=/opt/gpus/nvml\n"
    host.path("/etc/systemd/system/meshdog.service.d/gpus.conf").write_text(drop_in)


def what_cannot_work_is_refused(host):
    host.run("cp", MESHDOG, "/var/tmp")
    for command, complaint in [
        ([*as_user(ADMIN)[:-1], MESHDOG, "install"], "the service needs root"),
        (["env", "PATH=/nowhere", MESHDOG, "install"], "systemd is not running here"),
        (["/var/tmp/meshdog", "install"], "cannot see /var/tmp/meshdog"),
        ([MESHDOG, "install", "--program", "/nowhere/meshdog"], "is not a program"),
    ]:
        refused = host.run(*command, check=False)
        assert refused.returncode == 1 and complaint in refused.stderr, refused.stderr
    assert not host.path("/etc/meshdog").exists()


def one_command_makes_it_ready(host, service):
    done = host.run(MESHDOG, "install", "--mode", "observe")
    assert "The service is running, and starts at boot. Its mode is observe." in done.stdout
    assert "another user can change /home/admin" in done.stderr
    assert service.ask("status")["jobs"] == []  # At once: it was ready when the command returned.
    assert (host.show("ActiveState"), host.show("UnitFileState")) == ("active", "enabled")
    pid = host.show("MainPID")
    assert "\0/run/credentials/meshdog.service/mesh.key\0" in host.path(f"/proc/{pid}/cmdline").read_text()
    dac_override, kill, sys_ptrace, syslog = 1, 5, 19, 34
    capabilities = sum(1 << each for each in (dac_override, kill, sys_ptrace, syslog))
    assert f"CapEff:\t{capabilities:016x}" in host.path(f"/proc/{pid}/status").read_text()


def it_reads_the_gpus(service, machine):
    uuids = [machine.uuid(index) for index in range(3)]
    wait_for(lambda: [gpu["uuid"] for gpu in service.ask("status")["gpus"]] == uuids, "the GPUs", interval=0.1)


def start_job(host, service, folder):
    """Alice's, with rank 0 under the service and rank 1 under another node's daemon. Each writes to her own pipe."""
    shutil.copy(host.path("/etc/meshdog/mesh.key"), folder / "key")
    (folder / "peer.toml").touch()
    flags = ["--config", folder / "peer.toml"]
    peer = Daemon(folder, "n1", [service], flags=flags, command=[*host.inside, MESHDOG]).ready()
    *alice, python = as_user(ALICE)
    piped = ["bash", "-o", "pipefail", "-c", f'cd "$0/$MESHDOG_JOB" && {python} "$1" 2>&1 | cat', folder]
    return Job(
        *(folder, [service, peer], TRAINER),
        size=2,
        timeouts={"grace": 1},
        env=library_in(folder),
        python=[*host.inside, *alice, *piped],
        rank_env=lambda rank: {"MESHDOG_SOCKET": ""} if rank == 0 else {},
    )


def assert_unharmed(job):
    for index in range(2):
        job.watched(index)
    job.advance(2)
    assert len(job.running()) == 2 and not any(node.verdicts(job) for node in job.nodes)


def a_good_reload_applies_and_a_bad_one_fails_aloud(host, service, job):
    pid = host.show("MainPID")
    assert job.watched()["mode"] == "observe"
    service.edit('mode = "observe"', 'mode = "enforce"')
    host.run("systemctl", "reload", "meshdog")
    job.wait(lambda: all(node.status(job)["mode"] == "enforce" for node in job.nodes), "the new mode", interval=0.1)

    service.edit('mode = "enforce"', 'mode = "observe"\nstal = 1')
    assert host.run("systemctl", "reload", "meshdog", check=False).returncode != 0
    wait_for(lambda: "stal in /etc/meshdog/meshdog.toml" in service.troubles(), "the trouble", interval=0.1)
    upgrade = host.run(MESHDOG, "install", check=False)
    assert upgrade.returncode == 1 and "no such setting" in upgrade.stderr
    assert (host.show("ActiveState"), host.show("MainPID"), service.status(job)["mode"]) == ("active", pid, "enforce")
    service.edit('mode = "observe"\nstal = 1', 'mode = "enforce"')


def an_upgrade_restarts_it_and_harms_nothing(host, service, job, machine, folder):
    def lasting():
        return host.path("/run/meshdog").stat().st_ino, *map(Path.read_text, host.path("/etc/meshdog").iterdir())

    def hangs_in_nvml():
        return any(each["age_s"] > 2.5 for each in service.ask("status")["gpus"])

    pid, before = host.show("MainPID"), lasting()
    (reader,) = (host.path(f"/proc/{each}") for each in host.processes_of("meshdog.service") if each != pid)
    machine.nvml(hang=1)
    install_package(host, folder)
    wait_for(hangs_in_nvml, "a call to NVML to hang", interval=0.1)
    assert host.run(MESHDOG, "install").stdout.count("Kept ") == 3
    assert host.show("MainPID") != pid and lasting() == before
    assert reader.exists(), "the child was killed in the middle of a call to NVML"
    machine.nvml(hang=None)
    wait_for(lambda: not reader.exists(), "the old daemon's child to leave")
    assert_unharmed(job)


def a_frozen_daemon_is_replaced_before_its_peer_ends_a_resting_job(host, service, job):
    def silent_nodes():
        return job.nodes[1].status(job)["silent_nodes"]

    assert host.show("NRestarts") == "0"
    job.advance(15)  # A new daemon's first words say "busy", and its peer must have heard that the job moves.
    host.run("sh", "-c", 'kill -STOP "$0"; : > "$1"', host.show("MainPID"), job.folder / "rest")  # In one instant.
    job.wait(silent_nodes, "the peer to miss it", interval=0.5)
    job.wait(lambda: host.show("NRestarts") == "1" and host.show("SubState") == "running", "a restart", interval=0.5)
    job.wait(lambda: job.watched(1) and not silent_nodes(), "the peer to find it again", interval=0.1)
    assert "Watchdog timeout" in service.log and "Fatal Python error: Aborted" in service.log
    (job.folder / "rest").unlink()
    assert_unharmed(job)


def it_reads_the_stack_of_a_frozen_rank(host, job):
    job.touch("freeze")
    job.wait(lambda: "stopped" in host.path(f"/proc/{job.pid(0)}/status").read_text(), "rank 0 to stop")
    job.wait(lambda: "in freeze" in host.run(MESHDOG, "stacks").stdout, "py-spy's stack", interval=0.5)
    (job.folder / "freeze").unlink()
    host.run("sh", "-c", f"kill -CONT {job.pid(0)}")


def shorten_the_stall(host, service, job, folder):
    service.edit('#stall = "2m"', 'stall = "2s"')
    service.edit("#[[commands]]", ON_INCIDENT)
    host.run("systemctl", "reload", "meshdog")
    (folder / "peer.toml").write_text('timeouts.stall = "2s"')
    (peer,) = psutil.Process(job.nodes[1].process.pid).children()
    peer.send_signal(signal.SIGHUP)
    wait_for(lambda: "reloaded the settings" in job.nodes[1].log, "the peer's reload")


def it_sees_that_a_download_is_work(host, service, job):
    def outlasted_the_stall():
        assert not service.verdicts(job)
        budget = service.status(job)["budget"] or {}
        return budget.get("name") == "busy" and budget["used_s"] > 4

    server = subprocess.Popen([*host.inside, "/usr/bin/python3", "-c", SERVER], stdout=subprocess.PIPE)
    server.stdout.readline()
    job.touch("download")
    job.wait(outlasted_the_stall, "the download to be excused", interval=0.3)
    (job.folder / "download").unlink()
    assert_unharmed(job)


def it_ends_the_hung_job(host, service, job):
    job.touch("freeze")
    job.assert_ended("hang", [0])  # With the reason in each rank's pipe.
    wait_for(host.path("/var/lib/meshdog/ran-as").exists, lambda: f"the incident's command: {service.log}")
    assert job.verdict("hang", [0])["id"] in host.path("/var/lib/meshdog/told").read_text()
    assert host.path("/var/lib/meshdog/ran-as").read_text() == "root\n"
    assert not host.path("/etc/x").exists() and not host.path("/home/admin/x").exists()
    assert "Traceback" not in service.log


def a_start_that_fails_is_explained_and_tried_again(host, service):
    service.edit('#state_dir = "/var/lib/meshdog"', 'state_dir = "/var/lib/elsewhere"')
    failed = host.run(MESHDOG, "install", check=False)
    assert failed.returncode == 1 and "Read-only file system" in failed.stderr, failed.stderr
    service.edit("/var/lib/elsewhere", "/var/lib/meshdog")
    wait_for(lambda: host.show("SubState") == "running", "systemd to try again", interval=0.2)
    assert "hang" in [each["kind"] for each in service.ask("incidents")]


def test_the_service_outlives_reloads_an_upgrade_and_a_freeze_and_then_ends_another_users_hung_job(
    host, folder, machine
):
    prepare(host, folder)
    service = Service(host)
    what_cannot_work_is_refused(host)
    one_command_makes_it_ready(host, service)
    it_reads_the_gpus(service, machine)
    job = start_job(host, service, folder)
    a_good_reload_applies_and_a_bad_one_fails_aloud(host, service, job)
    an_upgrade_restarts_it_and_harms_nothing(host, service, job, machine, folder)
    a_frozen_daemon_is_replaced_before_its_peer_ends_a_resting_job(host, service, job)
    it_reads_the_stack_of_a_frozen_rank(host, job)
    shorten_the_stall(host, service, job, folder)
    it_sees_that_a_download_is_work(host, service, job)
    it_ends_the_hung_job(host, service, job)
    a_start_that_fails_is_explained_and_tried_again(host, service)
