"""Scripts that never import `watchdog`, under `meshdog run` on NCCL. Each Python here imports torch for itself."""

import shutil
import textwrap

import pytest
from harness.cuda_jobs import TIMEOUTS
from harness.jobs import HERE
from harness.restarts import run_with
from harness.sidecars import RUN, UNCHANGED, Launch

ON_A_GPU = """
from cuda_helpers import *
from cuda_steps import *
torch.cuda.set_device(int(os.environ["RANK"]))
# Both nodes' LOCAL_RANK is 0 under torchrun, and torch 2.15 goes by that unless it is given the device.
dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
"""
both = pytest.mark.parametrize("hang", ["", "1"], ids=["healthy", "hang"])


def prepare(folder, cuda_env, script, timeouts=TIMEOUTS, **options):
    launch = Launch(folder, UNCHANGED + ON_A_GPU + textwrap.dedent(script), timeouts, **cuda_env.variables, **options)
    for module in ("cuda_helpers.py", "cuda_steps.py"):
        shutil.copy(HERE / module, launch.folder)
    return launch


def start_ranks(launch, cuda_env):
    for rank in range(2):
        launch.rank(rank, command=(*RUN, cuda_env.python, "train.py"))
    return launch


@both
def test_ddp_under_torchrun_on_two_nodes_with_the_recorder_on_whatever_the_torch(folder, cuda_env, hang):
    launch = prepare(folder, cuda_env, "train(ddp_step())", HANG=hang)
    for node in range(2):
        place = ["--nnodes=2", f"--node-rank={node}", f"--master-port={launch.port}"]
        launch.start(*RUN, cuda_env.python, "-m", "torch.distributed.run", *place, "train.py")
    if incident := launch.assert_outcome(2):
        assert "hung after 20 steps (counted since launch)" in incident["summary"]
        assert "in all_reduce #" in incident["notes"][0]
    assert "cannot be read" not in launch.log()
    assert "BUFFER_SIZE" not in launch.log()  # A newer torch warns of the older name.


def test_a_hang_is_restarted_in_place_and_the_job_finishes(folder, cuda_env):
    script = """
        os.environ["HANG"] = "" if os.environ["MESHDOG_RESTART_COUNT"] == "1" else "1"
        train(ddp_step())
    """
    launch = prepare(folder, cuda_env, script)
    for rank in range(2):
        launch.rank(rank, command=(*run_with(1), cuda_env.python, "train.py"))
    assert (launch.statuses(), len(list(launch.folder.glob("finished-*")))) == ([0, 0], 2), launch.log()
    found = [(verdict["kind"], verdict["next_step"]["action"]) for verdict in launch.verdicts()]
    assert found == [("hang", "restart")] * 2
    report = launch.report("node1")
    assert [(attempt["steps"], attempt["first_step"]) for attempt in report["history"]][1:] == [(30, None)]
    assert (report["attempts"], report["seconds"]["redone"], "counted" in report["notes"][0]) == (2, 0, True)


def test_steps_inside_a_cuda_graph_are_steps(folder, cuda_env):
    script = """
        step = graph_step()
        for _ in range(30):
            time.sleep(0.03)
            for _ in range(6):
                step()
        del step  # On torch 2.15, a graph that outlives its process group can crash the exit, with or without meshdog.
        train(lambda: None)
    """
    start_ranks(prepare(folder, cuda_env, script, timeouts=TIMEOUTS | {"busy": 4}), cuda_env).assert_finished(2)


def test_a_server_that_idles_after_the_collectives_of_its_start_is_left_alone(folder, cuda_env):
    script = """
        for _ in range(15):
            reduce_step()
        time.sleep(10)
        train(lambda: None)
    """
    start_ranks(prepare(folder, cuda_env, script), cuda_env).assert_finished(2)
