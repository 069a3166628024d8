"""How often the process that calls NVML makes its slow calls."""

import pynvml
import pytest

from collectors import nvml_reader


@pytest.mark.parametrize(
    ("quick_fails_at", "slow_fails_at", "expected"),
    [
        ((), (), [0, 5, 10]),
        ((), range(12), [0, 5, 10]),
        (range(2, 12), range(2, 12), [0, 2, 7]),
        (range(2, 4), range(2, 4), [0, 2, 4, 9]),
    ],
    ids=["healthy", "a slow call keeps failing", "the GPU is lost", "the GPU comes back"],
)
def test_a_lasting_failure_does_not_repeat_the_slow_calls(monkeypatch, quick_fails_at, slow_fails_at, expected):
    slow_turns = []

    def answer(fails_at):
        if turn in fails_at:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return (0,)

    def slow(handle):
        slow_turns.append(turn)
        return answer(slow_fails_at)

    monkeypatch.setattr(nvml_reader, "_QUICK", {("utilization_ratio",): lambda handle: answer(quick_fails_at)})
    monkeypatch.setattr(nvml_reader, "_SLOW", {("mig_enabled",): slow})
    monkeypatch.setattr(nvml_reader, "_processes", lambda handle: [])
    device = nvml_reader.Device(0)
    for turn in range(12):  # noqa: B007
        device._read()
    assert slow_turns == expected
