"""Measures the share of training time that `watch` and `log_loss` take, for DDP models of 300 tensors."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.daemons import start_nodes
from harness.jobs import ForkServer, Job
from harness.processes import ending_what_is_started

# Comparing whole runs cannot resolve 0.1 %, so this adds up the CPU time inside every call and hook. Optimizer hooks
# run in the order of their registration, so meshdog's are timed by one of ours on each side.
TRAINING = """
    import json
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
    from watchdog.hook import calls

    clock, marks, hook_thread_ns = time.thread_time_ns, [], [0]
    def add_timing_hooks():
        for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
            register(lambda *arguments: marks.append(clock()))

    width, batch = {width}, {batch}
    blocks = [[torch.nn.Linear(width, width), torch.nn.LayerNorm(width), torch.nn.Tanh()] for _ in range(75)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Sequential(*b) for b in blocks)))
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

    rows, stop, started_at = [], torch.zeros(1), time.monotonic()
    while not stop:
        optimizer.zero_grad()
        loss = (model(torch.randn(batch, width)) - torch.randn(batch, width)).square().mean()
        marks[:] = [clock()]
        watchdog.log_loss(loss)
        marks.append(clock())
        loss.backward()
        optimizer.step()
        after_beat, calls.after_beat = calls.after_beat, None  # The part of a beat that is for the checks.
        watchdog.beat(len(rows))
        marks.append(clock())
        after_beat()
        marks.extend((clock(), clock(), clock()))  # The last pair shows what the clock itself adds to each pair.
        *parts, clock_ns = (end - start for start, end in zip(marks[::2], marks[1::2], strict=True))
        rows.append((time.monotonic() - started_at, sum(parts) - len(parts) * clock_ns, hook_thread_ns[0]))
        dist.all_reduce(stop.fill_(rows[-1][0] > {seconds}))

    kept = [reading for readings in client.existing_checks.outbox._kept.values() for reading in readings]
    assert any(len(reading.get("hashes", "")) == 300 * 8 and reading["index"] > len(rows) / 3 for reading in kept)
    assert any(reading["kind"] == "l" and reading["index"] > len(rows) / 3 for reading in kept)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    Path(f"result-{{RANK}}").write_text(json.dumps([parameters, watch_ns, rows]))
"""
_START_S = 10.0  # Until then, readings are taken more often than in the rest of a run.


def measure(folder: Path, forks: ForkServer, width: int, batch: int, seconds: float) -> list[str]:
    """Train one model on two nodes, and return its row of the table."""
    with ending_what_is_started():
        body = TRAINING.format(width=width, batch=batch, seconds=_START_S + seconds)
        job = Job(folder, start_nodes(folder), body, forks=forks, size=2, timeouts={})
        job.wait(lambda: not job.running(), "the training", timeout=seconds + 300, interval=1)
        job.assert_left_alone()
        assert not job.nodes[0].incidents(job), job.log()
    parameters, watch_ns, rows = json.loads(job.read("result-0"))
    first = next(index for index, (at, _, _) in enumerate(rows) if at > _START_S)
    step_ns = sorted(spent_ns for _, spent_ns, _ in rows[first + 1 :])
    elapsed_ns, hook_ns = (rows[-1][0] - rows[first][0]) * 1e9, rows[-1][2] - rows[first][2]
    start_ns = watch_ns + sum(spent_ns for _, spent_ns, _ in rows[: first + 1]) + rows[first][2]
    return [
        f"{parameters / 1e6:.1f} M",
        f"{elapsed_ns / len(step_ns) / 1e6:.0f} ms",
        f"{step_ns[len(step_ns) // 2] / 1e3:.0f} µs",
        f"{step_ns[-1] / 1e6:.1f} ms",
        *(f"{100 * spent_ns / elapsed_ns:.3f} %" for spent_ns in (sum(step_ns), hook_ns, sum(step_ns) + hook_ns)),
        f"{start_ns / 1e6:.0f} ms",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long each model trains, after its start")
    parser.add_argument(
        "--models", type=json.loads, default="[[64,64],[128,256],[256,256],[512,256]]", help="[width, batch size]"
    )
    options = parser.parse_args()
    titles = ["Parameters", "Step", "Added to the median step", "Most added to a step", "Training thread"]
    titles += ["Hook's thread", "Total", f"Once, in the first {_START_S:.0f} s"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with ending_what_is_started():
        forks = ForkServer()
        for width, batch in options.models:
            with tempfile.TemporaryDirectory() as folder:
                print(f"| {' | '.join(measure(Path(folder), forks, width, batch, options.seconds))} |", flush=True)


if __name__ == "__main__":
    main()
