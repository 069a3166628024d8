"""Compares meshdog with torchrun, srun and nvidia-resiliency-ext (NVRx), on one trainer and the same faults."""

import argparse
import itertools
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import msgspec
from contenders import CONTENDERS, Testbed
from harness.processes import ending_what_is_started
from peer_report import FAULTS, PAUSES, Results, tables
from trial import Trial

_ALONE_S = 4  # A job that outlives its fault by this long is only waiting for a timeout, so the next may start.


def run_batch(
    bed: Testbed, cells: list[tuple[str, str]], run: int, results: Results, options: argparse.Namespace
) -> None:
    """Run each (contender, fault) once. Jobs that import torch start first, so that no import disturbs a timing."""
    early = {cell: Trial(bed, *cell, run, options.cap) for cell in cells if CONTENDERS[cell[0]].imports_torch(bed)}
    waiting: list[Trial] = []
    for cell in cells:
        trial = early.get(cell) or Trial(bed, *cell, run, options.cap)
        if not trial.release():
            print(f"{', '.join(cell)}: the job ended before its fault, and is started again", file=sys.stderr)
            if not (trial := Trial(bed, *cell, run, options.cap)).release():
                sys.exit(f"{trial.output()}\nIt did so again. If a timeout is the cause, use a quieter machine.")
        trial.ended_within(0 if trial.fault in PAUSES else _ALONE_S)
        waiting.append(trial)
        for started in [started for started in waiting if started.ended_within(0)]:
            waiting.remove(started)
            record(started, results, options.json)
    for started in waiting:
        record(started, results, options.json)


def record(trial: Trial, results: Results, path: Path) -> None:
    results.outcomes.append(outcome := trial.outcome())
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results)))
    ending = "finished" if outcome.finished else "cut off" if outcome.seconds is None else f"{outcome.seconds:.2f} s"
    print(f"{outcome.contender}, {outcome.fault}: {ending}, blamed {outcome.blamed}", file=sys.stderr)


def measure(bed: Testbed, options: argparse.Namespace) -> Results:
    results = Results({}, {}, options.cold)
    for name in options.contenders:
        if reason := CONTENDERS[name].skip_reason(bed):
            print(f"{name} is skipped: {reason}", file=sys.stderr)
        else:
            results.labels[name] = CONTENDERS[name].label
            results.versions |= CONTENDERS[name].prepare(bed)
    # The longest waits begin first, and the pause that takes a core comes last.
    batches = [[name for name in names if name in options.faults] for names in (reversed(FAULTS), PAUSES)]
    if options.cold:  # Cold jobs share no memory, so run fewer at once.
        batches = [[fault] for batch in batches for fault in batch]
    for faults, run in itertools.product(batches, range(options.runs)):
        cells = [(contender, fault) for fault in faults for contender in results.labels]
        run_batch(bed, [cell for cell in cells if not _was_cut_off(results, cell)], run, results, options)
    return results


def _was_cut_off(results: Results, cell: tuple[str, str]) -> bool:
    return {outcome.seconds for outcome in results.cell(*cell)} == {None}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--faults", nargs="+", choices=[*FAULTS, *PAUSES], default=[*FAULTS, *PAUSES])
    parser.add_argument("--runs", type=int, default=3, help="runs of each case; one that is cut off runs once")
    parser.add_argument("--cap", type=float, default=45, help="seconds after which a broken job is cut off")
    parser.add_argument("--cold", action="store_true", help="start every process afresh, which takes far longer")
    parser.add_argument("--nvrx-python", default=sys.executable, help="an interpreter that has torch and NVRx")
    parser.add_argument("--json", type=Path, default=Path("peers.json"), help="the results file, updated as it runs")
    parser.add_argument("--report", action="store_true", help="measure nothing, and read the results from --json")
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each job's output here")
    options = parser.parse_args()
    if options.runs < 1 or options.cap <= 0:
        parser.error("--runs and --cap must be above 0")
    if not (python := shutil.which(options.nvrx_python)):
        parser.error(f"--nvrx-python: {options.nvrx_python} is not a program")
    options.nvrx_python = str(Path(python).absolute())
    if not (options.json if options.report else options.json.parent).exists():
        parser.error(f"--json: cannot find {options.json if options.report else options.json.parent}")
    return options


def keep_logs(folder: Path, destination: Path) -> None:
    for log in folder.glob("*/*.log"):
        (destination / log.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(log, destination / log.parent.name)


def main() -> None:
    options = parse()
    if options.report:
        results = msgspec.json.decode(options.json.read_bytes(), type=Results)
    else:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder, ending_what_is_started():
            try:
                results = measure(Testbed(Path(folder), options.nvrx_python, options.cold), options)
            finally:
                if options.logs:
                    keep_logs(Path(folder), options.logs)
        print(f"{len(results.outcomes)} jobs in {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(tables(results))
    if options.plot and results.outcomes:
        from peer_plot import plot

        plot(results, options.plot)


if __name__ == "__main__":
    main()
