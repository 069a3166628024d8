"""The store of incidents: eviction, stored formats, and disks or threads that fail."""

import asyncio
import errno
import json
import os
from pathlib import Path
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from watchdog.core.incident import Incident
from watchdog.daemon.api.commands import Commands
from watchdog.daemon.base.errors import ConfigError
from watchdog.daemon.base.tasks import until
from watchdog.daemon.incidents import incident_files
from watchdog.daemon.incidents.incident_files import FORMAT
from watchdog.daemon.incidents.store import Store, check_state_dir
from watchdog.daemon.net.unix_messages import CliRequest


def incident(number, action="killed", **fields):
    return Incident(
        format=FORMAT, id=f"{number:010x}", job="j", kind="hang", action=action, summary="s", time=number, **fields
    )


def stored_after(folder, *added):
    """Add these incidents to a store that keeps three, and return the numbers of those on disk."""

    async def put():
        store = Store(str(folder), kept=3)
        for new in added:
            store.put(new)
            await store.flush(10)

    asyncio.run(put())
    return [int(stored.id, 16) for stored in incident_files.read_all(str(folder / "incidents"))]


def test_the_oldest_go_first_and_warnings_never_push_out_a_verdict(tmp_path):
    added = [incident(n) for n in range(4)] + [incident(n, "warned") for n in range(4, 9)]
    assert stored_after(tmp_path, *added) == [1, 2, 3, 6, 7, 8]


def test_an_incident_that_changes_its_id_is_stored_once_and_found_by_both(tmp_path):
    assert stored_after(tmp_path, incident(1), incident(2, aliases=(incident(1).id,))) == [2]
    assert (
        incident_files.find(incident_files.read_all(str(tmp_path / "incidents")), incident(1).id).id == incident(2).id
    )


def test_a_file_of_a_later_format_is_left_as_it_is(tmp_path, caplog):
    (tmp_path / "incidents").mkdir()
    (tmp_path / "incidents/00000000ff.json").write_text('{"format": 99}')
    assert stored_after(tmp_path, *map(incident, range(5))) == [2, 3, 4]
    assert (tmp_path / "incidents/00000000ff.json").exists()
    assert "format 99 is from a later meshdog" in caplog.text


def test_incidents_of_format_1_open_whole():
    paths = sorted((Path(__file__).parents[1] / "data/format-1/incidents").iterdir())
    assert paths
    for path in paths:
        shown = json.loads(json.dumps(incident_files.read_one(str(path.parent), path.stem).to_dict(evidence=True)))
        stored = json.loads(path.read_text())
        assert (stored.pop("evidence") or {}).items() <= (shown["evidence"] or {}).items()
        assert stored.items() <= shown.items()


def test_one_users_many_incidents_do_not_push_out_anothers(tmp_path):
    added = [incident(0, uid=1), *(incident(n, uid=2) for n in range(1, 6))]
    assert stored_after(tmp_path, *added) == [0, 4, 5]


def test_an_incident_that_cannot_be_written_holds_up_no_other(tmp_path):
    async def run():
        store = Store(str(tmp_path), kept=3)
        (blocked := tmp_path / f"incidents/{incident(9).id}.json").mkdir()
        store.put(incident(9))
        for number in range(1, 5):
            store.put(incident(number))
            assert await until(lambda: store.unsaved == 1, 20)
        assert await until(lambda: len(list(blocked.parent.glob("*.json"))) == 3, 20), "old files still go"
        blocked.rmdir()
        await store.flush(20)

    asyncio.run(run())
    assert stored_after(tmp_path) == [3, 4, 9]


@pytest.mark.parametrize("name", ["", "../outside", "UPPER"])
def test_an_id_that_is_no_file_name_is_still_stored(tmp_path, name):
    async def run():
        store = Store(str(tmp_path))
        store.put(replace(incident(1), id=name))
        await store.flush(5)

    asyncio.run(run())
    assert [stored.id for stored in incident_files.read_all(str(tmp_path / "incidents"))] == [name]
    assert [path.name for path in tmp_path.iterdir()] == ["incidents"]


def test_an_incident_is_saved_once_a_thread_can_be_started_again(tmp_path, monkeypatch):
    async def run():
        store = Store(str(tmp_path))
        with monkeypatch.context() as short:
            short.setattr(
                "watchdog.daemon.incidents.store.in_thread", Mock(side_effect=RuntimeError("can't start new thread"))
            )
            store.put(incident(1))
            assert await until(lambda: store.failing, 5)
        await store.flush(20)

    asyncio.run(run())
    assert stored_after(tmp_path) == [1]


def test_an_old_file_that_cannot_be_removed_for_lack_of_a_thread_is_no_internal_error(tmp_path, monkeypatch, caplog):
    refused = []

    async def only_for_writes(call):
        if call.func is incident_files.remove:
            refused.append(call)
            raise OSError(errno.EAGAIN, "no thread can be started")
        call()

    monkeypatch.setattr("watchdog.daemon.incidents.store.in_thread", only_for_writes)
    assert stored_after(tmp_path, *map(incident, range(5)))[-3:] == [2, 3, 4]
    assert refused
    assert not caplog.text


def test_a_fault_in_the_daemon_is_logged_and_not_shown_as_the_users(tmp_path, monkeypatch, caplog):
    async def ask(name):
        return await Commands(None, None, Store(str(tmp_path)), None, None).run(CliRequest(name), 0)

    assert asyncio.run(ask("explain")) == {"error": "no incidents yet"}
    assert not caplog.text
    monkeypatch.setattr(Store, "all", lambda store: {}["a key"])
    assert "internal error" in asyncio.run(ask("explain"))["error"]
    assert "KeyError: 'a key'" in caplog.text


def test_a_folder_that_another_sidecar_makes_during_the_check_is_usable(tmp_path, monkeypatch):
    real_stat = os.stat

    def stat_before_the_other_sidecar(path):
        try:
            return real_stat(path)
        except FileNotFoundError:
            os.mkdir(path)
            raise

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat_before_the_other_sidecar)
        check_state_dir(str(tmp_path))
    assert (tmp_path / "incidents").is_dir()


def test_a_link_to_a_missing_folder_is_refused(tmp_path):
    (tmp_path / "state").symlink_to(tmp_path / "gone")
    with pytest.raises(ConfigError, match="No such file or directory"):
        check_state_dir(str(tmp_path / "state"))
