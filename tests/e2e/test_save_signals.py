"""Saving under `meshdog run`: signals, `--time-limit`, and what a scheduler does to a job's other processes."""

import signal
import sys
import textwrap

import psutil
import pytest
from harness.daemons import meshdog
from harness.saves import PATIENT, SavingLaunch, common_saves, saves_of, training
from harness.sidecars import RUN

SLOW_SAVE = "train_and_save(save=lambda: (mark(f'saving-{RANK}'), wait_for('go')))"
WITH_LOADER = """
loader = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
def save():
    mark(f"saving-{RANK}")
    wait_for("go")
    for _ in range(20):  # More than the workers have prefetched.
        next(loader)
train_and_save(together=lambda: (next(loader), sync()), save=save)
"""


def signal_all_processes(job, number, node=-1):
    """As Slurm and systemd do."""
    supervisor = psutil.Process(job.processes[node].pid)
    for process in [*reversed(supervisor.children(recursive=True)), supervisor]:
        process.send_signal(number)


def assert_stopped(job, reason):
    verdict = job.assert_ended("preempted", [])
    [(step, saved_for, stop)] = [save for save in common_saves(job) if save[2]]
    assert (saved_for, stop, verdict["last_save"]["step"], verdict["severity"]) == (reason, True, step, "silent")
    assert "deadlock" not in job.log()


@pytest.mark.parametrize("node", [0, 1])
def test_sigusr1_saves_and_sigterm_stops_from_any_node(folder, node):
    job = SavingLaunch(folder, "train_and_save()").start_ranks()
    job.signal(signal.SIGUSR1, node)
    job.wait(lambda: "every rank saved at step" in job.log(node), "the save")
    assert common_saves(job)[0][1:] == ("signal", False)
    job.signal(signal.SIGTERM, node)
    assert_stopped(job, "signal")


def test_torchrun_and_loader_workers_outlive_a_signal_to_every_process(folder):
    job = SavingLaunch(folder, WITH_LOADER, torch=True, size=2)
    training(job.torchrun(0, "--max-restarts=1").torchrun(1, "--max-restarts=1"))
    signal_all_processes(job, signal.SIGTERM)
    job.read("saving-0"), job.read("saving-1")
    assert "Received Signals.SIGTERM" not in job.log()  # So torchrun's own 30 s have not begun.
    (job.folder / "go").touch()
    assert_stopped(job, "signal")


@pytest.mark.parametrize(("second", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_second_signal_goes_straight_through(folder, second, status):
    job = SavingLaunch(folder, SLOW_SAVE, size=1).start_ranks()
    job.signal(signal.SIGTERM)
    job.read("saving-0")
    job.wait(lambda: job.signal(second) or job.processes[0].poll() is not None, "the end")
    assert saves_of(job, 0) == []
    assert job.statuses() == [status]
    assert [verdict["notes"][0].startswith("a second signal") for verdict in job.verdicts()] == [True]


def test_the_signal_is_passed_on_when_the_save_timeout_runs_out(folder):
    job = SavingLaunch(folder, SLOW_SAVE, PATIENT | {"save": 3, "deadlock": 2}).start_ranks()
    job.signal(signal.SIGTERM)
    job.wait(lambda: job.processes[1].poll() is not None, "the signalled node to exit")
    (job.folder / "go").touch()
    assert job.statuses() == [75, 75]
    assert [verdict["kind"] for verdict in job.verdicts()] == ["preempted"] * 2
    assert "did not finish saving within 3.0s; if a save takes longer, raise MESHDOG_TIMEOUT_SAVE" in job.log(1)


def test_a_save_that_sigkill_cuts_is_reported_with_the_setting_that_allows_longer(folder):
    job = SavingLaunch(folder, SLOW_SAVE, PATIENT | {"node_lost": 3}).start_ranks()
    job.signal(signal.SIGTERM)
    job.read("saving-0"), job.read("saving-1")
    job.wait(job.verdicts, "the incident that is stored in advance")
    signal_all_processes(job, signal.SIGKILL)
    (job.folder / "go").touch()
    assert job.statuses() == [75, -signal.SIGKILL]
    assert [verdict["kind"] for verdict in job.verdicts()] == ["preempted"] * 2
    assert "terminationGracePeriodSeconds" in job.log(0)
    explained = meshdog("explain", "--state-dir", job.folder / "node1").stdout
    assert "SIGKILL cut the save short" in " ".join(explained.split())
    assert "terminationGracePeriodSeconds" in explained


def test_a_job_that_never_saves_gets_its_signal_at_once_and_is_preempted(folder):
    body = """
    for step in steps():
        if step == 3:
            mark(f"training-{RANK}")
    """
    job = SavingLaunch(folder, body).rank(0).rank(1)
    job.read("training-0"), job.read("training-1")
    job.signal(signal.SIGTERM)
    verdict = job.assert_ended("preempted", [])
    assert verdict["severity"] == "silent"
    assert "call watchdog.should_save()" in verdict["advice"]


def test_a_signal_is_not_held_once_a_callbacks_training_has_ended(folder):
    body = """
    from watchdog.integrations.saves import SaveCalls
    saves = SaveCalls(None, True)
    saves.begin()
    for step in steps():
        saves.after_step(resumes_exactly=True)
        Path(f"socket-{RANK}").write_text(os.environ["MESHDOG_SOCKET"]) if step == 3 else None
        if os.path.exists("go"):
            break
    saves.end()
    mark("ended")
    for step in steps():
        pass
    """
    job = SavingLaunch(folder, body, size=1).start_ranks()
    (job.folder / "go").touch()
    job.read("ended")
    job.signal(signal.SIGTERM)
    assert job.statuses() == [143]


def in_a_shell(folder, body, line, timeouts=PATIENT):
    job = SavingLaunch(folder, body, timeouts, size=1)
    return training(job.rank(0, 1, (*RUN, "bash", "-c", line.replace("TRAIN", f"{sys.executable} train.py"))))


def test_a_stop_ends_a_command_that_has_another_stage(folder):
    job = in_a_shell(folder, "train_and_save(together=None)", "TRAIN; TRAIN")
    job.signal(signal.SIGTERM)
    assert (job.statuses(), len(common_saves(job))) == ([75], 1)
    assert "SIGKILL" not in job.log()


def test_a_stop_ends_ranks_that_the_command_started_as_it_exited(folder):
    """torchrun leaves such a rank behind if its SIGTERM comes in the middle of a restart."""
    job, train = SavingLaunch(folder, "train_and_save()"), f"{sys.executable} train.py"
    for rank in range(2):
        job.rank(rank, command=(*RUN, "sh", "-c", f"trap : TERM; {train}; {train} &"))
    training(job).signal(signal.SIGTERM)
    assert_stopped(job, "signal")


def test_a_rank_that_dropped_its_sigterm_gets_it_again_if_the_save_fails(folder):
    job = in_a_shell(folder, SLOW_SAVE, "trap : TERM; TRAIN; exit $?", PATIENT | {"save": 2})
    signal_all_processes(job, signal.SIGTERM)
    assert job.statuses() == [143]


def test_sigusr1_kills_neither_a_rank_with_a_native_handler_nor_a_job_that_has_finished(folder):
    body = """
    import faulthandler
    faulthandler.register(signal.SIGUSR1)
    for step in steps():
        save_if_asked(step)
        Path(f"socket-{RANK}").write_text(os.environ["MESHDOG_SOCKET"]) if step == 3 else None
        if os.path.exists("finish"):
            break
    faulthandler.unregister(signal.SIGUSR1)
    watchdog.done()
    mark("done")
    wait_for("go")
    """
    job = SavingLaunch(folder, body, size=1).start_ranks()
    psutil.Process(int(job.read("pid-0"))).send_signal(signal.SIGUSR1)
    job.wait(lambda: "most recent call first" in job.log(), "the stacks")
    (job.folder / "finish").touch()
    job.read("done")
    job.wait(lambda: job.signal(signal.SIGUSR1) or "there is nothing to save" in job.log(), "the notice")
    (job.folder / "go").touch()
    assert job.statuses() == [0]


def test_the_parent_of_spawned_ranks_and_spawned_loader_workers_outlive_a_signal_to_every_process(folder):
    script = """
    import os, time, torch, watchdog
    from pathlib import Path

    def train(rank):
        loader = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context="spawn"))
        for step, _ in enumerate(loader):
            time.sleep(0.03)
            watchdog.beat(step)
            if request := watchdog.should_save():
                with request:
                    time.sleep(1)
                    [next(loader) for _ in range(20)]
            Path("socket-0").write_text(os.environ["MESHDOG_SOCKET"]) if step == 3 else None

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train)
    """
    job = SavingLaunch(folder, "", size=1)
    (job.folder / "train.py").write_text(textwrap.dedent(script))
    job.start_ranks()
    signal_all_processes(job, signal.SIGTERM)
    assert "every rank saved" in job.assert_ended("preempted", [])["summary"]


def test_a_time_limit_that_has_passed_stops_the_job_at_its_first_call(folder):
    job = SavingLaunch(folder, "wait_for('go'); train_and_save()", size=1)
    job.rank(0, 1, (*RUN[:-1], "--time-limit=0.1", "--", sys.executable, "train.py"))
    job.wait(lambda: "the time is up" in job.log(), "the notice")
    (job.folder / "go").touch()
    assert_stopped(job, "time_limit")


def test_a_time_limit_stops_the_job_before_it_ends(folder):
    job = SavingLaunch(folder, "train_and_save()")
    job.start_ranks("--time-limit", "10s")
    assert_stopped(job, "time_limit")


def test_a_save_that_will_not_fit_is_warned_about_early(folder):
    body = """
    with watchdog.phase("checkpoint", protect=True):
        time.sleep(1.5)
    train_and_save()
    """
    job = SavingLaunch(folder, body, PATIENT | {"save": 1}, size=1).start_ranks()
    job.wait(lambda: "is allowed by the `save` timeout; raise MESHDOG_TIMEOUT_SAVE" in job.log(), "the warning")


@pytest.mark.parametrize("limit", ["0", "soon", "-5m"])
def test_a_bad_time_limit_is_refused(limit):
    done = meshdog("run", f"--time-limit={limit}", "--", "true")
    assert (done.returncode, done.stderr.startswith("meshdog: --time-limit: ")) == (1, True)
