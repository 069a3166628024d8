"""Fixtures for jobs on torch's NCCL process group. TEST_CUDA_ENV names the environment with the CUDA build of torch."""

import os

import pytest
from harness.cuda_jobs import ROOT, STAND_IN_GPUS, CudaEnv, CudaForkServer, CudaJob, gpu_uuids
from harness.processes import ending_what_is_started

CUDA_ENV = ROOT / os.environ.get("TEST_CUDA_ENV", ".venv-cuda/2.14.1")


def _read_env(gpus):
    if not (CUDA_ENV / "bin/python").exists():
        pytest.skip(f"needs a CUDA build of torch in {CUDA_ENV}; `make test-nccl` installs it")
    return CudaEnv.read(CUDA_ENV, gpus)


@pytest.fixture(scope="session")
def stand_in_env():
    env, library = _read_env(STAND_IN_GPUS), CUDA_ENV / "stand-in/libcuda.so.1"
    if not library.exists():
        pytest.skip(f"needs the stand-in GPU: tests/stand_in_gpu/build {env.python} {library.parent}")
    return env.with_variables(LD_PRELOAD=library)


@pytest.fixture(scope="session")
def stand_in_forks(stand_in_env):
    with ending_what_is_started():
        yield CudaForkServer(stand_in_env)


@pytest.fixture(scope="session")
def gpu_forks():
    if not (gpus := len(gpu_uuids())):
        pytest.skip("needs an NVIDIA GPU")
    env = _read_env(gpus)
    with ending_what_is_started():
        yield CudaForkServer(env)


@pytest.fixture(scope="session", params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda_forks(request):
    """Of session scope so that the server starts before a test's `folder`, which ends all that starts after it."""
    return request.getfixturevalue("gpu_forks" if request.param == "gpu" else "stand_in_forks")


@pytest.fixture
def nccl(folder, nodes, cuda_forks):
    """Starts a job of ranks on NCCL. The test runs twice: on the stand-in, and on real GPUs."""
    return lambda body, nodes=nodes, **options: CudaJob(folder, nodes, body, forks=cuda_forks, **options)


@pytest.fixture
def stand_in(folder, nodes, stand_in_forks):
    """Starts a job of ranks on NCCL, on the stand-in only."""
    return lambda body, nodes=nodes, **options: CudaJob(folder, nodes, body, forks=stand_in_forks, **options)


@pytest.fixture
def cuda_env(folder, stand_in_env):
    """The `python`, `variables` and `torch_version` for a test that starts ranks on the stand-in by itself."""
    (messages := folder / "messages").mkdir()
    return stand_in_env.with_variables(STAND_IN_GPU_DIR=messages)
