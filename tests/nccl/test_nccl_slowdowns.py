"""The causes of slow steps on NCCL, where Python runs ahead of the GPU."""

import pytest
from harness.jobs import SHORT
from harness.slow_jobs import slow_script, slowdown_of

PATIENT = SHORT | {"stall": 30, "deadlock": 30, "uneven": 30}
# The hook's CUDA calls must create no context on another rank's GPU.
ONLY_OWN_GPU = """
if devices := getattr(ctypes.CDLL(None), "stand_in_gpu_devices_of_mode_changes", None):
    assert devices() == 1 << DEVICE.index, devices()
"""


@pytest.mark.parametrize(("loop", "cause"), [("slow_rank", "slow_rank"), ("slow_input", "input")])
def test_a_slow_gpu_is_told_from_a_slow_loader(nccl, loop, cause):
    job = nccl(slow_script(loop, 0.5) + ONLY_OWN_GPU, timeouts=PATIENT, env={"STAND_IN_GPU_PROXY": 0})
    found = job.wait(lambda: slowdown_of(job, cause), "the slowdown", interval=0.3)
    assert found["ranks"] == [2]
    assert found["place"].endswith("in __getitem__") == (cause == "input")
    job.touch("finish")
    job.assert_left_alone()


def test_the_trainer_cannot_queue_work_while_the_hook_asks_if_the_gpu_is_idle(nccl):
    """After a garbage collection the hook must see the GPU as the collection left it, or it misses the delay."""
    job = nccl(
        """
        import threading
        from watchdog.hook.timing import gpu

        def train(go):
            go.wait()
            gpu_work(0.02)

        sys.setswitchinterval(10)
        stream = torch.cuda.current_stream()
        for _ in range(30):
            torch.cuda.synchronize()
            (trainer := threading.Thread(target=train, args=(go := threading.Event(),))).start()
            go.set()
            sum(range(300_000))  # Meanwhile the other thread wakes up, and waits for the GIL.
            assert gpu.is_idle(stream)
            trainer.join()
        """,
        size=2,
        timeouts=PATIENT,
    )
    job.assert_left_alone()
