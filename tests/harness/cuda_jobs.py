"""Jobs on NCCL, in a Python environment that has the CUDA build of torch, on real GPUs or on the stand-in."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from harness.jobs import HERE, SHORT, ForkServer, Job
from harness.processes import free_port

ROOT = HERE.parent.parent
STAND_IN_GPUS = 8
TIMEOUTS = SHORT | {"stall": 3, "deadlock": 2, "uneven": 6}  # torch 2.15 looks at its collectives once a second.
# What the steps in cuda_steps.py import, at a second or more for each rank.
SLOW_IMPORTS = ["torch.distributed.fsdp", "torch.distributed.pipelining", "torch.distributed.tensor.parallel"]


def gpu_uuids():
    if not shutil.which("nvidia-smi"):
        return []
    listing = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    found = subprocess.run(listing, capture_output=True, text=True, timeout=60).stdout.split()
    return [uuid for uuid in found if uuid.startswith("GPU-")]


@dataclass(frozen=True)
class CudaEnv:
    """How to run a rank: with this Python, and these variables added."""

    python: Path
    variables: dict[str, str]
    torch_version: tuple[int, ...]
    gpus: int

    @classmethod
    def read(cls, folder, gpus):
        (installed,) = folder.glob("lib/python*/site-packages/torch-*.dist-info")
        version = installed.stem.removeprefix("torch-").split("+")[0]
        # meshdog is not installed there. Its hook needs only the standard library, so the clone will do.
        path = ":".join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        variables = {"PYTHONPATH": path, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return cls(folder / "bin/python", variables, tuple(map(int, version.split(".")[:3])), gpus)

    def with_variables(self, **variables):
        return replace(self, variables=self.variables | {name: str(value) for name, value in variables.items()})


class CudaForkServer(ForkServer):
    def __init__(self, cuda_env):
        super().__init__(cuda_env.python, cuda_env.variables, SLOW_IMPORTS)
        self.cuda_env = cuda_env


class CudaJob(Job):
    def __init__(self, folder, nodes, body, *, forks, env=None, timeouts=TIMEOUTS, **options):
        self.python, self._gpus = forks.cuda_env.python, forks.cuda_env.gpus
        env = forks.cuda_env.variables | {"TEST_BACKEND": "nccl"} | (env or {})
        super().__init__(folder, nodes, body, forks=forks, env=env, timeouts=timeouts, **options)

    def _prepare_folder(self):
        super()._prepare_folder()
        for module in ("cuda_helpers.py", "cuda_steps.py"):
            shutil.copy(HERE / module, self.folder)
        (self.folder / "messages").mkdir()

    def _node_env(self, index):
        return {"STAND_IN_GPU_DIR": str(self.folder / "messages")} | super()._node_env(index)

    def _rank_env(self, rank):
        # Real NCCL listens for its RAS client, on a port that other jobs on this machine would otherwise share.
        return super()._rank_env(rank) | {"LOCAL_RANK": rank % self._gpus, "NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}"}
