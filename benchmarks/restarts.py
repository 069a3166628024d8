"""Times `meshdog run --restarts`, beside `torchrun --max-restarts` and nvidia-resiliency-ext (NVRx)."""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from contenders import Contender, Testbed
from harness.processes import ending_what_is_started
from peer_report import table
from peers import keep_logs
from restart_contenders import MeshdogRun, restart_contenders
from restart_trial import NotTraining, Restart, RestartingJob

FAULTS = {"crash": "Exception", "sigkill": "SIGKILL", "sleep": "Hang"}
_TRAIN_S = (0.5, 1.5)  # Between faults. It varies, so that they fall at different points in a tool's polling cycle.
_TARGET_S = 1

Cells = dict[str, list[Restart | None]]  # By fault. None stands for a job that did not come back.


def measure(bed: Testbed, name: str, contender: Contender, options: argparse.Namespace) -> Cells:
    """Inject each fault `--runs` times into one job. If the job does not come back, go on with a new one."""
    cells: Cells = {fault: [] for fault in options.faults}
    faults, rng = options.faults * options.runs, random.Random(0)
    while faults:
        with ending_what_is_started():
            try:
                job = RestartingJob(bed, contender, bed.folder / f"{name}-{len(faults)}", options.timeout)
            except NotTraining:
                sys.exit(f"{name}: the job did not start; give --logs FOLDER to see why")
            while faults:
                time.sleep(rng.uniform(*_TRAIN_S))
                fault = faults.pop(0)
                try:
                    cells[fault].append(restart := job.break_once(fault, options.cap))
                except NotTraining as error:
                    print(f"{name}, {fault}: {error}", file=sys.stderr)
                    cells[fault].append(None)
                    break
                print(f"{name}, {fault}: the next step after {restart.next_step_s:.2f} s", file=sys.stderr)
    return cells


def _median_and_worst(cell: list[Restart | None], seconds: Callable[[Restart], float]) -> str:
    times = [seconds(restart) for restart in cell if restart is not None]
    parts = [f"{statistics.median(times):.2f} s ({max(times):.2f})"] if times else []
    if failed := len(cell) - len(times):
        parts.append(f"**{failed} of {len(cell)} did not come back**")
    return ", ".join(parts)


def tables(results: list[tuple[Contender, Cells]], faults: list[str]) -> str:
    new_command, next_step, waits = {}, {}, []
    for contender, cells in results:
        restarts = [restart for cell in cells.values() for restart in cell if restart is not None]
        next_step[contender.label] = [_median_and_worst(cells[fault], lambda run: run.next_step_s) for fault in faults]
        next_step[contender.label].append(str(sum(restart.extra_ranks for restart in restarts)))
        if isinstance(contender, MeshdogRun) and contender.restarts_the_command:
            row = [_median_and_worst(cells[fault], lambda run: run.new_command_s) for fault in faults]
            new_command[contender.label] = row
            waits += [run is not None and run.new_command_s <= _TARGET_S for cell in cells.values() for run in cell]
    columns, parts = [FAULTS[fault] for fault in faults], []
    if new_command:
        parts.append(table("From the last old rank's end to the last new command's start", columns, new_command))
        parts.append(f"{sum(waits)} of {len(waits)} restarts took at most {_TARGET_S} s.")
    parts.append(table("From the fault to the next step", [*columns, "Ranks started in vain"], next_step))
    return "\n\n".join(parts)


def parse() -> argparse.Namespace:
    names = list(restart_contenders(1))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=names, default=names)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--runs", type=int, default=3, help="how often each fault is injected")
    parser.add_argument("--timeout", type=float, default=1, help="seconds without a step that every tool calls a hang")
    parser.add_argument("--cap", type=float, default=45, help="seconds after which a job has not come back")
    parser.add_argument("--nvrx-python", default=sys.executable, help="an interpreter that has torch and NVRx")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each job's output here")
    options = parser.parse_args()
    if options.runs < 1 or not 0 < options.timeout < options.cap:
        parser.error("--runs and --timeout must be above 0, and --cap above --timeout")
    if not (python := shutil.which(options.nvrx_python)):
        parser.error(f"--nvrx-python: {options.nvrx_python} is not a program")
    options.nvrx_python = str(Path(python).absolute())
    return options


def main() -> None:
    options, began = parse(), time.monotonic()
    contenders, versions, results = restart_contenders(options.timeout), {}, []
    with tempfile.TemporaryDirectory() as folder:
        bed = Testbed(Path(folder), options.nvrx_python, cold=True)  # Importing torch is most of a real restart.
        try:
            for name in options.contenders:
                if reason := contenders[name].skip_reason(bed):
                    print(f"{name} is skipped: {reason}", file=sys.stderr)
                    continue
                versions |= contenders[name].prepare(bed)
                results.append((contenders[name], measure(bed, name, contenders[name], options)))
        finally:
            if options.logs:
                keep_logs(Path(folder), options.logs)
    print(f"Done in {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end=". ")
    print(f"The timeout is {options.timeout:g} s. A cell is the median of {options.runs}, and the worst.\n")
    print(tables(results, options.faults))


if __name__ == "__main__":
    main()
