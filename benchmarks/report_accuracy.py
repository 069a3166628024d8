"""Compares `meshdog report` with the times that a job logs itself. Each part must be within 5 % of the wall time.

The job has two ranks on two nodes. It starts slowly, evaluates, saves on rank 0, hangs, and resumes from its save.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.cuda_jobs import ROOT, STAND_IN_GPUS, CudaEnv
from harness.daemons import meshdog, start_nodes
from harness.processes import ending_what_is_started, free_port, is_running
from harness.restarts import run_with
from harness.sidecars import RUN, Launch
from peer_report import table

from watchdog.core.runs.report import Part

HERE = Path(__file__).parent
LIMIT = 0.05
_TIMEOUTS = {"stall": 5, "grace": 2}
_QUEUED_S, _RUN_S = 4, 900
_PYTHON = (sys.executable, "train.py")


def prepare(folder: Path, style: str = "labels", **env: object) -> Launch:
    return Launch(folder, (HERE / "report_trainer.py").read_text(), _TIMEOUTS, STYLE=style, **env)


def start_ranks(launch: Launch, command: tuple[object, ...], **env: object) -> Launch:
    for rank in range(2):
        launch.rank(rank, command=command, node=f"node{rank}", **env)
    return launch


def start_torchruns(launch: Launch, before: tuple[object, ...], *flags: str) -> Launch:
    for node in range(2):
        place = ["--nnodes=2", f"--node-rank={node}", f"--master-port={launch.port}", *flags]
        launch.start(*before, sys.executable, "-m", "torch.distributed.run", *place, "train.py")
    return launch


def finish(launch: Launch) -> list[int]:
    """Wait for the job's commands to exit, however busy the machine is, and return their statuses.

    If rank 0 finishes, add its exit to its log. Unloading torch takes a while, and the rank cannot time that itself.
    """
    exiting = launch.folder / "exiting"
    launch.wait(lambda: exiting.exists() or None not in [each.poll() for each in launch.processes], "the end", _RUN_S)
    if exiting.exists():
        pid = int(launch.read("exiting"))
        launch.wait(lambda: not is_running(pid), "rank 0 to exit", _RUN_S)
        with open(launch.folder / "truth", "a") as log:
            print(Part.PHASES, time.time(), file=log)
        exiting.unlink()
    return [process.wait(_RUN_S) for process in launch.processes]


def with_restarts(folder: Path, style: str = "labels") -> Launch:
    return start_torchruns(prepare(folder, style), run_with(1))


def with_torchruns_restarts(folder: Path) -> Launch:
    return start_torchruns(prepare(folder), tuple(RUN), "--max-restarts=1")


def with_a_requeue(folder: Path) -> Launch:
    """Run the job twice with the variables that Slurm sets. It gives no labels, so only they link the runs."""
    launch = start_ranks(prepare(folder, "no labels", SLURM_JOB_ID=7, MESHDOG_JOB=None), (*RUN, *_PYTHON))
    finish(launch)
    time.sleep(_QUEUED_S)
    return start_ranks(launch, (*RUN, *_PYTHON), SLURM_RESTART_COUNT=1)


def with_a_rerun_and_a_killed_service(folder: Path) -> Launch:
    """Start the job again by hand, on another port. Rank 0's daemon is killed and started again in the first run."""
    launch = prepare(folder, MESHDOG_JOB=None)
    nodes, log = start_nodes(launch.folder), launch.folder / "truth"
    for is_first in (True, False):
        launch.port = free_port()
        for rank, node in enumerate(nodes):
            launch.rank(rank, command=_PYTHON, MESHDOG_SOCKET=node.socket)
        if is_first:
            launch.wait(lambda: log.exists() and log.read_text().count("training") > 20, "twenty steps", _RUN_S)
            nodes[0].process.kill()
            nodes[0].restart()
        finish(launch)
    launch.wait(lambda: all(node.json("report")["outcome"] == "finished" for node in nodes), "the daemons")
    for node in nodes:
        node.process.terminate()
        node.process.wait()
    return launch


def on_the_stand_in_gpu(folder: Path) -> Launch:
    cuda_folder = ROOT / os.environ.get("TEST_CUDA_ENV", ".venv-cuda/2.14.1")
    cuda = CudaEnv.read(cuda_folder, STAND_IN_GPUS).with_variables(LD_PRELOAD=cuda_folder / "stand-in/libcuda.so.1")
    launch = prepare(folder, ON_GPU=1, **cuda.variables)
    shutil.copy(ROOT / "tests/harness/cuda_helpers.py", launch.folder)
    (launch.folder / "messages").mkdir()
    return start_ranks(launch, (*run_with(1), cuda.python, "train.py"), STAND_IN_GPU_DIR=launch.folder / "messages")


CASES: dict[str, tuple[str, Callable[[Path], Launch]]] = {
    "restarts": ("`meshdog run --restarts`", with_restarts),
    "torchrun": ("`torchrun --max-restarts`", with_torchruns_restarts),
    "requeue": ("A requeue, with no step labels", with_a_requeue),
    "rerun": ("A rerun, and a service that is killed", with_a_rerun_and_a_killed_service),
    "gpu": ("NCCL on the stand-in GPU", on_the_stand_in_gpu),
    "unchanged": ("No `watchdog` import", lambda folder: with_restarts(folder, "unchanged")),
}


def true_seconds(launch: Launch, launched_at: float) -> Counter[str]:
    """Add up the job's log. Only the time of the verdict comes from meshdog, from the incident."""
    rows = [(part, float(at), *map(int, step)) for part, at, *step in map(str.split, launch.read("truth").splitlines())]
    verdict_at = launch.verdicts()[0]["time"]
    restart = max(index for index, row in enumerate(rows) if row[0] == "restarting")
    before = [row for row in rows[1:restart] if row[1] < verdict_at]
    resumed_after = max(row[2] for row in before if len(row) > 2 and (row[2] + 1) % 50 == 0)
    # Nothing shows that a script with no `watchdog` import has saved or resumed. The report says so in a note.
    lost = Part.TRAINING if launch.env["STYLE"] == "unchanged" else Part.REDONE
    before = [(lost, *row[1:]) if row[0] == Part.TRAINING and row[2] > resumed_after else row for row in before]
    seconds: Counter[str] = Counter()
    since = min(launched_at, rows[0][1])
    for part, at, *_ in (*before, (Part.STALLED, verdict_at), *rows[restart:]):
        seconds[part] += at - since
        since = at
    return seconds


def measure(folder: Path, start: Callable[[Path], Launch]) -> tuple[Counter[str], list[Any]]:
    """Run one case, and return the true seconds and the report of each node."""
    with ending_what_is_started():
        launch = start(folder)
        if finish(launch)[-2:] != [0, 0] or not launch.verdicts():
            sys.exit(f"the job did not hang once and then finish:\n{launch.log()}")
    has_service = (launch.folder / "node0.log").exists()
    launched_at = float("inf") if has_service else (launch.folder / "train.py").stat().st_mtime
    reports = [meshdog("report", "--json", "--state-dir", launch.folder / f"node{node}") for node in range(2)]
    return true_seconds(launch, launched_at), [json.loads(done.stdout) for done in reports]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    rows, worst = {}, 0.0
    for title, start in (CASES[name] for name in parser.parse_args().cases):
        with tempfile.TemporaryDirectory(prefix="md-") as folder:
            truth, reports = measure(Path(folder), start)
        wall_s = sum(truth.values())
        errors = [max(abs(report["seconds"][part] - truth[part]) for part in Part.ALL) / wall_s for report in reports]
        cells = [f"{reports[0]['seconds'][part]:.1f} ({truth[part]:.1f})" for part in Part.ALL]
        rows[title] = [f"{reports[0]['wall_s']:.1f} ({wall_s:.1f})", *cells, *(f"{error:.1%}" for error in errors)]
        worst = max(worst, *errors)
    columns = ["Wall", *(f"`{part}`" for part in Part.ALL), "Worst error, node 0", "Node 1"]
    print(table("Seconds reported on node 0 (and true)", columns, rows))
    if worst > LIMIT:
        sys.exit(f"a part is off by {worst:.1%} of the wall time, and the limit is {LIMIT:.0%}")


if __name__ == "__main__":
    main()
