"""`meshdog report` on stored records, and the files that hold them."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from harness.run_records import Attempt

from watchdog.cli.main import main
from watchdog.core.runs.report import Report
from watchdog.daemon.runs import record_files

ROOT = Path(__file__).parents[2]
# The sample is of a real run, with steps of 0.2 s and saves of 1 s, which hung for 10 s after step 89.
SAMPLE = {
    "job": "train.py",
    "wall_s": 66.204,
    "attempts": 2,
    "saves": 4,
    "redone_steps": 40,
    "seconds": {
        "training": 40.059,
        "startup": 3.629,
        "saving": 4.05,
        "phases": 0.091,
        "stalled": 10.309,
        "restarting": 0.0,
        "redone": 8.066,
    },
}


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)])


def store(folder, record, age_s=0):
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    (path := folder / "runs" / record_files.file_name(record)).write_bytes(msgspec.json.encode(record))
    os.utime(path, (time.time() - age_s,) * 2)
    return path


def test_records_of_format_1_give_the_same_report_in_every_form(tmp_path):
    shutil.copytree(ROOT / "tests/data/format-1/runs", tmp_path / "runs")
    found = json.loads(report("--json", "--state-dir", tmp_path).stdout)
    assert {key: found[key] for key in ("job", "wall_s", "attempts", "saves", "redone_steps", "seconds")} == SAMPLE
    text = report("train.py", "--state-dir", tmp_path, "--html", tmp_path / "page.html").stdout
    assert text == "" and "A hang cost" in (tmp_path / "page.html").read_text()
    text = report(found["history"][0]["incident"], "--state-dir", tmp_path).stdout
    assert text.startswith("Job train.py finished after ")
    assert "steps 0 to 89, 40 lost" in text and f"meshdog explain {found['id']}" in text


def test_the_page_can_go_to_stdout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(tmp_path, Attempt().train(range(9)).end(job="größe"))
    page = report("--state-dir", ".", "--html", "-").stdout
    assert "größe" in page and page.rstrip().endswith("</html>") and os.listdir() == ["runs"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("started", "1e18"),
        ("started", "-1e18"),
        ("at_s", "1e18"),
        ("startup_s", "1e308"),
        ("longest_pause_s", "1e308"),
        ("stall", "-1"),
        ("steps", "-1"),
        ("label", "9" * 400),
    ],
    ids=lambda text: text[:16],
)
def test_a_record_with_an_impossible_number_is_skipped(tmp_path, caplog, key, value):
    store(tmp_path, Attempt().train(range(9)).end(job="good"))
    path = store(tmp_path, Attempt().train(range(9)).end(job="bad", started=2000))
    path.write_text(re.sub(rf'"{key}":[\d.]+', f'"{key}":{value}', path.read_text()))
    assert report("--state-dir", tmp_path).stdout.startswith("Job good finished")
    assert f"skipped {path}" in caplog.text


def test_every_key_is_documented():
    section = (ROOT / "docs/json.md").read_text().split("## Report")[1].split("\n## ")[0]
    assert set(Report.__struct_fields__) <= set(re.findall(r"`(\w+)`", section))


def test_files_that_cannot_be_read_are_skipped_and_left(tmp_path, caplog):
    good = store(tmp_path, Attempt().train(range(9)).end(job="a\x1b[2J\nb"))
    bad = [good.with_name(f"0-00000000-0000000{index}-0.json") for index in range(3)]
    for path, text in zip(bad, ["", '{"format": 2}', '{"format": 1, "id": 7}'], strict=True):
        path.write_text(text)
    assert report("--state-dir", tmp_path).stdout.startswith(r"Job a\x1b[2J\nb finished after 3.9s.")
    assert caplog.text.count("skipped") == 3 and "format 2 is from a later meshdog" in caplog.text
    assert all(path.exists() for path in bad)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--state-dir", "empty"], "no job of yours has been recorded in empty"),
        (["--state-dir", "missing"], "--state-dir: cannot read missing: No such file"),
        (["--socket", "missing"], "no daemon at missing"),
        (["other", "--state-dir", "."], "no record of a job 'other'"),
        (["x" * 2000, "--state-dir", "."], "JOB must have 1 to 1,200 characters"),
        (["--html", "missing/page.html", "--state-dir", "."], "--html: cannot write missing/page.html"),
        (["--html", "--json", "--state-dir", "."], "--html needs a file's name, and got '--json'"),
        (["--html", "-", "--json", "--state-dir", "."], "cannot both write to stdout"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capfd, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    store(tmp_path, Attempt().train(range(9)).end())
    assert report(*arguments).exit_code == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line


def test_a_running_attempt_is_unknown_once_its_daemon_has_gone(tmp_path):
    here, pid, started = record_files.this_daemon()
    daemons = {"alive": (here, pid, started), "killed": (here, pid, started - 1)}
    for job, age_s in {"alive": 600, "killed": 5, "elsewhere": 5, "silent": 600}.items():
        fields = {"job": job, "daemon": daemons.get(job, ("another node", 1, 1)), "started": time.time() - age_s}
        store(tmp_path, Attempt().train(range(9)).end("running", **fields))
    outcomes = {record.job: record.outcome for record in record_files.read_all([tmp_path / "runs"])}
    assert outcomes == {"alive": "running", "killed": "unknown", "elsewhere": "running", "silent": "unknown"}


def test_few_of_many_nodes_copies_are_read(tmp_path):
    for node in range(20):
        store(tmp_path / f"nodes/n{node}", Attempt().end(id="abc", first_rank=8 * (19 - node)))
    records = record_files.read_all(record_files.folders_in(str(tmp_path)))
    assert [record.first_rank for record in records] == [0, 8, 16]


def test_the_oldest_attempts_of_the_user_with_the_most_are_removed(tmp_path):
    others = store(tmp_path, Attempt().end(uid=1), age_s=9000)
    paths = [store(tmp_path, Attempt().end(uid=2), age_s=100 - index) for index in range(5)]
    os.utime(shutil.copy(others, f"{others}.1234.tmp"), (0, 0))
    record_files.remove_oldest(str(tmp_path / "runs"), kept=3)
    assert set((tmp_path / "runs").iterdir()) == {others, *paths[3:]}
