"""Measures what a large job's Flight Recorder costs the hook's thread. Two ranks run on NCCL, with a daemon each."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from checks import cuda_forks
from harness.cuda_jobs import CudaJob
from harness.daemons import start_nodes
from harness.processes import ending_what_is_started

RANKS, GROUPS, ENTRIES, STACK_DEPTH = 16384, 3, 20_000, 44
# The hook's thread holds the GIL only while it runs. So its CPU time between two waits bounds every hold from above.
TRAINING = """
    import json
    from watchdog.hook import calls

    def large_group(number):
        "Return a group with one real rank, for which the recorder lists all the ranks of a large job."
        options = dist.ProcessGroupNCCL.Options()
        options.global_ranks_in_group, options.group_name = list(range({ranks})), f"large{{number}}"
        return dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, options)

    def deeply(call, depth={depth}):
        deeply(call, depth - 1) if depth else call()

    groups, connection = [large_group(number) for number in range({groups})], calls.current_client()._connection
    for number in range({entries}):
        deeply(lambda: groups[number % len(groups)].allreduce([vector()]).wait())
    sync()

    runs_s, woke_at = [], [None]
    def wait(timeout_s, wait=connection.wait):
        if woke_at[0] is not None:
            runs_s.append(time.thread_time() - woke_at[0])
        woke_at[0] = time.thread_time()
        return wait(timeout_s)
    connection.wait = wait

    def train(seconds, step_s):
        for _ in range(round(seconds / step_s)):
            gpu_work(step_s)
            deeply(sync)
            watchdog.beat()

    def evaluate(seconds):
        if RANK == 0:
            deeply(lambda: compute(seconds))
        deeply(sync)

    def save(seconds):
        if RANK == 0:
            with watchdog.phase("checkpoint"):
                deeply(lambda: write_slowly("checkpoint", seconds))
        deeply(sync)

    def mismatch(seconds):
        deeply(lambda: (dist.broadcast(vector(), 0) if RANK else sync(), torch.cuda.synchronize()))

    def report(name, began):
        Path(f"{{name}}.draft").write_text(json.dumps([sum(runs_s) / (time.monotonic() - began), max(runs_s)]))
        os.replace(f"{{name}}.draft", name)

    for index, (warm_up_code, code) in enumerate({cases}):
        eval(warm_up_code)
        mark(f"began-{{index}}")
        runs_s.clear()
        began, seconds, name = time.monotonic(), {seconds}, f"result-{{index}}-{{RANK}}"
        if code.startswith("mismatch"):
            threading.Thread(target=lambda: (wait_for("judged"), report(name, began))).start()
        eval(code)
        report(name, began)
"""
_QUICK, _SLOW = "train(2, 0.01)", "train(20, 4)"
# For each case: the steps from which the daemons learn the step time, and what is measured.
_HEALTHY = {
    "Steps of 10 ms": (_QUICK, "train(seconds, 0.01)"),
    "Steps of 4 s": (_SLOW, "train(seconds, 4)"),
    "Rank 0 evaluates, and rank 1 waits": (_QUICK, "evaluate(seconds)"),
    "Rank 0 saves, and rank 1 waits": (_QUICK, "save(seconds)"),
}
_POLL_S = 2  # As often as the page polls.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=16, help="the length of each case")
    seconds = parser.parse_args().seconds
    # Each case runs alone, and then while `status` polls. The mismatch is only observed, so that the ranks can report.
    cases = [
        case
        for warm_up, code in _HEALTHY.values()
        for case in ((warm_up, code), ("None" if warm_up == _SLOW else warm_up, code))
    ]
    cases.append((_QUICK, "mismatch(seconds)"))
    sizes = {"ranks": RANKS, "groups": GROUPS, "entries": ENTRIES, "depth": STACK_DEPTH}
    env = {"TORCH_DIST_USE_NCCL2": 0, "TORCH_FR_BUFFER_SIZE": ENTRIES, "MESHDOG_DISABLE_STEP_TIMING": 1}
    with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
        nodes, body = start_nodes(Path(folder)), TRAINING.format(cases=cases, seconds=seconds, **sizes)
        job = CudaJob(
            Path(folder), nodes, body, forks=cuda_forks(), size=2, timeouts={}, env=env | {"MESHDOG_MODE": "observe"}
        )

        def measure(index: int, is_polled: bool = False) -> tuple[float, float]:
            """Return the hook's share of the time and its longest run, each in the rank where it is highest."""
            job.wait((job.folder / f"began-{index}").exists, "the case to begin", timeout=600, interval=0.2)
            while not (job.folder / f"result-{index}-0").exists():
                assert job.running() == job.processes, job.log()
                if is_polled:
                    nodes[0].status(job)
                time.sleep(_POLL_S)
            shares, runs_s = zip(*(json.loads(job.read(f"result-{index}-{rank}")) for rank in (0, 1)), strict=True)
            return max(shares), max(runs_s)

        print("| The job | Share of the GIL | The same, while `status` polls | Longest hold |\n|---|---|---|---|")
        for index, name in enumerate(_HEALTHY):
            (share, run_s), (polled, polled_run_s) = measure(2 * index), measure(2 * index + 1, is_polled=True)
            print(
                f"| {name} | {share * 100:.2f} % | {polled * 100:.2f} % | {max(run_s, polled_run_s) * 1000:.0f} ms |",
                flush=True,
            )
        assert not nodes[0].verdicts(job), job.log()
        job.wait(lambda: nodes[0].verdicts(job), "the verdict", timeout=120, interval=1)
        job.touch("judged")
        print(f"| Broken: the ranks wait in different collectives | | | {measure(len(cases) - 1)[1] * 1000:.0f} ms |")
        assert [verdict["kind"] for verdict in nodes[0].verdicts(job)] == ["desync"], job.log()


if __name__ == "__main__":
    main()
