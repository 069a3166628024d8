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
