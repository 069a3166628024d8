"""Daemons on loopback, one for each pretended node."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import MappingProxyType

from prometheus_client.parser import text_string_to_metric_families

from harness.processes import clean_env, free_port, wait_for
from watchdog.cli.client import ask

MESHDOG = [str(Path(sys.executable).parent / "meshdog")]


def meshdog(*arguments, env=None, timeout=60, **options):
    command = [*MESHDOG, *map(str, arguments)]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, env=env or clean_env(), timeout=timeout, **options
        )
    except subprocess.TimeoutExpired as expired:
        output = b"".join(filter(None, [expired.stdout, expired.stderr])).decode(errors="replace")
        raise AssertionError(f"{expired}; the end of its output:\n{output[-3000:]}") from None


class Daemon:
    common_env = MappingProxyType({})

    def __init__(
        self, folder, name, peers=(), host="127.0.0.1", port=None, flags=(), command=MESHDOG, env=None, key="key"
    ):
        self.name, self.mesh, self.http = name, f"{host}:{port or free_port()}", f"127.0.0.1:{free_port()}"
        self.socket, self.state_dir = str(folder / f"{name}.sock"), folder / name
        self._log, self._env = folder / f"{name}.log", clean_env(**self.common_env | (env or {}))
        self.key_file = folder / key
        if not self.key_file.exists():
            self.key_file.touch(0o600)
            self.key_file.write_text("a key for these tests only\n")
        self._command = [*command, "daemon", "--node", name, "--bind", self.mesh, "--http", self.http]
        self._command += ["--socket", self.socket, "--state-dir", self.state_dir, "--key-file", self.key_file]
        self._command += [*(word for peer in peers for word in ("--peer", peer.mesh)), *flags]
        self.start()

    def start(self):
        self._earlier_log = self.log if self._log.exists() else ""
        with open(self._log, "ab") as log:
            # The kernel may share CPU by session. Each torch rank has its own, and spinning ones would starve this.
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._env, start_new_session=True
            )

    def ready(self):
        wait_for(lambda: "is ready" in self.log[len(self._earlier_log) :], lambda: f"the daemon: {self.log}")
        return self

    def restart(self):
        self.process.wait()
        self.start()
        return self.ready()

    def ask(self, command):
        return ask(self.socket, command)

    def troubles(self):
        return "\n".join(ask(self.socket, "status")["troubles"])

    def metric(self, name, **labels):
        samples = (
            sample for family in text_string_to_metric_families(self.get("/metrics")) for sample in family.samples
        )
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    @property
    def log(self):
        return self._log.read_text()

    def run(self, *arguments):
        return meshdog(*arguments, "--socket", self.socket)

    def json(self, *arguments):
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.http}{path}", timeout=10) as response:
            return response.read().decode()

    def status(self, job):
        return next((each for each in ask(self.socket, "status")["jobs"] if each["job"] == job.name), {})

    def incidents(self, job):
        return [each for each in ask(self.socket, "incidents") if each["job"] == job.name]

    def verdicts(self, job):
        return [each for each in self.incidents(job) if each["action"] != "warned"]

    def warnings(self, job, kind):
        return [each for each in self.incidents(job) if each["action"] == "warned" and each["kind"] == kind]

    def ended_report(self, job):
        """Return `meshdog report --json`, once this daemon has seen the job's last attempt end."""
        return wait_for(
            lambda: (found := self.json("report", job.name))["outcome"] != "running" and found, "the report"
        )

    def evidence(self, incident):
        return ask(self.socket, "explain", target=incident["id"])["evidence"]


def start_nodes(folder, count=2, **options):
    first = Daemon(folder, "node0", **options)
    nodes = [first, *(Daemon(folder, f"node{index}", [first], **options) for index in range(1, count))]
    return [node.ready() for node in nodes]
