"""A cluster of Serf agents and a cluster of meshdog daemons, behind the same interface."""

import base64
import os
import re
import socket
import subprocess
from pathlib import Path

import msgspec
from harness.daemons import start_nodes
from harness.jobs import Job
from harness.processes import free_port, wait_for

from watchdog.cli.client import ask

_RANK = "for step in steps(together=None, pace=1): pass"


class MeshdogCluster:
    """meshdog daemons on loopback. Daemons gossip only about a job, so each has one rank that beats once a second."""

    label = "meshdog"
    event_line = ": manual, incident "

    def __init__(self, folder: Path, size: int) -> None:
        self.size, self._folder = size, folder
        self._daemons = start_nodes(folder, size)
        self.logs = [folder / f"{daemon.name}.log" for daemon in self._daemons]

    def begin_run(self) -> None:
        self._job = Job(self._folder, self._daemons, _RANK, size=self.size, timeouts={})

    def pid(self, node: int) -> int:
        return self._daemons[node].process.pid

    def restart(self, node: int) -> None:
        self._daemons[node].restart()

    def members(self, node: int) -> int:
        """Return how many members this node has not declared lost, including itself."""
        series = rf'^meshdog_job_peers{{.*job_name="{self._job.name}".*}} (\d+)'
        found = re.search(series, self._daemons[node].get("/metrics"), re.MULTILINE)
        return int(found[1]) + 1 if found else 0

    def send_event(self, node: int) -> None:
        ask(self._daemons[node].socket, "kill", target=self._job.name)


class _Header(msgspec.Struct, rename="pascal"):
    """The header of a reply in Serf's RPC."""

    error: str


class _Member(msgspec.Struct, rename="pascal"):
    """One member in Serf's reply to `members`."""

    status: str


class _Members(msgspec.Struct, rename="pascal"):
    """The body of Serf's reply to `members`."""

    members: list[_Member]


class SerfCluster:
    """Serf agents on loopback, with one of Serf's timing profiles."""

    event_line = "Received event: user-event: verdict"

    def __init__(self, folder: Path, size: int, profile: str) -> None:
        self.size, self.label = size, f"Serf, {profile}"
        # meshdog signs its messages, so turn on Serf's encryption to compare like with like.
        self._flags = [f"-profile={profile}", f"-encrypt={base64.b64encode(os.urandom(32)).decode()}"]
        self._ports = [(free_port(), free_port()) for _ in range(size)]
        self.logs = [folder / f"serf-{profile}-{node}.log" for node in range(size)]
        self._agents = [self._start(node) for node in range(size)]

    def _start(self, node: int) -> subprocess.Popen:
        gossip, rpc = self._ports[node]
        command = ["serf", "agent", f"-node=node{node}", f"-bind=127.0.0.1:{gossip}", f"-rpc-addr=127.0.0.1:{rpc}"]
        command += [*self._flags, *([f"-join=127.0.0.1:{self._ports[0][0]}"] if node else [])]
        with open(self.logs[node], "ab") as log:
            agent = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        wait_for(lambda: self._answers(node), self.logs[node].read_text)
        return agent

    def _answers(self, node: int) -> bool:
        try:
            return bool(self.members(node))
        except ConnectionRefusedError:
            return False

    def begin_run(self) -> None:
        pass

    def pid(self, node: int) -> int:
        return self._agents[node].pid

    def restart(self, node: int) -> None:
        self._agents[node].wait()
        self._agents[node] = self._start(node)

    def members(self, node: int) -> int:
        """Return how many members this node reports as alive. Serf includes suspected ones."""
        (answer,) = self._call(node, "members", answer=[_Members])
        return sum(member.status == "alive" for member in answer.members)

    def send_event(self, node: int) -> None:
        # Coalescing would hold the event back for a second or more.
        self._call(node, "event", {"Name": "verdict", "Payload": "", "Coalesce": False}, answer=[])

    def _call(self, node: int, command: str, *body: object, answer: list[type]) -> list:
        """Make one RPC call, and return its bodies. Each message is a MessagePack header and an optional body."""
        request = [{"Command": "handshake", "Seq": 0}, {"Version": 1}, {"Command": command, "Seq": 1}, *body]
        shape = (_Header, _Header, *answer)
        received = bytes([0x90 + len(shape)])  # An array header, so that the values decode as one tuple.
        with socket.create_connection(("127.0.0.1", self._ports[node][1]), timeout=10) as connection:
            connection.sendall(b"".join(map(msgspec.msgpack.encode, request)))
            while chunk := connection.recv(65536):
                received += chunk
                try:
                    handshake, header, *values = msgspec.msgpack.decode(received, type=tuple[shape])
                except msgspec.DecodeError:  # The reply is not complete yet.
                    continue
                if error := handshake.error or header.error:
                    raise RuntimeError(f"Serf refused {command}: {error}")
                return values
        raise RuntimeError(f"Serf's answer to {command} cannot be read: {received[1:200]!r}")


Cluster = MeshdogCluster | SerfCluster
