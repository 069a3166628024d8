"""`meshdog requeue` on a real Slurm of three nodes, for an ordinary user."""

import json
import re
import shutil
import sys
import time

import pytest
from harness.batch_jobs import EXAMPLES, BatchJob
from harness.namespaces import needs_namespaces
from harness.sidecars import BIN
from harness.slurm import Slurm, needs_slurm
from harness.users import needs_other_users

pytestmark = [needs_slurm, needs_other_users]
SCONTROL = shutil.which("scontrol")
HANG = "if RESTART == 0: time.sleep(3600)"
# Only the attempt that hangs has a short timeout, so that a starved machine cannot end the next.
IMPATIENT = (
    "sh",
    "-c",
    f"[ $MESHDOG_RESTART_COUNT = 0 ] && export MESHDOG_TIMEOUT_STALL=2; exec {sys.executable} train.py",
)
BUG = "raise ValueError('a bug')"
CUDA_ERROR = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
BAD_NODE = f"if is_bad_node(): {CUDA_ERROR}"
BARE = 'srun meshdog run --restarts "${RESTARTS_IN_PLACE:-1}" -- "$@"\nmeshdog requeue\nexit'
# Slurm signals a task's processes one by one, so a shell's sleep can end before the shell has its own SIGTERM.
UNTIL_SIGTERM = 'trap "echo got TERM; got=1" TERM; echo ready; until [ "$got" ]; do sleep 0.1; done'


def cluster(folder, nodes=3, **options):
    return Slurm(folder, nodes, cpus=16, **options).add_user()


@pytest.fixture
def slurm(folder):
    return cluster(folder)


def decisions(job):
    """Return the lines in which `meshdog requeue` says what it does."""
    return re.findall(r"meshdog: ((?:not )?requeueing job .*) \[[^]]+\]$", job.log(), re.M)


def test_a_hang_finishes_in_the_same_allocation_and_a_bug_stops_after_two_attempts(folder, slurm):
    hang, bug = BatchJob(folder, slurm, HANG).submit(command=IMPATIENT), BatchJob(folder, slurm, BUG).submit()
    requeued_bug = BatchJob(folder, slurm, BUG, BARE, RESTARTS_IN_PLACE=0).submit()

    assert hang.outcome() == ("COMPLETED", 0, 0, []), hang.log()
    assert list(hang.attempts()) == [(0, 0), (0, 1)]
    assert len(list(hang.folder.glob("finished-*"))) == 2
    assert re.fullmatch(r"not requeueing job 1, because it went on after incident \w+ \(hang\).*", *decisions(hang))

    assert bug.outcome() == ("FAILED", 76, 0, []), bug.log()
    assert list(bug.attempts()) == [(0, 0), (0, 1)]
    assert requeued_bug.outcome() == ("FAILED", 76, 1, []), requeued_bug.log()
    assert list(requeued_bug.attempts()) == [(0, 0), (1, 0)]
    for job in (bug, requeued_bug):
        assert "because this is a bug: it failed in the same way again by step 4" in decisions(job)[-1]
        assert job.run("meshdog", "nodes", "--exclude") == ""


def test_a_fault_on_one_node_moves_off_it_unless_the_job_needs_that_node(folder, slurm):
    job = BatchJob(folder, slurm, BAD_NODE).submit()
    needs_all = BatchJob(folder, slurm, BAD_NODE, RESTARTS_IN_PLACE=1, MAX_RESTARTS=1).submit("--nodes=3")

    assert job.outcome() == ("COMPLETED", 0, 1, [job.bad_node()]), job.log()
    assert list(job.attempts()) == [(0, 0), (0, 1), (1, 0)]
    assert job.bad_node() not in job.attempts()[1, 0]
    assert decisions(job)[0].startswith(f"requeueing job 1 without {job.bad_node()} (requeue 1 of 20), because it")
    report = json.loads(job.run("meshdog", "report", job.id, "--json"))
    assert [attempt["outcome"] for attempt in report["history"]] == ["failed", "failed", "finished"]
    assert 0 < report["queued_s"] < report["seconds"]["restarting"]
    assert re.search(r"meshdog: job \S+ finished after \S+ and 3 attempts", job.log())

    assert needs_all.outcome() == ("FAILED", 75, 1, []), needs_all.log()
    first, second = decisions(needs_all)
    assert first.endswith("n2 is not excluded: too few nodes would be left")
    assert second.endswith("because it has been requeued 1 time, and --max-requeues is 1")


def test_the_bare_form_excludes_although_its_shell_is_killed_and_keeps_the_users_own_list(folder):
    slurm = cluster(folder, 4, proctrack="pgid")  # Like cgroup, and unlike linuxproc, it kills the shell's orphans.
    slow = f'[ $# = 0 ] || exec {SCONTROL} "$@"\nwhile read -r line; do {SCONTROL} $line; sleep 1; done'
    job = BatchJob(folder, slurm, BAD_NODE, BARE).add_command("scontrol", slow).submit("--exclude=n0")
    follows = BatchJob(folder, slurm, CUDA_ERROR, RESTARTS_IN_PLACE=1).submit()

    assert job.outcome() == ("COMPLETED", 0, 1, ["n0", job.bad_node()]), job.log()
    assert not {"n0", job.bad_node()} & {*job.attempts()[1, 0]}

    # The same error on the next node is a bug.
    assert follows.outcome() == ("FAILED", 76, 1, [follows.attempts()[0, 0][-1]]), follows.log()
    assert list(follows.attempts()) == [(0, 0), (0, 1), (1, 0)]


@needs_namespaces
def test_a_dead_node_does_not_hold_up_the_requeue(folder, slurm):
    job = BatchJob(folder, slurm, steps="8 if RUN else 10**6", MESHDOG_TIMEOUT_NODE_LOST=2).submit()
    job.wait(lambda: any(job.folder.glob("step-*-15-1")), "training")
    dead = job.attempts()[0, 0][-1]
    processes = slurm.power_off(dead)
    job.wait_for_fields(lambda job: (job["Restarts"], job["ExcNodeList"]) == ("1", dead), "the requeue")
    assert len(processes) > 3
    assert {process.status() for process in processes} == {"stopped"}
    assert f"not waiting for the tasks on {dead}" in job.log()
    # The next run may start as soon as the node is down. Slurm refuses it in the second in which the last was ended.
    job.wait(lambda: "DUE TO JOB REQUEUE" in job.log(), "the end of the first run")
    ended = int(time.time())
    job.wait(lambda: int(time.time()) > ended + 1, "a later second")
    slurm.ask("scontrol", "update", f"NodeName={dead}", "State=DOWN", "Reason=dead")  # As after SlurmdTimeout.
    assert job.outcome() == ("COMPLETED", 0, 1, [dead]), job.log()
    assert list(job.attempts()) == [(0, 0), (1, 0)]


def test_a_cancelled_job_stays_cancelled(folder, slurm):
    # From its second failure on, it waits longer and longer between attempts.
    between = BatchJob(folder, slurm, "os.kill(os.getpid(), 9)", RESTARTS_IN_PLACE=20).submit()
    # scancel comes after the decision, and just before the requeue.
    race = f'[ $# = 0 ] || exec {SCONTROL} "$@"\ntrap "" TERM; scancel $SLURM_JOB_ID; exec {SCONTROL}'
    last_moment = BatchJob(folder, slurm, BUG, RESTARTS_IN_PLACE=0).add_command("scontrol", race).submit()

    between.wait(lambda: "first, since the last attempt made no progress" in between.log(), "a wait between attempts")
    between.run("scancel", between.id)
    for job in (between, last_moment):
        state, _, requeues, excluded = job.outcome()
        assert (state, requeues, excluded) == ("CANCELLED", 0, []), job.log()
        assert decisions(job)[-1].startswith("not requeueing")
    assert decisions(last_moment)[-1].endswith("because it was cancelled, or Slurm has ended it")


def test_only_the_failed_task_of_an_array_is_requeued_and_no_requeue_is_obeyed(folder, slurm):
    # The last task has the array's own id. The other must still be running when that one is requeued.
    fault = f"""
        if os.environ["SLURM_ARRAY_TASK_ID"] == "1" and not RUN:
            {BUG}
        while not list(Path().glob("started-1-1-*")):
            time.sleep(0.1)
    """
    array = BatchJob(folder, slurm, fault, RESTARTS_IN_PLACE=0).submit("--array=0-1", "--nodes=1")
    forbidden = BatchJob(folder, slurm, BUG, RESTARTS_IN_PLACE=0).submit("--no-requeue", "--nodes=1")

    assert forbidden.outcome() == ("FAILED", 75, 0, []), forbidden.log()
    assert forbidden.log().count("Slurm does not allow that for this job; submit it with sbatch --requeue") == 2
    assert [array.outcome(task) for task in (0, 1)] == [("COMPLETED", 0, 0, []), ("COMPLETED", 0, 1, [])], array.log()


def test_sigterm_to_the_batch_script_reaches_the_tasks_once_and_lets_them_finish(folder, slurm):
    task = f"{UNTIL_SIGTERM}; sleep 1; echo saved; exit 75"
    jobs = [BatchJob(folder, slurm, script=f"exec meshdog requeue -- srun bash -c '{task}'").submit() for _ in "ab"]
    for job, flags in zip(jobs, (["--batch", "--signal=TERM"], []), strict=True):
        job.wait(lambda job=job: job.log().count("ready") == 2, "the tasks")
        job.run("scancel", *flags, job.id)
    assert [job.outcome()[::2] for job in jobs] == [("FAILED", 0), ("CANCELLED", 0)]
    for job, why in zip(jobs, ("its batch script was told to stop", "it was cancelled"), strict=True):
        assert (job.log().count("got TERM"), job.log().count("saved")) == (2, 2), job.log()
        assert why in decisions(job)[0]


def test_a_job_that_stops_in_the_grace_time_of_a_preemption_gets_the_partitions_rule(folder):
    config = """
        PreemptType=preempt/partition_prio
        PreemptMode=REQUEUE
        PartitionName=requeues Nodes=n0 PriorityTier=0 GraceTime=300
        PartitionName=cancels Nodes=n1 PriorityTier=0 GraceTime=300 PreemptMode=CANCEL
    """
    slurm = cluster(folder, config=config)
    task = f'[ -z "$SLURM_RESTART_COUNT" ] || exit 0; {UNTIL_SIGTERM}; exit 75'
    jobs = [BatchJob(folder, slurm, script=f"exec meshdog requeue -- srun bash -c '{task}'") for _ in range(2)]
    for job, partition in zip(jobs, ("requeues", "cancels"), strict=True):
        job.submit("--nodes=1", f"--partition={partition}").wait(lambda job=job: "ready" in job.log(), "its task")
    BatchJob(folder, slurm, script="true").submit("--nodes=3", "--exclusive")
    assert jobs[0].outcome() == ("COMPLETED", 0, 1, []), jobs[0].log()
    assert jobs[1].outcome() == ("FAILED", 75, 0, []), jobs[1].log()
    assert decisions(jobs[1])[0].endswith("it was preempted, and Slurm's own rules apply to that")


def test_the_containers_example_with_a_node_service_and_without_meshdog_on_the_host(folder, slurm):
    """No container runtime is tested: `srun` drops pyxis's flags, and `apptainer` only adds to PATH."""
    example = (EXAMPLES / "containers.sbatch").read_text().replace("#SBATCH", "#")
    daemon = """
        export MESHDOG_SOCKET=$PWD/service.sock
        meshdog daemon --http off --socket "$MESHDOG_SOCKET" --state-dir service &
        until meshdog status > /dev/null 2>&1; do sleep 0.2; done
    """
    service = BatchJob(folder, slurm, BUG, daemon + example)
    service.add_command("srun", f'exec {shutil.which("srun")} "$1" "${{@:5}}"')
    service.submit("--nodes=1", command=("service", "image"))
    inside = BatchJob(folder, slurm, "os.kill(os.getpid(), 9) if RESTART == 0 else None", example)
    inside.add_command("apptainer", 'PATH=$3:$PATH exec "${@:4}"')
    inside.submit(f"--export=ALL,PATH={inside.folder}/bin:/usr/bin:/bin", command=("apptainer", BIN))

    assert inside.outcome() == ("COMPLETED", 0, 0, []), inside.log()
    assert list(inside.attempts()) == [(0, 0), (0, 1)]
    assert "meshdog is not installed outside the image, so this job will not be requeued" in inside.log()
    assert service.outcome() == ("FAILED", 76, 1, []), service.log()
    [history] = (service.folder / "meshdog/requeues").iterdir()
    assert [[verdict["kind"] for verdict in run] for run in json.loads(history.read_text())["runs"]] == [["crash"]]
