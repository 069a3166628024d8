"""`meshdog run --restarts` around real launchers, and inside mpirun."""

import shutil
import textwrap

import pytest
from harness.namespaces import Island, needs_namespaces
from harness.restarts import PATIENT, PYTHON, RestartingLaunch, run_with
from harness.sidecars import BIN

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs openmpi-bin")
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
# It never imports `watchdog`. Rank 1 is killed in the first attempt.
UNCHANGED = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo", os.environ.get("INIT_METHOD"), rank=RANK, world_size=2)
    for step in range(20):
        dist.all_reduce(torch.ones(4))
        time.sleep(0.03)
        if (COUNT, RANK, step) == (0, 1, 15):
            die()
    dist.destroy_process_group()
    write(f"finished-{RANK}")
"""


def c10d(job, index):
    place = [f"--rdzv-endpoint=127.0.0.1:{job.port}", "--local-addr=127.0.0.1", f"--rdzv-conf=is_host={1 - index}"]
    return ["--rdzv-backend=c10d", *place]


def test_static_torchrun_with_an_unchanged_script(folder):
    RestartingLaunch(folder, UNCHANGED).torchruns(1, [], []).assert_restarted_once()


def test_torchrun_with_c10d_restarts_first_and_meshdog_run_after_it(folder):
    job = RestartingLaunch(folder, "run(die, fails=COUNT == 0)")
    job.torchruns(1, *([*c10d(job, index), "--max-restarts=1"] for index in range(2)))
    assert job.statuses() == [0, 0], job.log()
    assert job.counts(1)[:2] == [0, 0] and job.counts(1)[-1] == job.counts(0)[-1] == 1, job.log()
    assert [step["action"] for step in job.next_steps()][-1] == "restart"


def test_torchruns_that_run_out_of_restarts_at_different_times(folder):
    job = RestartingLaunch(folder, "run(die)", PATIENT | {"startup": 3600})
    assert job.torchruns(1, ["--max-restarts=3"], []).statuses() == [0, 0], job.log()
    assert (job.counts(1), job.counts(0)[-1], job.next_steps()[-1]["action"]) == ([0, 1], 1, "restart")


def test_a_standalone_torchrun_uses_its_own_restart_first(folder):
    job = RestartingLaunch(folder, "run(die)")
    job.start(*run_with(1), BIN / "torchrun", "--standalone", "--nproc-per-node=2", "--max-restarts=1", "train.py")
    job.assert_ran([0, 0, 1], [0], ["launcher_restart", "restart"])


def test_a_rank_that_dies_at_import_under_torchrun(folder):
    body = """
        if COUNT == 0:
            (write("up"), time.sleep(3600)) if RANK == 0 else (wait_for("up"), __import__("no_such_module"))
        run(None, fails=False)
    """
    job = RestartingLaunch(folder, body).torchruns(1, [], [])
    job.assert_restarted_once()


def test_a_syntax_error_under_torchrun_is_a_bug(folder):
    job = RestartingLaunch(folder, "def (").torchruns(5, [], [])
    assert job.statuses() == [76, 76], job.log()
    assert "before training began: SyntaxError" in job.log(0)


def test_a_torchrun_that_waits_for_the_others_after_its_rank_left_early_is_not_waited_for(folder):
    body = UNCHANGED.replace("die()", "os._exit(0)")
    job = RestartingLaunch(folder, body, PATIENT | {"grace": 3600, "deadlock": 1}).torchruns(1, [], [])
    job.assert_restarted_once()
    assert {verdict["kind"] for verdict in job.verdicts()} == {"left_early"}


def test_a_launcher_that_keeps_failing_before_any_rank_is_given_up(folder):
    job = RestartingLaunch(folder, "")
    for index, script in enumerate(["exec sleep 600", "echo $MESHDOG_RESTART_COUNT >> counts; exit 2"]):
        options = {"PET_NNODES": 2, "PET_NODE_RANK": index, "PET_MASTER_PORT": job.port}
        job.start(*run_with(1), "sh", "-c", script, **options)
    job.assert_ran([], [75, 75], ["restart", "exit"])
    assert job.read("counts") == "0\n1\n"


@pytest.mark.parametrize("machines", [1, 2])
def test_accelerate(folder, machines):
    pytest.importorskip("accelerate")
    job = RestartingLaunch(folder, "run(die)", HF_HUB_OFFLINE=1)
    for index in range(machines):
        # --multi_gpu is how Accelerate is made to start processes, on CPUs too.
        flags = ["--multi_gpu", "--num_processes=2", f"--num_machines={machines}", f"--machine_rank={index}"]
        flags += ["--main_process_ip=127.0.0.1", f"--main_process_port={job.port}"]
        job.start(*run_with(1), BIN / "accelerate", "launch", *flags, "train.py")
    job.assert_restarted_once()


def test_a_file_store_keeps_no_key_of_a_rank_that_only_waited_in_it(folder):
    before = """
        if (COUNT, RANK) == (0, 1):
            import watchdog
            watchdog.init()
            while not (os.path.exists("store") and os.path.getsize("store") and os.path.exists("strike")):
                time.sleep(0.02)
            die()
        if COUNT:
            write(f"found-{RANK}", os.path.exists("store")), wait_for(f"found-{1 - RANK}")
    """
    job = RestartingLaunch(folder, textwrap.dedent(before) + textwrap.dedent(UNCHANGED))
    job.ranks(1, 1, INIT_METHOD=f"file://{job.folder}/store")
    job.wait(lambda: job.status().get("ranks_seen") == 2, "both ranks")
    job.touch("strike")
    job.assert_restarted_once()
    assert (job.read("found-0"), job.read("found-1")) == ("False", "False")


def test_a_desync_that_repeats_is_a_bug(folder):
    body = UNCHANGED.replace("(COUNT, RANK, step) == (0, 1, 15)", "(RANK, step) == (1, 15)")
    body = body.replace("die()", "dist.broadcast(torch.ones(4), 0)").replace("time.sleep(0.03)", "watchdog.beat(step)")
    job = RestartingLaunch(folder, "import watchdog\n" + textwrap.dedent(body), PATIENT | {"deadlock": 1}).ranks(3, 3)
    job.assert_ran([0, 1], [76, 76], ["restart", "bug"])
    assert {verdict["kind"] for verdict in job.verdicts()} == {"desync"}


def on_an_island(folder):
    island = Island(folder, "mpi")
    # mpirun will not start on loopback alone.
    island.run("ip link add eth0 up type veth", "ip link set veth0 up", "ip address add 10.0.0.1/24 dev eth0")
    return island.inside


@needs_namespaces
@needs_mpi
def test_inside_mpirun_with_a_file_store(folder):
    job = RestartingLaunch(folder, UNCHANGED, MESHDOG_JOB=None, MESHDOG_BIND=None)
    job.start(*on_an_island(folder), *MPIRUN, *run_with(1), *PYTHON, INIT_METHOD=f"file://{job.folder}/store")
    job.assert_restarted_once()


@needs_namespaces
@needs_mpi
def test_around_mpirun_with_ranks_that_call_mpi_init(folder):
    body = """
        import ctypes
        mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
        assert mpi.MPI_Init(None, None) == 0
        run(die)
        assert mpi.MPI_Finalize() == 0
    """
    job = RestartingLaunch(folder, body, MESHDOG_JOB=None, MESHDOG_BIND=None)
    job.start(*on_an_island(folder), *run_with(1), *MPIRUN, *PYTHON).assert_restarted_once()
