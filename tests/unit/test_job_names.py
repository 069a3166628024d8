"""What a job is called, and how its nodes agree on that."""

import os
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest
from harness.gossip_network import KEYS, Network
from harness.incidents import verdict

from watchdog.common import job_names
from watchdog.core import restart_loops
from watchdog.core.mesh import packets
from watchdog.core.mesh.wire import Gossip, JobName
from watchdog.daemon.job.job_key import job_address, job_name
from watchdog.daemon.net.unix_messages import RankIdentity
from watchdog.sidecar.launch_spec import read_launch

SAY = "from watchdog.common.job_names import of_this_process as name\nif __name__ != '__mp_main__': print(name())\n"
SPAWN = """
import multiprocessing
def child():
    from watchdog.common.job_names import of_this_process
    print(of_this_process())
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=child).start()
"""


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({"SLURM_JOB_NAME": "llama", "TORCHELASTIC_RUN_ID": "other"}, "llama"),
        ({"PBS_JOBNAME": "llama"}, "llama"),
        ({"SLURM_JOB_NAME": "bash", "TORCHELASTIC_RUN_ID": "sweep-3"}, "sweep-3"),
        *(({"SLURM_JOB_NAME": default}, "") for default in ("python3.11", "meshdog", "wrap", "interactive")),
        *(({"TORCHELASTIC_RUN_ID": default}, "") for default in ("none", "31337", str(uuid.UUID(int=2**100)))),
    ],
)
def test_a_launchers_name_counts_unless_it_is_only_a_default(env, name):
    assert job_names.from_launcher(env) == name


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["-u", "pkg/train.py", "other.py"], ["train.py"]),
        (["-m", "pkg", "--config", "other.py"], ["pkg", "pkg"]),  # While it imports the package, and then in its main.
        (["-m", "pkg.train"], ["pkg.train", "pkg.train"]),
        (["pkg"], ["pkg"]),
        (["-m", "cProfile", "-o", os.devnull, "pkg/train.py"], ["train.py"]),
        (["spawn.py"], ["spawn.py"]),
        (["-c", SAY], [""]),
    ],
)
def test_a_process_names_its_script_or_module(tmp_path, arguments, names):
    (tmp_path / "pkg").mkdir()
    for file in ("__init__.py", "__main__.py", "train.py"):
        (tmp_path / "pkg" / file).write_text(SAY)
    (tmp_path / "spawn.py").write_text(SPAWN)
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == names


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("torchrun --nproc-per-node 8 src/train.py --config big.py", "train.py"),
        ("uv run torchrun --standalone -m llm.train", "llm.train"),
        ("python -m torch.distributed.run --no-python python train.py", "train.py"),
        ("torchrun --rdzv-id sweep-3 train.py", "sweep-3"),
        ("accelerate launch --num_processes 8 train.py", "train.py"),
        ("accelerate launch -m llm.train", "llm.train"),
        ("env A=1 python3 -u -m llm.train", "llm.train"),
        ("./start.sh", "start.sh"),
    ],
)
def test_a_launch_that_fails_before_any_rank_is_named_like_its_ranks(command, name):
    assert read_launch(command.split(), {"SLURM_JOB_NAME": "bash"}).name == name
    assert read_launch(command.split(), {"MESHDOG_JOB": "mine", "SLURM_JOB_NAME": "llama"}).name == "mine"


@pytest.mark.parametrize(
    ("fields", "name", "address"),
    [
        ({"name": "mine", "default_name": "train.py"}, "mine", "mine"),
        ({"default_name": "a\x1b.py"}, "a\\x1b.py", "head:29500"),
        ({"default_name": ""}, "", "head:29500"),
        ({}, "from_proc.py", "head:29500"),  # A released hook sends no `default_name`.
        ({"nickname": "bash"}, "from_proc.py", "bash"),
        ({"nickname": "llama"}, "llama", "llama"),
    ],
)
def test_a_job_has_a_name_and_an_address(fields, name, address):
    identity = RankIdentity(host="head", port="29500", world_size=2, **fields)
    process = SimpleNamespace(pid=1, arguments=lambda: ["python", "-u", "from_proc.py", ""])
    assert (job_name(identity, process), job_address(identity, process)) == (name, address)


@pytest.mark.parametrize("late", [0, 5])
def test_nodes_take_the_lowest_ranks_name_even_from_a_late_one_and_then_stop_sending_it(late):
    network = Network(6, loss=0.2)

    def start(rank):
        network.start(rank, rank, age=network.now - 99)
        node, script = network.nodes[rank], "train.py" if rank == 0 else f"helper{rank % 2}.py"
        node.seeds = [("host", 1)]
        node.name.merge(node.state.attempts.current, JobName(rank, script), network.now)

    for rank in set(range(6)) - {late}:
        start(rank)
    network.run(60)
    start(late)
    network.run(60)
    assert {node.name.of(node.state.attempts.current) for node in network.nodes.values()} == {"train.py"}
    assert {packets.unseal(packet, Gossip, KEYS).name for _, _, packet in network.sent[-50:]} == {None}


def test_two_jobs_of_one_script_are_not_one_restart_loop():
    first, other, again = (verdict("n", age=3 - n, job_address=f"head:{n % 2}") for n in range(3))
    assert restart_loops.loop_of(again, [first, other], 86400) == [first, again]
