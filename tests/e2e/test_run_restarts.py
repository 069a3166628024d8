"""`meshdog run --restarts` with one sidecar for each rank: which failures are restarted, and what a restart keeps."""

import os
import re
import signal
import subprocess
import sys

import pytest
from harness.processes import clean_env, free_port, is_running
from harness.restarts import PATIENT, PYTHON, RestartingLaunch, run_with
from harness.sidecars import without_summary


def test_a_hang_is_restarted_and_the_job_finishes(folder):
    body = """
        import watchdog
        def hang():
            with watchdog.phase("load", timeout=0.5):
                time.sleep(3600)
        run(hang)
    """
    job = RestartingLaunch(folder, body).ranks(2, 2)
    job.assert_restarted_once()
    assert [verdict["kind"] for verdict in job.verdicts()] == ["hang", "hang"]
    assert all(f"restarting job {job.name} (restart 1)" in job.log(index) for index in range(2))
    for index in range(2):
        headline, parts = job.log(index).splitlines()[-2:]
        assert re.match(rf"meshdog: job {job.name} finished after .* and 2 attempts. A hang cost ", headline)
        command = re.search(r"its time: training .* For more, run: meshdog (.*) \[", parts)[1]
        assert f"hang, incident {job.verdicts()[0]['id']}: " in job.meshdog(*command.split()).stdout


def test_an_exception_that_repeats_is_a_bug(folder):
    job = RestartingLaunch(folder, "run(lambda: 1 / 0, fails=True)").ranks(5, 5)
    job.assert_ran([0, 1], [76, 76], ["restart", "bug"])
    assert all("this is a bug" in job.log(index) for index in range(2))
    assert {verdict["fault_of"] for verdict in job.verdicts()} == {"code"}


def test_the_lowest_restarts_of_any_node_applies(folder):
    job = RestartingLaunch(folder, "run(die, fails=True, rank=COUNT)").ranks(3, 1)
    job.assert_ran([0, 1], [75, 75], ["restart", "exit"])
    assert all("the 1 restart that node1 allows" in job.log(index) for index in range(2))


@pytest.mark.parametrize(
    ("restart", "counts", "status", "action"), [(True, [0, 1], 0, "restart"), (False, [0], 76, "stop")]
)
def test_abort_decides_whether_to_restart(folder, restart, counts, status, action):
    body = f"import watchdog; run(lambda: watchdog.abort('NaN', restart={restart}))"
    RestartingLaunch(folder, body).ranks(2, 2).assert_ran(counts, [status] * 2, [action])


def test_a_node_whose_rank_left_early_stays_for_the_restart(folder):
    body = """
        import watchdog
        train(lambda: RANK == 1 or COUNT or os.path.exists("strike"))
        if RANK == 0 and not COUNT:
            die()
        write(f"finished-{RANK}")
    """
    job = RestartingLaunch(folder, body, PATIENT | {"deadlock": 0.1}).ranks(1, 1)
    job.read("finished-1")
    with pytest.raises(subprocess.TimeoutExpired):  # Without restarts, it would exit 3 s after `deadlock`.
        job.processes[1].wait(4)
    job.touch("strike")
    job.assert_restarted_once()


def test_a_teardown_that_hangs_is_not_restarted(folder):
    body = "import watchdog; train(lambda: True); watchdog.done(); time.sleep(3600)"
    RestartingLaunch(folder, body, PATIENT | {"teardown": 1}).ranks(2, 2).assert_ran([0], [76, 76], ["stop"])


def test_meshdog_kill_ends_a_later_attempt_for_good(folder):
    job = RestartingLaunch(folder, "run(die, fails=True, rank=1 + COUNT)").ranks(5, 5)
    job.read("trains-0-1"), job.read("trains-1-1")
    assert job.meshdog("kill", job.name).returncode == 0
    job.assert_ran([0, 1], [76, 76], ["restart", "stop"])


def test_a_later_attempt_saves_on_sigusr1_and_saves_and_stops_on_sigterm(folder):
    body = """
        import watchdog
        def save():
            if request := watchdog.should_save():
                with request:
                    write(f"saved-{RANK}-{COUNT}-{request.stop}")
        def has_failed():
            save()
            return not COUNT and RANK == 1
        save()
        train(has_failed)
        die()
    """
    job = RestartingLaunch(folder, body, PATIENT | {"grace": 5}).ranks(5, 5)
    job.read("trains-0-1"), job.read("trains-1-1")
    job.wait(lambda: job.meshdog("save", job.name).returncode == 0, "a save")
    (job.folder / "saved-0-1-False").unlink()
    job.processes[1].send_signal(signal.SIGUSR1)
    job.read("saved-0-1-False")
    job.processes[0].terminate()
    job.assert_ran([0, 1], [75, 75], ["restart", "exit"])
    assert sorted(path.name for path in job.folder.glob("saved-*-True")) == ["saved-0-1-True", "saved-1-1-True"]


def test_observe_mode_restarts_nothing(folder):
    body = "train(lambda: RANK == 1 or os.path.exists('finish')); 1 / (1 - RANK)"
    job = RestartingLaunch(folder, body, MESHDOG_MODE="observe").ranks(2, 2)
    job.wait(lambda: len(job.verdicts()) == 2 and job.processes[1].poll() is not None, "the report")
    job.touch("finish")
    job.assert_ran([0], [0, 1], ["continue"])


def test_a_healthy_job_has_the_same_output_and_statuses_as_without_restarts(folder):
    body = "import watchdog; run(None, fails=False); watchdog.done(); print('out', COUNT); sys.exit(3 * RANK)"
    for job in [RestartingLaunch(folder, body).ranks(restarts, restarts) for restarts in (0, 2)]:
        assert (job.statuses(), without_summary(job.log()), job.verdicts()) == ([0, 3], "out 0\nout 0\n", [])


def test_a_command_that_fails_with_no_verdict_keeps_its_status(folder):
    job = RestartingLaunch(folder, "sys.exit(3)").start(*run_with(2), *PYTHON)
    job.assert_ran([0], [3], [], ranks=1)


def test_ranks_that_all_catch_an_error_and_exit_with_1_are_restarted(folder):
    job = RestartingLaunch(folder, "run(lambda: sys.exit(1), rank=RANK)", PATIENT | {"deadlock": 120}).ranks(1, 1)
    job.assert_restarted_once()
    assert [(verdict["kind"], verdict["culprits"]) for verdict in job.verdicts()] == [("crash", [])] * 2


def test_a_rank_that_dies_at_import_in_a_later_attempt_is_restarted_without_waiting_for_startup(folder):
    body = """
        if COUNT == 1:  # Rank 0 is still importing when rank 1 fails.
            time.sleep(3600) if RANK == 0 else wait_for("strike") or __import__("no_such_module")
        run(die)
    """
    job = RestartingLaunch(folder, body, PATIENT | {"startup": 3600}).ranks(2, 2)
    job.wait(lambda: len(job.starts()) == 4, "the second attempt")
    job.touch("strike")
    job.assert_ran([0, 1, 2], [0, 0], ["restart", "restart"])
    assert "the launcher on node1 exited with status 1 before training began" in job.log(0)


def test_a_rank_that_crashes_while_another_still_imports_blames_no_silent_node(folder):
    body = """
        import watchdog
        if COUNT == 1:
            time.sleep(3600) if RANK == 0 else wait_for("strike") or watchdog.init() or 1 / 0
        run(die)
    """
    job = RestartingLaunch(folder, body).ranks(2, 2)
    job.wait(lambda: len(job.starts()) == 4, "the second attempt")
    job.touch("strike")
    job.assert_ran([0, 1, 2], [0, 0], ["restart", "restart"])


def test_a_rank_that_a_launcher_restarted_in_vain_is_no_part_of_the_next_attempt(folder):
    """Only the first node's launcher has a restart. After that of `meshdog run`, the other node's rank is first."""
    body = """
        import watchdog
        if os.environ.get("AGAIN"):
            for _ in range(30):
                watchdog.beat(), time.sleep(0.03)
            write("in-vain"), train()
        if COUNT:  # Rank 1 waits for longer than `deadlock`, which would apply if rank 0 counted as dead.
            wait_for("alone") if RANK == 0 else (watchdog.init(), time.sleep(2), write("alone"))
        run(die)
    """
    job, python = RestartingLaunch(folder, body, PATIENT | {"deadlock": 0.3}), f"{sys.executable} train.py"
    job.rank(0, 2, (*run_with(1), "sh", "-c", f"{python} || AGAIN=1 {python}"), TORCHELASTIC_MAX_RESTARTS=1)
    job.rank(1, 2, (*run_with(1), "sh", "-c", f"{python}; until [ -e in-vain ]; do sleep 0.05; done"))
    assert (job.statuses(), job.counts(0), job.counts(1)) == ([0, 0], [0, 0, 1], [0, 1]), job.log()
    assert [verdict["kind"] for verdict in job.verdicts()] == ["crash", "crash"]


@pytest.mark.parametrize("is_before_the_coordinator", [False, True])
def test_a_task_of_srun_that_dies_before_it_registers_is_restarted(folder, is_before_the_coordinator):
    body = """
        import watchdog
        if COUNT == 0:
            if RANK == 1:
                write("failed", os.getpid()), __import__("no_such_module")
            wait_for("failed")
            while os.path.exists(f"/proc/{open('failed').read()}"):
                time.sleep(0.02)
            watchdog.init(), time.sleep(3600)
        run(None, fails=False)
    """
    job = RestartingLaunch(folder, body, SLURM_STEP_NUM_TASKS=2)
    ranks = [0, 1]
    if is_before_the_coordinator:
        with job.first_port_taken():
            job.rank(ranks.pop(), 2, (*run_with(1), *PYTHON), SLURM_PROCID=1)
            pid = int(job.read("failed"))
            job.wait(lambda: not is_running(pid), "the task's end")
    for rank in ranks:
        job.rank(rank, 2, (*run_with(1), *PYTHON), SLURM_PROCID=rank)
    job.assert_restarted_once()


@pytest.mark.parametrize(
    ("error", "status", "actions", "exclude"),
    [
        ("ImportError('no module named x')", 76, ["restart", "bug"], []),
        ("RuntimeError('No CUDA GPUs are available')", 75, ["restart", "replace_node"], ["node1"]),
        ("ConnectionRefusedError('by the data store')", 75, ["restart", "exit"], []),
    ],
)
def test_an_exception_that_repeats_before_the_rank_has_registered(folder, error, status, actions, exclude):
    job = RestartingLaunch(folder, f"time.sleep(3600) if RANK == 0 else None\nraise {error}")
    for index in range(2):
        options = {"PET_NNODES": 2, "PET_NODE_RANK": index, "PET_MASTER_PORT": job.port, "RANK": index}
        job.start(*run_with(1), *PYTHON, **options)
    assert job.statuses() == [status] * 2, job.log()
    for node in ("node0", "node1"):
        verdicts = sorted((found for found in job.verdicts() if found["node"] == node), key=lambda found: found["time"])
        assert [verdict["next_step"]["action"] for verdict in verdicts] == actions, job.log()
        assert verdicts[-1]["next_step"]["exclude"] == exclude
        assert error.partition("(")[0] in verdicts[-1]["summary"]


def test_a_shell_wrapper_finishes_its_own_lines_before_the_restart(folder):
    shell = f"{sys.executable} train.py; echo $RANK $MESHDOG_RESTART_COUNT $? >> cleaned-$RANK"
    job = RestartingLaunch(folder, "run(die)").ranks(1, 1, command=["sh", "-c", shell])
    job.assert_restarted_once()
    assert (job.read("cleaned-0"), job.read("cleaned-1")) == ("0 0 143\n0 1 0\n", "1 0 137\n1 1 0\n")


def test_no_process_or_port_of_the_last_attempt_is_left_on_any_node(folder):
    body = """
        import glob, multiprocessing, socket
        STUBBORN = "trap '' TERM; echo $$ > new-$$; mv new-$$ pid-$$; exec sleep 600"
        if COUNT:
            left = [path for path in glob.glob("pid-*") if os.path.exists(f"/proc/{path[4:]}")]
            write(f"left-{RANK}", left)
        server = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
        if not COUNT:
            subprocess.run(["setsid", "-f", "env", "-i", "sh", "-c", STUBBORN], pass_fds=[server.fileno()])
            (worker := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
            write(f"pid-{worker.pid}"), write(f"pid-{os.getpid()}")
            while len(glob.glob("pid-*[0-9]")) < 8:
                time.sleep(0.02)
        run(die)
    """
    job = RestartingLaunch(folder, body)
    shell = f"[ $MESHDOG_RESTART_COUNT = 1 ] || {{ sleep 600 & echo > pid-$!; }}; exec {sys.executable} train.py"
    for rank in range(2):
        job.rank(rank, 2, (*run_with(1), "sh", "-c", shell), PORT=free_port())
    job.assert_restarted_once()
    assert (job.read("left-0"), job.read("left-1")) == ("[]", "[]")


def test_a_process_that_meshdog_run_inherited_outlives_the_restart(folder):
    job = RestartingLaunch(folder, "run(die, rank=0)")
    job.start("sh", "-c", 'sleep 600 & echo $! > other; exec "$@"', "-", *run_with(1), *PYTHON)
    job.assert_restarted_once(ranks=1)
    assert is_running(int(job.read("other")))


def test_a_restarted_command_has_the_streams_descriptors_and_signals_of_the_first(folder):
    body = """
        masks = [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn"))]
        write(f"has-{COUNT}", (masks, sorted(os.listdir("/proc/self/fd"))))
        os.write(1, os.read(0, 2)), os.write(int(os.environ["EXTRA"]), b"%d" % COUNT)
        run(die, rank=0)
    """
    job, (reader, writer) = RestartingLaunch(folder, body), os.pipe()
    options = {"cwd": job.folder, "env": clean_env(**job.env, EXTRA=writer), "pass_fds": [writer], "timeout": 150}
    done = subprocess.run([*run_with(1), *PYTHON], input=b"a\nb\n", stdout=subprocess.PIPE, **options)
    os.close(writer)
    with open(reader, "rb") as extra:
        assert (done.returncode, done.stdout, extra.read()) == (0, b"a\nb\n", b"01")
    assert job.read("has-0") == job.read("has-1")
