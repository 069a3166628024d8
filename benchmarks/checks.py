"""Measures the share of training time that `watch` and `log_loss` take, for DDP models of 300 tensors."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.cuda_jobs import ROOT, STAND_IN_GPUS, CudaEnv, CudaForkServer, CudaJob, gpu_uuids
from harness.daemons import start_nodes
from harness.jobs import ForkServer, Job
from harness.processes import ending_what_is_started

from watchdog.core.verdicts import CHECK_KINDS

# Comparing whole runs cannot resolve 0.1 %, so this adds up the CPU time inside every call and hook. Optimizer hooks
# run in the order of their registration, so meshdog's are timed by one of ours on each side.
TRAINING = """
    import json
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
    from watchdog.hook import calls

    clock, marks, hook_thread_ns = time.thread_time_ns, [], [0]
    def mark():
        if len(marks) % 2 == 0:
            clock()  # A first call after other work is slower than the one that is subtracted below.
        marks.append(clock())
    def add_timing_hooks():
        for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
            register(lambda *arguments: mark())

    width, batch = {width}, {batch}
    blocks = [[torch.nn.Linear(width, width), torch.nn.LayerNorm(width), torch.nn.Tanh()] for _ in range(75)]
    model = torch.nn.Sequential(*(torch.nn.Sequential(*block) for block in blocks)).to(DEVICE)
    model = torch.nn.parallel.DistributedDataParallel(model)
    is_stand_in = hasattr(ctypes.CDLL(None), "stand_in_gpu_calls")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    assert len(list(model.parameters())) == 300
    torch.manual_seed(RANK)
    watchdog.init()
    client = calls.current_client()
    def send_readings(send=client._send_readings):
        began = clock()
        send()
        hook_thread_ns[0] += clock() - began
    client._send_readings = send_readings

    add_timing_hooks()
    began = clock()
    watchdog.watch(model)
    watch_ns = clock() - began
    add_timing_hooks()

    after_beat, calls.after_beat = calls.after_beat, None  # The part of a beat that is for the checks.
    rows, stop, started_at = [], torch.zeros(1, device=DEVICE), time.monotonic()
    while not stop:
        optimizer.zero_grad()
        inputs, targets = torch.randn(2, batch, width).to(DEVICE)
        loss = (model(inputs) - targets).square().mean()
        if is_stand_in:  # Its kernels compute nothing.
            loss.data.fill_(torch.rand(()).item())
        marks.clear()
        mark()
        watchdog.log_loss(loss)
        mark()
        loss.backward()
        optimizer.step()
        watchdog.beat(len(rows))
        mark()
        after_beat()
        mark(), mark(), mark()  # The last pair shows what the clock itself adds to each pair.
        *parts, clock_ns = (end - start for start, end in zip(marks[::2], marks[1::2], strict=True))
        rows.append((time.monotonic() - started_at, sum(parts) - len(parts) * clock_ns, hook_thread_ns[0]))
        if DEVICE.type == "cuda":
            gpu_work({gpu_s})
        dist.all_reduce(stop.fill_(rows[-1][0] > {seconds}))

    kept = [reading for readings in client.existing_checks.outbox._kept.values() for reading in readings]
    late = [reading for reading in kept if reading["index"] > len(rows) / 3]
    assert is_stand_in or any(len(reading.get("hashes", "")) == 300 * 8 for reading in late)
    assert any(reading["kind"] == "l" for reading in late)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    Path(f"result-{{RANK}}").write_text(json.dumps([parameters, watch_ns, rows]))
"""
_CPU_MODELS = [(64, 64), (64, 4096), (128, 4096), (256, 1024), (256, 2048), (512, 512)]
_CUDA_MODELS = [(128, 8, 0.1), (128, 8, 0.25), (128, 8, 1.0)]
_START_S = 10.0  # Until then, readings are taken more often than in the rest of a run.


def cuda_forks() -> CudaForkServer:
    """Return what starts ranks on this machine's GPUs, or on the stand-in GPU if it has none."""
    folder, gpus = ROOT / os.environ["TEST_CUDA_ENV"], len(gpu_uuids())
    env = CudaEnv.read(folder, gpus or STAND_IN_GPUS)
    return CudaForkServer(env if gpus else env.with_variables(LD_PRELOAD=folder / "stand-in/libcuda.so.1"))


def measure(start: Callable[..., Job], seconds: float, width: int, batch: int, gpu_s: float = 0) -> list[str]:
    """Train one model on two nodes, and return its row of the table. `gpu_s` is added to the GPU's work in a step."""
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
        body = TRAINING.format(width=width, batch=batch, gpu_s=gpu_s, seconds=_START_S + seconds)
        job = start(Path(folder), start_nodes(Path(folder)), body, size=2, timeouts={})
        job.wait(lambda: not job.running(), "the training", timeout=seconds + 300, interval=1)
        job.assert_left_alone()
        assert not any(job.nodes[0].warnings(job, kind) for kind in CHECK_KINDS), job.log()
        parameters, watch_ns, rows = json.loads(job.read("result-0"))
    first = next(index for index, (at, _, _) in enumerate(rows) if at > _START_S)
    step_ns = sorted(spent_ns for _, spent_ns, _ in rows[first + 1 :])
    elapsed_ns, hook_ns = (rows[-1][0] - rows[first][0]) * 1e9, rows[-1][2] - rows[first][2]
    start_ns = watch_ns + sum(spent_ns for _, spent_ns, _ in rows[: first + 1]) + rows[first][2]
    return [
        f"{parameters / 1e6:.1f} M",
        f"{elapsed_ns / len(step_ns) / 1e6:.0f} ms",
        f"{step_ns[len(step_ns) // 4] / 1e3:.0f} µs",  # Not the median: half of all long steps have a reading.
        f"{step_ns[-1] / 1e6:.1f} ms",
        *(f"{100 * spent_ns / elapsed_ns:.3f} %" for spent_ns in (sum(step_ns), hook_ns, sum(step_ns) + hook_ns)),
        f"{start_ns / 1e6:.0f} ms",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long each model trains, after its start")
    parser.add_argument("--cuda", action="store_true", help="use CUDA tensors; only the host's time is measured")
    parser.add_argument("--models", type=json.loads, help="a list of [width, batch size, seconds of GPU work]")
    options = parser.parse_args()
    titles = ["Parameters", "Step", "Added to a step with no reading", "Most added to a step", "Training thread"]
    titles += ["Hook's thread", "Total", f"Once, in the first {_START_S:.0f} s"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with ending_what_is_started():
        start = partial(CudaJob, forks=cuda_forks()) if options.cuda else partial(Job, forks=ForkServer())
        for model in options.models or (_CUDA_MODELS if options.cuda else _CPU_MODELS):
            print(f"| {' | '.join(measure(start, options.seconds, *model))} |", flush=True)


if __name__ == "__main__":
    main()
