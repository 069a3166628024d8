"""The results of peers.py, as they are stored and as Markdown tables."""

import statistics
from dataclasses import dataclass, field

CULPRIT = 3
FAULTS = {
    "sigkill": "SIGKILL, which gloo's peers notice",
    "crash": "Exception, peers outside collectives",
    "sleep": "Sleeps for ever",
    "sigstop": "SIGSTOP",
}
PAUSES = {"declared": "Idles, declared", "idle": "Idles, undeclared", "computing": "Computes, undeclared"}


@dataclass(frozen=True)
class Outcome:
    """The result of one run: one contender with one fault or pause."""

    contender: str
    fault: str
    seconds: float | None  # From the fault until every rank was gone; None if that was over the cap.
    cap_s: float
    finished: bool
    blamed: list[list[int]]  # For each node, the ranks that its output gives as the cause.


@dataclass
class Results:
    """All the runs of a comparison, with the contenders' labels and versions."""

    labels: dict[str, str]
    versions: dict[str, str]
    cold: bool
    outcomes: list[Outcome] = field(default_factory=list)

    def cell(self, contender: str, fault: str) -> list[Outcome]:
        """Return the runs of one contender with one fault."""
        return [run for run in self.outcomes if (run.contender, run.fault) == (contender, fault)]

    def rows(self, names: dict[str, str]) -> dict[str, str]:
        """Return those of the faults in `names` that were run."""
        return {name: label for name, label in names.items() if any(run.fault == name for run in self.outcomes)}


def spread(times: list[float | None]) -> tuple[float, float, float]:
    """Return the minimum, median and maximum. A run that was cut off counts as infinite."""
    known = [float("inf") if seconds is None else seconds for seconds in times]
    return min(known), statistics.median(known), max(known)


def duration(times: list[float | None], cap_s: float, digits: int = 2) -> str:
    least, median, most = (f"over {cap_s:g}" if value > cap_s else f"{value:.{digits}f}" for value in spread(times))
    if len(times) == 1 or least.startswith("over"):
        return f"{median} s"
    return f"{median} s ({least}{' to ' if most.startswith('over') else '-'}{most})"


def table(corner: str, columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [[corner, *columns], *([name, *cells] for name, cells in rows.items())]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


def _time(cell: list[Outcome]) -> str:
    return duration([run.seconds for run in cell], cell[0].cap_s)


def _named(cell: list[Outcome]) -> str:
    nodes = [ranks for run in cell for ranks in run.blamed]
    right = sum(CULPRIT in ranks for ranks in nodes)
    wrong = sum(bool(ranks) and CULPRIT not in ranks for ranks in nodes)
    return f"{right} of {len(nodes)}" + (f", {wrong} wrong" if wrong else "")


def _survival(cell: list[Outcome]) -> str:
    if any(run.seconds is None and not run.finished for run in cell):
        return f"not finished in {cell[0].cap_s:g} s"
    killed = sum(not run.finished for run in cell)
    return f"**killed**, {killed} of {len(cell)}" if killed else f"finishes, {len(cell)} of {len(cell)}"


def tables(results: Results) -> str:
    parts = [", ".join(f"{name} {version}" for name, version in results.versions.items())]
    for corner, names, describe in (
        ("Until all ranks are gone", FAULTS, _time),
        ("Nodes that name rank 3, over all runs", FAULTS, _named),
        ("A healthy 10 s pause on rank 3", PAUSES, _survival),
    ):
        if faults := results.rows(names):
            rows = {
                label: [describe(cell) if (cell := results.cell(contender, fault)) else "" for fault in faults]
                for contender, label in results.labels.items()
            }
            parts.append(table(corner, list(faults.values()), rows))
    return "\n\n".join(parts)
