"""Which incident `meshdog explain` shows, from state folders and from files."""

import json
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from harness.incidents import gpu_warning, verdict

from watchdog.cli import incident_file
from watchdog.cli.main import main
from watchdog.core.incident import Incident
from watchdog.core.states import Outcome
from watchdog.daemon.alerts.alert import alert_of
from watchdog.daemon.alerts.formats import render
from watchdog.daemon.config.alert_targets import Webhook
from watchdog.daemon.incidents import incident_files

DATA = Path(__file__).parents[1] / "data/format-1"
STORED = (DATA / "incidents/3e66aa145c.json").read_text()
HANG = msgspec.json.decode(STORED, type=Incident)
PRINTED = json.dumps(HANG.to_dict(evidence=True), indent=2)
OLDER = verdict("n", time=1e9).to_dict()


@pytest.fixture
def run(capfd):
    def run(*arguments):
        """Return the exit status, and all that is printed."""
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        return result.exit_code, result.output + capfd.readouterr().err

    return run


def sent_to(format):
    return render(alert_of(HANG), Webhook(url="http://127.0.0.1", format=format, routing_key="k"), 0)[0]


WITH_STACKS = {
    "stored": STORED.encode(),
    "printed": PRINTED.encode(),
    "by PowerShell": PRINTED.replace("\n", "\r\n").encode("utf-16"),
    "by Notepad": PRINTED.encode("utf-8-sig"),
    "pasted": f"[me@head ~]$ meshdog explain --json\nmeshdog: a remark\n```json\n{PRINTED}\n```\n".encode(),
    "coloured by jq": PRINTED.replace('"id"', '\x1b[34;1m"id"\x1b[0m').encode(),
    "one on each line": f"{STORED}{json.dumps(OLDER)}\n".encode(),
    "with a later key": json.dumps(json.loads(STORED) | {"new": 1}).encode(),
}
WITHOUT_STACKS = {
    "a list": json.dumps([HANG.to_dict(), OLDER], indent=2).encode(),
    "an overview": json.dumps({"jobs": [], "incidents": [HANG.to_dict(private=False)]}).encode(),
    "a webhook's body": sent_to("json"),
    "PagerDuty's": sent_to("pagerduty"),
    "a command's input": msgspec.json.encode(alert_of(HANG)),
    "unsent alerts": next((DATA / "alerts").iterdir()).read_bytes(),
}


@pytest.mark.parametrize("shape", WITH_STACKS | WITHOUT_STACKS)
def test_a_colleagues_file_opens_however_it_was_saved(tmp_path, run, shape):
    (path := tmp_path / "from a colleague").write_bytes((WITH_STACKS | WITHOUT_STACKS)[shape])
    status, text = run("explain", path)
    assert status == 0, text
    assert "llama: rank 3 (node1, pid 11256) hung at step 11" in text
    assert f"What to do: {HANG.advice}" in text
    assert ("/opt/job/trainer.py:86 in sleep_for_ever" in text) == (shape in WITH_STACKS)
    assert ("this copy has no stacks" in text) == (shape in WITHOUT_STACKS)


def test_a_file_of_several_takes_an_id_and_one_of_stacks_shows_them(tmp_path, run):
    (path := tmp_path / "all.json").write_bytes(WITHOUT_STACKS["a list"])
    assert "the latest of 2 incidents" in run("explain", path)[1]
    assert "it failed on n" in run("explain", path, "--id", OLDER["id"])[1]
    status, text = run("explain", path, "--id", "ffff")
    assert (status, f"its latest are {OLDER['id']}, {HANG.id}" in text) == (1, True)
    path.write_text(json.dumps({"jobs": [{"job": "llama", "id": "1", "evidence": json.loads(STORED)["evidence"]}]}))
    assert "/opt/job/trainer.py:86 in sleep_for_ever" in run("explain", path)[1]


def test_a_files_text_cannot_control_the_terminal(tmp_path, run):
    (path := tmp_path / "a.json").write_text(STORED.replace("llama", "\\u001b[2J\\ud800").replace("idle", "\\u001b]0;"))
    status, text = run("explain", path)
    assert (status, "\x1b" in text, "\\x1b[2J" in text) == (0, False, True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file or directory"),
        ("", "has no JSON in it"),
        ("3e66aa145c  2026-12-25 07:03:41  killed  hang", "cannot be read back"),
        (PRINTED[:900], "may have been cut short"),
        ('{"a":' * 10_000, "not valid JSON"),
        ("[]", "has no incident in it"),
        ('{"node": "n", "jobs": []}', "is the state of running jobs"),
        ('{"job": "llama", "wall_s": 1, "incidents": ["3e66aa145c"]}', "is a report"),
        (STORED.replace('"format":1', '"format":2'), "from a later meshdog"),
        (STORED.replace('"step":11', '"step":"x"'), "Expected `int | null`, got `str`"),
        (STORED.replace("1798181821.8301747", "1e300"), "is not a Unix time"),
        (STORED + " " * 60_000, "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_any_other_file_gets_an_error_that_names_it(tmp_path, run, monkeypatch, content, words):
    monkeypatch.setattr(incident_file, "MAX_BYTES", 60_000)
    path = tmp_path / "sent.json"
    if content is not None:
        path.write_text(content)
    status, text = run("explain", path)
    assert (status, text.count("\n"), str(path) in text) == (1, 1, True), text
    assert words in text


def test_with_no_id_it_is_the_latest_and_a_stall_that_ended_in_a_kill_is_not_resolved(tmp_path, run):
    def explain_after(incident):
        incident_files.write(str(tmp_path / "incidents"), incident)
        return run("explain", "--state-dir", tmp_path)[1]

    killed = verdict("n", age=2, uid=tmp_path.stat().st_uid)
    assert explain_after(killed).startswith(killed.id)
    assert explain_after(gpu_warning("n", age=1.99)).startswith(killed.id)
    stall = verdict("n", kind="stall", action="warned")
    shown = explain_after(stall.close(stall.time + 1, Outcome.KILLED, "abcdef"))
    assert shown.startswith(stall.id)
    assert "stall (ended in a kill: abcdef)" in shown
    assert f"for the last verdict, run `meshdog explain {killed.id}`" in shown
    assert "stall (resolved)" in explain_after(stall.close(stall.time + 1, Outcome.RESOLVED))


def test_with_no_daemon_status_points_to_the_incidents(tmp_path, run):
    status, text = run("status", "--socket", tmp_path / "none")
    assert (status, "no daemon at" in text, "run `meshdog incidents`" in text) == (1, True, True)


@pytest.mark.parametrize("command", ["explain", "incidents"])
def test_with_nothing_stored_and_no_daemon_it_says_where_it_looked(tmp_path, monkeypatch, run, command):
    monkeypatch.setenv("MESHDOG_SOCKET", str(tmp_path / "none"))
    monkeypatch.setenv("MESHDOG_STATE_DIR", str(tmp_path))
    monkeypatch.setattr("watchdog.common.sockets.user_folder", lambda: str(tmp_path))
    status, text = run(command)
    assert status == 1
    assert f"no incident is stored in {tmp_path}, and no daemon" in text
    assert "--state-dir" in text


@pytest.mark.parametrize("command", ["status", "save", "pause"])
def test_a_command_for_a_running_job_points_to_the_jobs_nodes(tmp_path, monkeypatch, run, command):
    monkeypatch.delenv("MESHDOG_SOCKET", raising=False)
    monkeypatch.setattr("watchdog.common.sockets.user_folder", lambda: str(tmp_path))
    monkeypatch.setattr("watchdog.common.sockets.find_daemon", lambda timeout_s: None)
    status, text = run(command)
    assert (status, "run this on one of the job's nodes" in text) == (1, True)


def test_a_list_on_stdin_is_called_stdin(monkeypatch, run):
    monkeypatch.setattr(incident_file, "_read_text", lambda path, name: WITHOUT_STACKS["a list"].decode())
    assert "the latest of 2 incidents in stdin;" in run("explain", "-")[1]
