"""Real NVML and a real NCCL group. `make test-gpu` runs these, and the NCCL scenarios."""

import pytest
from harness.cuda_jobs import TIMEOUTS, CudaJob, gpu_uuids
from harness.hardware import details
from harness.processes import wait_for

UUIDS = gpu_uuids()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not UUIDS, reason="needs an NVIDIA GPU")]
NCCL = """
Path(f"uuid-{RANK}").write_text(f"GPU-{torch.cuda.get_device_properties(RANK).uuid}")
def together():
    dist.all_reduce(value := torch.ones(4, device="cuda"))
    value.sum().item()
def work(seconds):
    until, matrix = time.monotonic() + seconds, torch.ones(8192, 8192, device="cuda")
    while time.monotonic() < until:
        for _ in range(20):
            matrix @ matrix
        (finished := torch.cuda.Event()).record()
        while not finished.query():
            time.sleep(0.1)
warm_up(together=together)
with watchdog.phase("waiting for the test"):
    wait_for("go")
"""


@pytest.fixture
def nccl(folder, nodes, gpu_forks):
    size = min(len(UUIDS), 2)

    def start(body, **env):
        timeouts = TIMEOUTS | {"stall": 8, "grace": 5}
        job = CudaJob(folder, nodes[:size], NCCL + body, forks=gpu_forks, size=size, env=env, timeouts=timeouts)
        job.watched()
        return job

    return start


def test_nvml_reads_every_gpu(nodes):
    def read():
        gpus = nodes[0].ask("status")["gpus"]
        return all(gpu.get("readings") for gpu in gpus) and gpus

    gpus = wait_for(read, "NVML", interval=0.2)
    assert sorted(gpu["uuid"] for gpu in gpus) == sorted(UUIDS)
    for gpu in gpus:
        assert {each["state"] for each in gpu["readings"].values()} <= {"value", "unsupported"}, gpu
        assert 5 < gpu["readings"]["temperature_celsius"]["value"] < 110


def test_each_rank_is_found_on_the_gpu_that_cuda_gave_it_and_its_collectives_are_seen(nccl):
    job = nccl("")
    job.wait(lambda: all(each["gpus_sure"] for each in details(job).values()), "the GPUs", interval=0.2)
    for rank, found in details(job).items():
        assert found["gpus"][0] == job.read(f"uuid-{rank}")
        assert found["collectives"]["enqueued"] > 0
    job.touch("go")
    job.assert_left_alone()


def test_a_rank_that_only_keeps_its_gpu_busy_is_left_alone(nccl):
    job = nccl("if LAST: work(LONG)\ntogether()")
    job.touch("go")
    job.assert_left_alone()


@pytest.mark.parametrize("ras", ["off", "on"])
def test_a_sleeping_rank_is_named_while_nccls_waiters_spin_and_the_memory_is_freed(nccl, ras):
    job = nccl("train(sleep_for_ever, together)", MESHDOG_NCCL_RAS=ras)
    job.touch("go")
    job.assert_ended("hang", [job.size - 1])
    incident = job.verdict("hang", [job.size - 1])
    evidence = job.nodes[0].evidence
    assert evidence(incident)["hardware"][0]["gpus"]
    if ras == "on":
        assert "version" in job.wait(lambda: evidence(incident)["nccl"], "NCCL's report")

    def assignments():
        return {each["pid"] for gpu in job.nodes[0].ask("status")["gpus"] for each in gpu.get("processes") or ()}

    wait_for(lambda: not assignments() & {job.pid(rank) for rank in range(job.size)}, "the memory")
