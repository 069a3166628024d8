"""The results of peers.py: their file, their tables and their plot."""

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
    contender: str
    fault: str
    seconds: float | None  # From the fault until every rank was gone; None if that was over the cap.
    cap_s: float
    finished: bool
    blamed: list[list[int]]  # For each node, the ranks that its output gives as the cause.


@dataclass
class Results:
    labels: dict[str, str]
    versions: dict[str, str]
    cold: bool
    outcomes: list[Outcome] = field(default_factory=list)

    def cell(self, contender: str, fault: str) -> list[Outcome]:
        return [each for each in self.outcomes if (each.contender, each.fault) == (contender, fault)]

    def rows(self, names: dict[str, str]) -> dict[str, str]:
        return {name: label for name, label in names.items() if any(each.fault == name for each in self.outcomes)}


def spread(times: list[float | None]) -> tuple[float, float, float]:
    """Least, median and most. A run that was cut off counts as endless."""
    known = [float("inf") if each is None else each for each in times]
    return min(known), statistics.median(known), max(known)


def duration(times: list[float | None], cap_s: float, digits: int = 2) -> str:
    least, median, most = (f"over {cap_s:g}" if each > cap_s else f"{each:.{digits}f}" for each in spread(times))
    if len(times) == 1 or least.startswith("over"):
        return f"{median} s"
    return f"{median} s ({least}{' to ' if most.startswith('over') else '-'}{most})"


def table(corner: str, columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [[corner, *columns], *([name, *cells] for name, cells in rows.items())]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


def _time(cell: list[Outcome]) -> str:
    return duration([each.seconds for each in cell], cell[0].cap_s)


def _named(cell: list[Outcome]) -> str:
    nodes = [ranks for each in cell for ranks in each.blamed]
    right = sum(CULPRIT in ranks for ranks in nodes)
    wrong = sum(bool(ranks) and CULPRIT not in ranks for ranks in nodes)
    return f"{right} of {len(nodes)}" + f", {wrong} wrong" * bool(wrong)


def _survival(cell: list[Outcome]) -> str:
    if any(each.seconds is None and not each.finished for each in cell):
        return f"not finished in {cell[0].cap_s:g} s"
    killed = sum(not each.finished for each in cell)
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
