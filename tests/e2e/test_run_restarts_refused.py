"""What prevents a restart under `meshdog run --restarts`. Every node must then exit, and none start the command."""

import os
import pty
import shlex
import signal
import time

import pytest
from harness.daemons import meshdog
from harness.hardware import GIB, Machine
from harness.last_release import last_release
from harness.processes import is_running
from harness.restarts import PATIENT, PYTHON, RestartingLaunch, run_with

from watchdog.cli.client import ask
from watchdog.core.retries import votes

INTERRUPTIBLE = ["env", "--default-signal=INT"]  # A shell starts background commands with SIGINT ignored.
# The shell of the last rank stays after the verdict, until the file `go` exists. So the other nodes wait for its node.
LINGERS = [
    "sh",
    "-c",
    f"echo $$ > shell-$RANK; {shlex.join(PYTHON)}; [ $RANK = $LAST ] || exit 1; echo > lingers;"
    " until [ -e go ]; do sleep 0.05; done",
]
QUICK_TO_GIVE_UP = PATIENT | {"node_lost": 10}


def wait_between_attempts(job, index):
    """Wait until a node's command has exited after the verdict, and the last node's lingers."""
    job.read("lingers")
    job.wait(lambda: not os.path.exists(f"/proc/{int(job.read(f'shell-{index}'))}"), "the command to exit")


def between_attempts(folder, size=2, waiting=0, timeouts=PATIENT):
    """Return a job in which the node `waiting` waits for the restart."""
    job = RestartingLaunch(folder, "run(die)", timeouts, LAST=size - 1)
    for rank in range(size):
        job.rank(rank, size, (*INTERRUPTIBLE, *run_with(2), *LINGERS))
    wait_between_attempts(job, waiting)
    return job


def test_meshdog_kill_between_attempts(folder):
    job = between_attempts(folder)
    done = job.meshdog("kill", job.name)
    assert done.returncode == 0, done.stderr
    job.assert_ran([0], [76, 76], ["stop"])
    assert {verdict["kind"] for verdict in job.verdicts()} == {"manual"}


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_to_one_node_between_attempts(folder, number, status):
    job = between_attempts(folder)
    job.processes[0].send_signal(number)
    job.wait(lambda: job.processes[0].poll() is not None, "the signalled node")
    job.touch("go")
    job.assert_ran([0], [status, 75], ["exit"])
    assert "it was told to stop on node0" in job.log(0)


def test_sigterm_to_every_process_between_attempts(folder):
    job = between_attempts(folder)
    for index in range(2):
        job.signal_all(index, signal.SIGTERM)
    job.assert_ran([0], [75, 75], ["exit"])


def test_ctrl_c_between_attempts_stops_a_shell_loop(folder):
    job, (terminal, theirs) = RestartingLaunch(folder, "run(die)", LAST=1), pty.openpty()
    loop = f"for trial in 1 2; do {shlex.join([*run_with(2), *PYTHON])}; done"
    job.rank(0, 2, (*INTERRUPTIBLE, "setsid", "sh", "-c", f'exec bash -c "$0" < {os.ttyname(theirs)}', loop))
    job.rank(1, 2, (*run_with(2), *LINGERS)).read("lingers")
    job.wait(lambda: not os.path.exists(f"/proc/{job.starts(0)[0]['pid']}"), "the first node's rank to exit")
    os.write(terminal, b"\x03")
    job.wait(lambda: job.processes[0].poll() is not None or len(job.starts(0)) > 1, "the first trial to end")
    job.touch("go")
    job.assert_ran([0], [-signal.SIGINT, 75], ["exit"])
    os.close(terminal), os.close(theirs)


def test_meshdog_run_is_killed_between_attempts(folder):
    job = between_attempts(folder)
    sidecar = job.sidecar(0)
    job.processes[0].kill()
    job.wait(lambda: not is_running(sidecar.pid), "its sidecar to exit")
    job.touch("go")
    job.assert_ran([0], [-signal.SIGKILL, 75], ["exit"])
    assert "`meshdog run` was killed on node0" in job.log(0)


def test_nodes_that_do_not_return(folder):
    """The three jobs share one test, because each takes the shortest wait that there is for a silent node."""
    leader_killed = between_attempts(folder, timeouts=QUICK_TO_GIVE_UP)
    leader_killed.sidecar(0).kill()
    leader_killed.touch("go")
    leader_frozen = between_attempts(folder, timeouts=QUICK_TO_GIVE_UP)
    leader_frozen.signal_all(0, signal.SIGSTOP)
    leader_frozen.touch("go")
    other_frozen = between_attempts(folder, size=3, waiting=1, timeouts=QUICK_TO_GIVE_UP)
    other_frozen.signal_all(1, signal.SIGSTOP)
    other_frozen.wait(lambda: other_frozen.supervisor(1).status() == "stopped", "the freeze")
    time.sleep(votes.timing(3, 10).recent_s)  # Its last vote counts for this long.
    other_frozen.touch("go")

    assert (leader_killed.statuses(), leader_killed.counts(1)) == ([1, 75], [0]), leader_killed.log()
    for job, frozen, excluded in ((leader_frozen, 0, []), (other_frozen, 1, ["node1"])):
        last = job.processes[-1]
        assert job.wait(last.poll, "the others to give up") == 75, job.log()
        [step] = job.next_steps(f"node{len(job.processes) - 1}")
        assert (step["exclude"], step["silent_nodes"]) == (excluded, [f"node{frozen}"]), job.log()
        job.signal_all(frozen, signal.SIGCONT)
        assert (set(job.statuses()), len(job.starts())) == ({75}, len(job.processes)), job.log()


@pytest.mark.parametrize("restarts", [(0, 2), (2, 0)])
def test_a_node_without_restarts(folder, restarts):
    job = RestartingLaunch(folder, "run(die)").ranks(*restarts)
    job.assert_ran([0], [75, 75], ["exit"])
    assert all(f"node{restarts.index(0)} allows no restart" in job.log(index) for index in range(2))


def test_a_node_without_restarts_when_a_launcher_fails(folder):
    job = RestartingLaunch(folder, "")
    for index, (restarts, script) in enumerate([(2, "exec sleep 600"), (0, "exec sleep 600"), (2, "exit 2")]):
        options = {"PET_NNODES": 3, "PET_NODE_RANK": index, "PET_MASTER_PORT": job.port}
        job.start(*run_with(restarts), "sh", "-c", script, **options)
    job.assert_ran([], [75, 75, 75], ["exit"])
    [step] = job.next_steps()
    assert ("node1 allows no restart" in step["text"], step["exclude"]) == (True, []), job.log()


@pytest.mark.parametrize("released", [0, 1])
def test_a_released_sidecar_on_one_node(folder, tmp_path_factory, released):
    release = last_release(tmp_path_factory)
    job = RestartingLaunch(folder, "run(die)")
    for rank in range(2):
        run = (*release.command, "run", "--") if rank == released else run_with(2)
        job.rank(rank, 2, (*run, *PYTHON), MESHDOG_RESTART_COUNT=0)
    assert (job.statuses(), len(job.starts())) == ([75, 75], 2), job.log()
    assert release.was_imported_by(job.processes[released].pid)
    assert f"node{released} allows no restart" in job.log(1 - released)


def test_tasks_of_srun_that_all_fail_at_import_keep_their_statuses(folder):
    job = RestartingLaunch(folder, "sys.exit(3 + RANK)", SLURM_STEP_NUM_TASKS=2)
    for rank in range(2):
        job.rank(rank, 2, (*run_with(1), *PYTHON), SLURM_PROCID=rank)
    job.assert_ran([0], [3, 4], [])


def test_the_command_is_not_restarted_after_its_sidecar_has_died(folder):
    job = RestartingLaunch(folder, "write('up'); wait_for('strike'); die()").start(*run_with(2), *PYTHON)
    job.read("up")
    job.sidecar(0).kill()
    job.wait(lambda: "runs on without it" in job.log(), "the notice")
    job.touch("strike")
    job.assert_ran([0], [137], [], ranks=1)


@pytest.mark.parametrize("value", ["-1", "many", "1.5", ""])
def test_a_bad_value_is_named_and_nothing_runs(value):
    done = meshdog("run", f"--restarts={value}", "--", "echo", "ran")
    assert (done.returncode, done.stdout, "Invalid value for '--restarts'" in done.stderr) == (2, "", True)


def kill_on_a_gpu(folder, nvml_library, grace_s):
    """Return a job whose one rank was killed, and its machine, whose GPU has not freed the rank's memory."""
    machine = Machine(folder, "node0", nvml_library)
    body = """
        write("socket", os.environ["MESHDOG_SOCKET"])
        train(lambda: COUNT or os.path.exists("strike"))
        write("finished-0") if COUNT else die()
    """
    job = RestartingLaunch(folder, body, PATIENT | {"grace": grace_s}, **machine.env).start(*run_with(1), *PYTHON)
    job.read("trains-0-0")
    socket = job.read("socket")
    job.wait(lambda: len(ask(socket, "status").get("gpus", ())) == 3, "the first reading")
    machine.gpu(0, processes=f"{job.starts()[0]['pid']} {8 * GIB}", memory=f"{8 * GIB} {80 * GIB}")
    job.wait(lambda: "'gpus_sure': True" in str(job.status()), "NVML")
    job.touch("strike")
    job.wait(job.verdicts, "the verdict")
    return job, machine


def test_gpu_memory_delays_the_restart_until_it_is_freed_but_another_jobs_does_not(folder, nvml_library):
    job, machine = kill_on_a_gpu(folder, nvml_library, grace_s=60)
    job.wait(lambda: "still has 8.0 GiB in use" in str(job.verdicts()[0].get("aftermath")), "the memory to be noted")
    assert job.counts(0) == [0]
    machine.gpu(0, processes=f"{os.getpid()} {8 * GIB}")
    job.assert_restarted_once(ranks=1)


def test_gpu_memory_that_is_never_freed_ends_the_job_and_names_the_node(folder, nvml_library):
    job, _ = kill_on_a_gpu(folder, nvml_library, grace_s=0.3)
    job.assert_ran([0], [75], ["exit"], ranks=1)
    assert job.next_steps()[0]["exclude"] == ["node0"]
    assert "did not free the job's memory" in job.log()
