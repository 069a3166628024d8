"""Real launchers, each with a hang that is ended and named, and with a healthy run."""

import json
import os
import shutil
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from harness.jobs import SHORT
from harness.namespaces import Island, needs_namespaces
from harness.processes import free_port
from harness.sidecars import BIN, RUN, UNCHANGED, Launch
from harness.slurm import Slurm, needs_slurm

PYTHON = sys.executable
EXAMPLES = Path(__file__).parents[2] / "examples"
FROM_ENV = UNCHANGED + "dist.init_process_group('gloo')\n"
healthy_and_hung = pytest.mark.parametrize("hang", ["", "1"], ids=["healthy", "hang"])


@healthy_and_hung
def test_static_torchrun_with_an_optimizer_and_loader_workers_and_no_code_change(folder, hang):
    script = FROM_ENV + textwrap.dedent("""
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batches = iter(torch.utils.data.DataLoader(torch.ones(30, 2), num_workers=1))
        train(lambda: (model(next(batches)).sum().backward(), optimizer.step()))
    """)
    launch = Launch(folder, script, HANG=hang).torchrun(0).torchrun(1)
    if incident := launch.assert_outcome(2):
        assert "hung after 20 steps (counted since launch)" in incident["summary"]
        assert [stack["count"] for stack in incident["evidence"]["stacks"] if not stack.get("worker")] == [1, 1]
        for index in range(2):
            assert incident["headline"] in launch.log(index).partition("Root Cause")[2]


@healthy_and_hung
def test_torchrun_with_c10d_and_collectives_as_the_only_beats(folder, hang):
    launch, port = Launch(folder, FROM_ENV + "train()", HANG=hang), free_port()
    for index in range(2):
        flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
        launch.torchrun(index, *flags, f"--rdzv-conf=is_host={1 - index}")
    launch.assert_outcome(2)


@pytest.mark.parametrize(("restart", "statuses", "starts"), [(True, [0], 2), (False, [76], 1)])
def test_abort_decides_whether_torchrun_restarts(folder, restart, statuses, starts):
    script = f"""
        import os, watchdog
        print("started", flush=True)
        watchdog.beat(0)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            watchdog.abort("NaN", restart={restart})
    """
    launch = Launch(folder, script).torchrun(0, "--max-restarts=2", nodes=1)
    assert (launch.statuses(), launch.log().count("started\n")) == (statuses, starts), launch.log()


@needs_slurm
@pytest.mark.parametrize(
    ("tasks", "command", "ranks"),
    [
        (3, f"{PYTHON} train.py", 3),
        (2, f"{BIN}/torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=n0:29400 train.py", 2),
    ],
    ids=["python", "torchrun"],
)
def test_slurm_requeues_a_hung_job_which_then_finishes(folder, tasks, command, ranks):
    script = UNCHANGED + textwrap.dedent("""
        os.environ["HANG"] = "" if os.environ.get("SLURM_RESTART_COUNT") else "1"
        for name, slurms in (("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_NTASKS")):
            os.environ.setdefault(name, os.environ[slurms])
        os.environ.setdefault("MASTER_ADDR", "n0"), os.environ.setdefault("MASTER_PORT", "29500")
        dist.init_process_group("gloo")
        train()
    """)
    slurm = Slurm(folder)
    launch = Launch(
        folder, script, **slurm.env, MESHDOG_JOB=None, MESHDOG_BIND=None, PATH=f"{BIN}:{os.environ['PATH']}"
    )
    flags = ["--nodes=2", f"--ntasks={tasks}", "--output=log0", "--job-name=trial"]
    sbatch = [*slurm.inside, "sbatch", *flags, EXAMPLES / "requeue.sbatch"]
    launch.start(*sbatch, *command.split(), node="any", RESTARTS_IN_PLACE=0)
    launch.wait(lambda: "Restarts=1" in slurm.ask("scontrol", "show", "job"), "the requeue")
    [incident] = launch.verdicts()
    assert (incident["job"], incident["kind"], incident["culprits"][0]["rank"]) == ("trial", "hang", ranks - 1)
    assert incident["culprits"][0]["node"] == "n1" or tasks == 2
    assert launch.log().count("meshdog: the evidence is in") == tasks
    launch.wait(lambda: "JobState=COMPLETED" in slurm.ask("scontrol", "show", "job"), "the second run")
    assert (len(list(launch.folder.glob("finished-*"))), len(launch.verdicts())) == (ranks, 1)


@needs_namespaces
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs openmpi-bin")
@healthy_and_hung
def test_open_mpi_with_no_rendezvous_variables(folder, hang):
    script = UNCHANGED + textwrap.dedent("""
        rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=size)
        train()
    """)
    launch = Launch(folder, script, HANG=hang, MESHDOG_JOB=None, MESHDOG_BIND=None)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    island = Island(folder, "mpi")
    # mpirun will not start on loopback alone.
    island.run("ip link add eth0 up type veth", "ip link set veth0 up", "ip address add 10.0.0.1/24 dev eth0")
    launch.start(*island.inside, *mpirun, *RUN, PYTHON, "train.py").assert_outcome(2)


def test_a_python_without_meshdog_is_watched_by_its_optimizer_steps(folder):
    script = """
        import time, torch
        optimizer = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)], lr=0.1)
        weight.sum().backward()
        for step in range(10):
            optimizer.step(), time.sleep(0.05)
        time.sleep(3600)
    """
    # A folder on PYTHONPATH has its packages found, but not those that are installed through a .pth file.
    launch = Launch(folder, script, PYTHONPATH=sysconfig.get_path("purelib"))
    launch.start(*RUN, sys._base_executable, "train.py").assert_ended("hang", [0])


def test_a_compiled_optimizer_step_beats_and_is_compiled_only_once(folder):
    script = """
        import time, torch
        torch._dynamo.config.error_on_recompile = True
        optimizer = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)], lr=0.1)
        weight.sum().backward()
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        step(), optimizer.step()
        for _ in range(60):
            step(), time.sleep(0.1)
        open("finished-0", "w").close()
        time.sleep(3600)
    """
    launch = Launch(folder, script, SHORT | {"busy": 2}).start(*RUN, PYTHON, "train.py")
    launch.assert_ended("hang", [0])
    assert (launch.folder / "finished-0").exists(), launch.log()


SPAWN = UNCHANGED + textwrap.dedent("""
    def work(rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{os.environ['PORT']}", rank=rank, world_size=2)
        train()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, nprocs=2)
""")


@healthy_and_hung
def test_multiprocessing_spawn_which_sets_no_variables(folder, hang):
    Launch(folder, SPAWN, HANG=hang, PORT=free_port()).start(*RUN, PYTHON, "train.py").assert_outcome(2)


@needs_namespaces
def test_a_rank_in_namespaces_of_its_own_is_ended_through_a_mounted_socket(plain, nodes, folder):
    (folder / "mounted.sock").touch()
    script = (
        f'mount --bind "$MESHDOG_SOCKET" {folder}/mounted.sock; export MESHDOG_SOCKET={folder}/mounted.sock; exec "$@"'
    )
    namespaces = ["--user", "--map-root-user", "--pid", "--mount", "--net", "--fork", "--mount-proc"]
    python = ["unshare", *namespaces, "sh", "-ec", script, "-", PYTHON]
    # They share no loopback address, so only the job's name joins them.
    job = plain("train(sleep_for_ever)", python=python, rank_env=lambda _: {"MASTER_ADDR": ""})
    assert "in sleep_for_ever" in job.assert_ended("hang", [3])
    assert job.pid(3) == 1


def test_torchruns_error_file_gets_an_aborts_reason_with_no_daemon(folder):
    launch = Launch(folder, "import watchdog; watchdog.abort('loss is \"NaN\"')", MESHDOG_SOCKET=folder / "none")
    assert launch.start(PYTHON, "train.py", TORCHELASTIC_ERROR_FILE=folder / "error.json").statuses() == [75]
    message = json.loads((folder / "error.json").read_text())["message"]
    assert 'loss is "NaN"' in message["message"]
    assert int(message["extraInfo"]["timestamp"])
