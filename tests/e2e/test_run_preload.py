"""`meshdog run --preload`: the next run imports ahead of time, and never runs beside the current one."""

import signal
import sys

import psutil
import pytest
from harness.daemons import meshdog
from harness.processes import is_running
from harness.restarts import PYTHON, RestartingLaunch, run_with

LIBRARY = """
import os
open(f"imported-{os.environ['RANK']}-{os.environ['MESHDOG_RESTART_COUNT']}", "w").write(str(os.getpid()))
"""
# Rank 1 dies in the first FAILURES attempts, each time once the test says so.
BODY = """
    write(f"preloaded-{RANK}-{COUNT}", "library" in sys.modules)
    write(f"variables-{RANK}-{COUNT}", [name for name in os.environ if "STANDBY" in name or "REPORT_TO" in name])
    train(lambda: os.path.exists(f"go-{COUNT}"))
    run(die, fails=COUNT < int(os.environ["FAILURES"]))
"""


def start(folder, failures=1, command=PYTHON, library=LIBRARY, restarts=3):
    job = RestartingLaunch(folder, BODY, FAILURES=failures)
    (site := job.folder / "site").mkdir()
    (site / "library.py").write_text(library)
    job.env["PYTHONPATH"] = ":".join([str(site), *filter(None, sys.path)])
    for rank in range(2):
        job.rank(rank, 2, (*run_with(restarts, "--preload=math,library"), *command))
    return job


def standbys(job, count):
    return [int(job.read(f"imported-{rank}-{count}")) for rank in range(2)]


def preloaded(job, count):
    return [job.read(f"preloaded-{rank}-{count}") == "True" for rank in range(2)]


def test_each_restart_is_the_standby_and_the_last_run_has_none(folder):
    job = start(folder, failures=2, restarts=2)
    for count in (1, 2):
        waiting = standbys(job, count)
        assert [job.counts(rank) for rank in range(2)] == [list(range(count))] * 2
        job.touch(f"go-{count - 1}")
        assert preloaded(job, count) == [True, True]
        assert [job.starts(rank)[-1]["pid"] for rank in range(2)] == waiting
    job.touch("go-2")
    job.assert_ran([0, 1, 2], [0, 0], ["restart", "restart"])
    assert preloaded(job, 0) == [False, False]
    assert {path.read_text() for path in job.folder.glob("variables-*")} == {"[]"}
    assert not list(job.folder.glob("imported-*-3"))
    report = job.report()
    starts = [report["started"] + attempt["start_s"] for attempt in report["history"]]
    verdicts = sorted(verdict["time"] for verdict in job.verdicts() if verdict["node"] == "node0")
    assert [began > verdict for began, verdict in zip(starts[1:], verdicts, strict=True)] == [True, True]


def test_a_healthy_job_finishes_while_its_standby_hangs_and_leaves_no_process(folder):
    job = start(folder, failures=0, library=LIBRARY + "import time; time.sleep(3600)")
    waiting = standbys(job, 1)
    job.touch("go-0")
    job.assert_ran([0], [0, 0], [])
    job.wait(lambda: not any(map(is_running, waiting)), "the standbys to end")


def test_a_standby_exits_if_meshdog_run_is_killed(folder):
    job = start(folder)
    waiting = standbys(job, 1)[0]
    job.processes[0].kill()
    job.wait(lambda: not is_running(waiting), "the standby to exit")
    assert job.counts(0) == [0]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_standby_that_dies_is_no_failure_and_the_restart_starts_afresh(folder, number):
    job = start(folder)
    psutil.Process(waiting := standbys(job, 1)[0]).send_signal(number)
    job.wait(lambda: not is_running(waiting), "the standby to die")
    job.touch("go-0"), job.touch("go-1")
    job.assert_restarted_once()
    assert preloaded(job, 1) == [False, True]


def test_a_failed_import_is_reported_and_the_restart_starts_afresh(folder):
    job = start(folder, library="import sys; sys.modules['json'] = None; raise ImportError('no driver')")
    job.wait(lambda: job.log().count("cannot import library, so a restart is no quicker") == 2, "the notices")
    job.touch("go-0"), job.touch("go-1")
    job.assert_restarted_once()


@pytest.mark.parametrize(
    "command",
    [("sh", "-c", f"echo >> shell-$RANK; exec {' '.join(PYTHON)}"), ("env", "-u", "PYTHONPATH", *PYTHON)],
    ids=["shell", "no-sitecustomize"],
)
def test_a_command_that_could_not_be_held_back_gets_no_standby(folder, command):
    job = start(folder, failures=0, command=command)
    job.wait(lambda: job.log().count("--preload is ignored") == 2, "the notices")
    job.touch("go-0")
    job.assert_ran([0], [0, 0], [])
    assert {path.read_text() for path in job.folder.glob("shell-*")} <= {"\n"}


@pytest.mark.parametrize(
    "words",
    [
        "--restarts=1 --preload=a/b -- true",
        "--preload=a -- true",
        "--restarts=1 --preload=train.py -- true src/train.py",
        "--restarts=1 --preload=a,src.train -- true -m src.train",
    ],
)
def test_a_preload_that_cannot_work_is_refused(words):
    done = meshdog("run", *words.split())
    assert (done.returncode, done.stderr.startswith("meshdog: --preload")) == (1, True)
