"""`meshdog nodes`, on incidents as sidecars store them."""

import json
import time

import pytest
from click.testing import CliRunner
from harness.incidents import HOUR, gpu_fault, lost, verdict
from msgspec.structs import replace

from watchdog.cli.main import main
from watchdog.cli.nodes import suspect_names
from watchdog.common import sockets
from watchdog.daemon.incidents import incident_files


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """The user's state folder, which does not exist yet. There is no daemon."""
    monkeypatch.setenv("MESHDOG_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("MESHDOG_SOCKET", str(tmp_path / "none.sock"))
    monkeypatch.setattr(sockets, "user_folder", lambda: str(tmp_path / "user"))
    return tmp_path / "state"


def store(state, incident, on="abcd"):
    for node in on:
        incident_files.write(str(state / "nodes" / node / "incidents"), replace(incident, node=node))
    return incident


def nodes(*flags, status=0):
    result = CliRunner().invoke(main, ["nodes", *map(str, flags)], catch_exceptions=False)
    assert result.exit_code == status
    return result.stdout


def test_with_no_daemon_and_no_state_nothing_is_printed(state, capfd):
    assert nodes("--exclude") == ""
    assert nodes("--json") == "[]\n"
    assert nodes() == "No node is a suspect.\n"
    assert capfd.readouterr().err == ""
    assert not state.exists()


@pytest.mark.parametrize(("flag", "words"), [("--state-dir", "cannot read"), ("--socket", "no daemon at")])
def test_a_missing_source_is_an_error_that_keeps_no_job_from_being_submitted(state, capfd, flag, words):
    nodes(flag, state, status=1)
    assert nodes(flag, state, "--exclude") == ""
    assert capfd.readouterr().err.count(words) == 2


def test_suspects_are_listed_with_their_evidence(state):
    loss, fault = store(state, lost("a"), on="bcd"), store(state, gpu_fault("b", age=2))
    store(state, verdict("c", kind="hang", fault_of="code"))
    assert nodes("--exclude") == nodes("--exclude", "--state-dir", state) == "b,a\n"
    assert suspect_names(None, None) == ["b", "a"]
    expires = fault.time + 168 * HOUR
    evidence = {"id": fault.id, "time": fault.time, "kind": "gpu_fault", "job": "train", "headline": "it failed on b"}
    assert json.loads(nodes("--json"))[0] == {
        "node": "b",
        "score": 5,
        "expires": expires,
        "excluded": True,
        "evidence": [evidence | {"reason": "hardware", "expires": expires}],
    }
    when, until = (time.strftime("%Y-%m-%d %H:%M", time.localtime(loss.time + hours * HOUR)) for hours in (0, 24))
    assert nodes().splitlines()[2:4] == [
        f"a: a job lost it; score 1 of 10, until {until}",
        f"  {loss.id}  {when}  node_lost  train: it failed on a",
    ]


def test_the_folder_that_sidecars_fall_back_on_is_read_too(tmp_path):
    store(tmp_path / "user/state", gpu_fault("a"))
    assert nodes("--exclude") == "a\n"


def test_one_copy_of_each_incident_is_read(state, monkeypatch):
    for incident in (gpu_fault("a"), verdict("b"), lost("e")):
        store(state, incident)
    read, read_one = [], incident_files.read_one
    monkeypatch.setattr(incident_files, "read_one", lambda *place: read.append(place) or read_one(*place))
    assert (nodes("--exclude"), len(read)) == ("a,e\n", 3)


@pytest.mark.parametrize(
    ("sides", "faults_of", "expected"),
    [
        (("a", "b"), ("node", "node"), ""),
        (("ac", "bd"), ("node", "node"), ""),
        (("a", "bc"), ("network", "node"), "a\n"),
        (("ab", "c"), ("node", "network"), "c\n"),
    ],
)
def test_a_split_stored_under_one_id_makes_no_suspect_of_both_sides(state, sides, faults_of, expected):
    for side, other, fault_of in zip(sides, sides[::-1], faults_of, strict=True):
        store(state, lost(*other, id="5911759117", fault_of=fault_of, node_count=len(side + other)), on=side)
    assert nodes("--exclude") == expected


def test_a_fault_on_every_node_excludes_half_and_says_so(state, capfd):
    for age, node in enumerate("abcd"):
        store(state, gpu_fault(node, age=age))
    assert nodes("--exclude") == "a,b\n"
    assert "suspect, but not excluded: c, d" in capfd.readouterr().err
    assert nodes().count("Not in --exclude, because too many nodes are suspects") == 2


def test_nodes_that_ran_jobs_without_incidents_count_towards_that_half(state):
    for node in "ab":
        store(state, gpu_fault(node, node_count=1), on=node)
    assert nodes("--exclude") == "a\n"
    for node in "cd":
        (state / "nodes" / node).mkdir()
    assert nodes("--exclude") == "a,b\n"


def test_a_strange_name_is_shown_as_text_and_never_excluded(state):
    store(state, gpu_fault(name := "../[red]\x1b[2J,b"))
    assert nodes("--exclude") == ""
    assert "not a plain host name" in nodes()
    assert "../[red]\\x1b[2J,b: " in nodes()
    assert "\x1b" not in nodes() + nodes("--forgive", name)
    assert nodes("--json") == "[]\n"


def test_a_date_in_the_future_gives_a_warning(state, capfd):
    store(state, gpu_fault("b", age=-24 * 365))
    assert nodes("--exclude") == ""
    assert "a date in the future; check the clocks here and on a" in capfd.readouterr().err


def test_a_forgiven_node_starts_afresh(state):
    store(state, gpu_fault("a", age=-3))  # Its clock is ahead of this one.
    store(state, lost("b"), on="acd")
    for rank in (1, 2):
        store(state, verdict("a", rank))
    assert nodes("--forgive", "a") == "Forgave a for 1 incident. Later incidents count against it again.\n"
    assert [json.loads(path.read_text())["format"] for path in (state / "forgiven").iterdir()] == [1]
    store(state, verdict("a", 3))
    assert nodes("--exclude") == "b\n"
    later = store(state, gpu_fault("a", age=3))  # Now its clock is behind.
    assert [item["id"] for item in json.loads(nodes("--json"))[0]["evidence"]] == [later.id]
    nodes("--forgive", "b")
    assert nodes("--exclude") == "a\n"


def test_only_a_suspect_can_be_forgiven(state, capfd):
    store(state, gpu_fault("a"))
    nodes("--forgive", "b", status=1)
    assert "'b' is not a suspect, so nothing was changed; the suspects are a" in capfd.readouterr().err
    nodes("--forgive", "a", "--exclude", status=2)
    assert not (state / "forgiven").exists()


def test_forgiveness_that_cannot_be_written_is_an_error(state, capfd):
    store(state, gpu_fault("a"))
    (state / "forgiven").touch()
    assert nodes("--forgive", "a", status=1) == ""
    assert f"a is not forgiven: cannot write in {state}/forgiven" in capfd.readouterr().err
    assert nodes("--exclude") == "a\n"


DAMAGE = [b"", b'{"format": 1, "node"', b'{"format": 1}', b'{"format": 2}', b"\xff\x00"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_incident_is_kept_and_another_copy_is_read(state, caplog, damage):
    fault = store(state, gpu_fault("b"))
    (path := state / f"nodes/a/incidents/{fault.id}.json").write_bytes(damage)
    assert nodes("--exclude") == "b\n"
    assert f"skipped {path.name} in {path.parent}" in caplog.text
    assert path.read_bytes() == damage


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_forgiveness_is_kept_and_the_node_can_be_forgiven_again(state, capfd, damage):
    store(state, gpu_fault("a"))
    nodes("--forgive", "a")
    (path,) = (state / "forgiven").iterdir()
    path.write_bytes(damage)
    assert nodes("--exclude") == "a\n"
    assert f"skipped {path}" in capfd.readouterr().err
    nodes("--forgive", "a")
    assert nodes("--exclude") == ""
    assert path.read_bytes() == damage
