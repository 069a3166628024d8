"""Warnings that were open when their daemon died are closed, and those of a daemon that still runs are not."""

import asyncio
import json
import subprocess
import sys

import pytest

from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import Finding, Kind
from watchdog.daemon.base.tasks import spawn, until
from watchdog.daemon.incidents import incident_files, store
from watchdog.daemon.incidents.store import Store

WARNING = incident_files.incident_of("0123456789", Finding(Kind.STALL, "no progress"), Action.WARNED, "node0", 0)
# Stores the warning that it is given, as a daemon does, and then waits to be killed.
OTHER_DAEMON = """
import asyncio, sys, msgspec
from watchdog.core.incident import Incident
from watchdog.daemon.incidents.store import Store

async def main():
    (store := Store(sys.argv[1])).put(msgspec.json.decode(sys.argv[2], type=Incident))
    await store.flush(60)
    print(flush=True)
    sys.stdin.read()

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def follow_quickly(monkeypatch):
    monkeypatch.setattr(store, "_FOLLOW_S", 0.01)


def in_file(folder):
    return json.loads((folder / f"incidents/{WARNING.id}.json").read_text())


def test_a_warning_is_open_for_as_long_as_its_daemon_lives(tmp_path):
    command = [sys.executable, "-c", OTHER_DAEMON, tmp_path, json.dumps(WARNING.to_dict())]

    async def share_the_folder(other):
        ours = Store(str(tmp_path))
        following = spawn(ours.follow_inherited("node0"))
        assert not await until(following.done, 0.1)
        assert ours.all()[0].is_open
        other.kill()
        other.wait()
        assert incident_files.read_all(str(tmp_path / "incidents"))[0].outcome == Outcome.DAEMON_STOPPED
        assert await until(following.done, 30)
        await ours.flush(30)
        return ours.all()[0]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        closed = asyncio.run(share_the_folder(other))
    assert closed.outcome == in_file(tmp_path)["outcome"] == Outcome.DAEMON_STOPPED
    assert closed.resolved >= closed.time
    assert list((tmp_path / "open-warnings").iterdir()) == []


@pytest.mark.parametrize(
    ("node", "is_raised_again", "outcome"),
    [("node0", False, Outcome.DAEMON_STOPPED), ("node1", False, ""), ("node0", True, "")],
    ids=["this node's", "another node's", "one that this daemon raises again"],
)
def test_an_earlier_releases_warning_has_no_lock_and_is_closed_only_by_its_node(
    tmp_path, node, is_raised_again, outcome
):
    incident_files.write(str(tmp_path / "incidents"), WARNING)

    async def start():
        ours = Store(str(tmp_path))
        following = spawn(ours.follow_inherited(node))
        await asyncio.sleep(0)
        if is_raised_again:
            ours.put(WARNING)
        await until(following.done, 30 if node == "node0" else 0.1)
        await ours.flush(30)
        return ours.all()[0]

    assert asyncio.run(start()).outcome == in_file(tmp_path)["outcome"] == outcome
