"""`should_save()` on NCCL, where a rank's CPU may be many steps ahead of its GPU."""

import pytest
from harness.saves import PATIENT, ask_to_save, common_saves, training

TIMEOUTS = PATIENT | {"stall": 20, "grace": 60}  # On a busy machine, the CUDA build takes long to exit.
# Rank 0 waits for its GPU in every step. The other rank queues its steps, and waits only in a save or when it is far
# ahead, so at a request they are at different calls. The save checks that their GPUs have come to the same step.
AHEAD = """
    def step():
        gpu_work(0.01)
        dist.all_reduce(value := vector())
        queued.append(value)
        if RANK == 0 or len(queued) % 40 == 0:
            torch.cuda.synchronize()

    def save():
        dist.all_gather_object(counts := [None] * WORLD, len(queued))
        assert counts == [len(queued)] * WORLD

    queued = []
    train_and_save(together=step, pace=0.02 if RANK == 0 else 0, save=save)
"""


@pytest.mark.parametrize(
    "body", ["train_and_save(together=ddp_step(), save=sync)", AHEAD], ids=["DDP", "a CPU ahead of its GPU"]
)
def test_every_rank_saves_at_one_call_and_then_stops_at_one_call(nccl, nodes, body):
    job = training(nccl(body, size=2, timeouts=TIMEOUTS))
    saved, stopped = ask_to_save(nodes[0], job), ask_to_save(nodes[1], job, "--stop")
    assert (saved["status"], stopped["status"]) == (0, 0), (saved, stopped)
    assert job.statuses() == [75, 75], job.log()
    assert common_saves(job) == [(saved["step"], "requested", False), (stopped["step"], "requested", True)]
    assert job.verdict("preempted", [])["last_save"]["step"] == stopped["step"]


def test_an_ordinary_call_makes_no_cuda_or_nccl_call(stand_in):
    body = """
        def calls_in(action):
            before = cuda_calls(threading.get_native_id())
            action()
            return cuda_calls(threading.get_native_id()) - before

        in_steps = in_should_save = 0
        for step in steps(10, together=None):
            in_steps += calls_in(sync)
            in_should_save += calls_in(lambda: (watchdog.should_save(), watchdog.should_save(every="15m")))
        Path(f"calls-{RANK}").write_text(f"{in_steps > 0} {in_should_save}")
    """
    job = stand_in(body, size=2, timeouts=TIMEOUTS)
    job.assert_left_alone()
    assert [job.read(f"calls-{rank}") for rank in range(2)] == ["True 0"] * 2
