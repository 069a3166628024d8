"""Times one job through one schedule of faults under torchrun, nvidia-resiliency-ext, lm-resiliency and meshdog."""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from goodput_contenders import CONTENDERS, FAULT_FREE
from goodput_events import Account, account
from goodput_job import Job
from goodput_schedule import FAULTS, STEPS, make_schedule, without_faults
from peer_report import table

_PARTS = {"Noticing": "noticing_s", "Restarting": "restarting_s", "Redoing": "redoing_s"}
# The imports also bring the files into the page cache, so that the first job does not pay for that.
_VERSIONS = """
import importlib.metadata, platform, sys, torch._dynamo, nvidia_resiliency_ext.fault_tolerance.launcher
sys.path.append(f"{sys.prefix}/lm-resiliency")
import lm_resiliency
print("Python", platform.python_version())
for name in ("torch", "nvidia-resiliency-ext", "lm-resiliency"):
    print(name, importlib.metadata.version(name))
"""


def failure(run: Account, fault_free: Account) -> str:
    """Return why a run does not count, or nothing if it reached the last step with the right weights."""
    if run.last_step < STEPS or not run.weights:
        return f"**stuck at step {run.last_step}**"
    return "" if run.weights == fault_free.weights and len(run.weights) == 1 else "**wrong weights**"


def _totals(run: Account, fault_free: Account) -> list[str]:
    if reason := failure(run, fault_free):
        return [reason, *[""] * (len(_PARTS) + 4)]
    lost_s, parts = run.wall_s - fault_free.wall_s, [run.total(part) for part in _PARTS.values()]
    seconds = [f"{value:.1f} s" for value in (run.wall_s, lost_s, *parts, lost_s - sum(parts))]
    return [*seconds, str(run.total("steps_redone")), str(run.pauses_killed)]


def _cost(run: Account, cause: str) -> str:
    costs = [each.noticing_s + each.restarting_s + each.redoing_s for each in run.interruptions if each.cause == cause]
    return f"{statistics.mean(costs):.1f} s" if costs else ""


def _against_best_peer(runs: dict[str, Account], fault_free: Account) -> str:
    lost_s = {name: run.wall_s - fault_free.wall_s for name, run in runs.items() if not failure(run, fault_free)}
    ours = [name for name in lost_s if name.startswith("meshdog")]
    if not ours or not (best := min(lost_s.keys() - set(ours), key=lost_s.get, default=None)):
        return ""
    shares = "; ".join(f"{CONTENDERS[name].label}: {lost_s[name] / lost_s[best]:.2f}" for name in ours)
    return f"Time lost, as a share of the best peer's ({CONTENDERS[best].label}). {shares}. The target is 0.5."


def tables(runs: dict[str, Account], fault_free: Account, backend: str) -> str:
    columns = ["Wall time", "Time lost", *_PARTS, "Other", "Steps redone", "Healthy pauses killed"]
    rows = {FAULT_FREE.label: [f"{fault_free.wall_s:.1f} s", *[""] * (len(columns) - 1)]}
    rows |= {CONTENDERS[name].label: _totals(run, fault_free) for name, run in runs.items()}
    causes = list(dict.fromkeys([*FAULTS, *(each.cause for run in runs.values() for each in run.interruptions)]))
    costs = {CONTENDERS[name].label: [_cost(run, cause) for cause in causes] for name, run in runs.items()}
    totals = table("On gloo" if backend == "gloo" else "On the stand-in GPU", columns, rows)
    by_cause = table("Mean time lost to one fault", [f"`{cause}`" for cause in causes], costs)
    return "\n\n".join(filter(None, [totals, by_cause, _against_best_peer(runs, fault_free)]))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, help="default: all, but on nccl only one of meshdog's"
    )
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo", help="nccl runs on the stand-in GPU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--env", type=Path, default=Path(".platforms/peers"), help="has torch and the other tools")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each job's output in this new folder")
    options = parser.parse_args()
    if not (options.env / "stand-in/libcuda.so.1").exists():
        parser.error(f"--env: {options.env} is not set up; `make bench-goodput` does that")
    if options.logs and options.logs.exists():
        parser.error(f"--logs: {options.logs} exists already")
    if options.contenders is None:
        options.contenders = [name for name in CONTENDERS if options.backend == "gloo" or "meshdog-" not in name]
    return options


def leave_the_network() -> None:
    """Start again in a network namespace that has only loopback, so that no tool can reach anything outside."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        user = ["--map-root-user"] if os.geteuid() else []
        # Without an address besides 127.0.0.1, glibc's look-ups of IPv4 addresses fail.
        script = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        os.execvp("unshare", ["unshare", "--net", *user, "sh", "-c", script, "sh", sys.executable, *sys.argv])


def main() -> None:
    options, began = parse(), time.monotonic()
    leave_the_network()
    env_dir, schedule, runs = options.env.absolute(), make_schedule(options.seed), {}
    versions = subprocess.check_output([env_dir / "bin/python", "-c", _VERSIONS], text=True)
    with contextlib.nullcontext(options.logs) if options.logs else tempfile.TemporaryDirectory() as folder:
        for name in (None, *options.contenders):
            contender, plan = (CONTENDERS[name], schedule) if name else (FAULT_FREE, without_faults(schedule))
            job = Job(contender, plan, Path(folder).absolute() / (name or "fault-free"), env_dir, options.backend)
            runs[name] = run = account(job.run())
            print(f"{contender.label}: step {run.last_step} after {run.wall_s:.1f} s", file=sys.stderr)
            if name is None and failure(run, run):
                sys.exit("The job failed even without faults; give --logs FOLDER to see why.")
    fault_free = runs.pop(None)
    print(f"Done in {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(", ".join(versions.splitlines()), end=f". Seed {options.seed}.\n\n")
    print(tables(runs, fault_free, options.backend))


if __name__ == "__main__":
    main()
