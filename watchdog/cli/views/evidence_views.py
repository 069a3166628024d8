"""Turns evidence into titled sections of lines, for `meshdog explain`, `meshdog stacks` and the HTML report."""

from collections.abc import Iterable, Iterator
from typing import Any

from watchdog.cli.views import Json, Part, hardware_views, ranks_text
from watchdog.core import fmt
from watchdog.core.stack_reading import CHECKPOINT_WRITER, LOADER_WORKER, WORK
from watchdog.core.verdicts import PREEMPTED

Line = list[Part]
Section = tuple[str, list[Line]]  # A title, and what is under it.
_MAX_STATES = 12


def incident_sections(incident: Json) -> list[Section]:
    """Return the sections of an incident's evidence, if it has any."""
    if not (evidence := incident["evidence"]):
        return []
    if incident["kind"] == PREEMPTED:  # Ranks that are exiting have no stack, and there is no culprit to look for.
        evidence = evidence | {"stacks": [row for row in evidence["stacks"] if row["stack"]]}
    return sections(evidence)


def sections(evidence: Json) -> list[Section]:
    """Return the sections that are not empty. An earlier release's evidence lacks some of the keys."""
    nccl = evidence.get("nccl")
    every: dict[str, Iterable[Line]] = {
        "Ranks": state_lines(evidence["states"]),
        "Exceptions": _exceptions(evidence["exceptions"]),
        "Stacks (the odd ones first, the innermost frame on top)": _stacks(evidence["stacks"]),
        "Other threads (without idle helpers)": _threads(evidence.get("threads", [])),
        "Last collectives": _indented(map(_collectives, evidence["collectives"])),
        "GPUs and links": _indented(hardware_views.evidence_lines(evidence.get("hardware", []))),
        "NCCL's own report": _indented(hardware_views.nccl_lines(nccl) if nccl else ()),
        "Command line": _indented(f"{ranks_text(r['ranks'])}: {r['command']}" for r in evidence.get("commands", [])),
    }
    return [(title, kept) for title, lines in every.items() if (kept := list(lines))]


def state_lines(states: list[Json]) -> Iterator[Line]:
    """Yield a line for each of the first sets of ranks that are in one state."""
    for row in states[:_MAX_STATES]:
        step = "" if row["step"] is None else f" {fmt.step(row['step'], row.get('step_is_counted', False))}"
        yield [f"    {ranks_text(row['ranks'])} ({', '.join(row['nodes'])}): {row['state']}{step}"]
    if len(states) > _MAX_STATES:
        yield [f"    and {len(states) - _MAX_STATES} more sets of ranks; --json lists them all"]


def _indented(texts: Iterable[str]) -> Iterator[Line]:
    return ([f"  {text}"] for text in texts)


def _collectives(row: Json) -> str:
    return f"{ranks_text(row['ranks'])}, group {row.get('description') or row['group']}: {', '.join(row['latest'])}"


def _exceptions(rows: list[Json]) -> Iterator[Line]:
    for row in rows:
        if row.get("in_future"):
            how = f'stored in a Future by thread "{row["thread"]}"'
        elif row.get("thread"):
            how = f'ended thread "{row["thread"]}"'
        else:
            how = "uncaught" if row["uncaught"] else "being handled"
        yield from _error(f"{ranks_text(row['ranks'])}, {how}", row["error"])
        for other in row["error"].get("others", ()):
            yield from _error("also in that group", other)


def _error(opening: str, error: Json) -> Iterator[Line]:
    yield [f"  {opening}: {error['type']}"]
    yield from _indented(f"  {text}" for text in error.get("message", "").splitlines())
    yield from _frames(error.get("stack", []))


def _stacks(rows: list[Json]) -> Iterator[Line]:
    for row in rows:
        pids = ", ".join(map(str, row["pids"][:4])) + (", ..." if row["count"] > 4 else "")
        channel = f" ({row['wait_channel']})" if row.get("wait_channel") else ""
        awaited = f", waiting for {row['waits_for']}" if row.get("waits_for") else ""
        yield [f"  {_children_of(row)}{ranks_text(row['ranks'])}, pid {pids}: {row['state']}{channel}{awaited}"]
        if not (row.get("worker") and row.get("waits_for") == WORK):
            yield from _frames(row["stack"])


def _children_of(row: Json) -> str:
    """Return "2 DataLoader workers of ", or "" for a row that is about the ranks themselves."""
    if not row.get("worker"):
        return ""
    if row.get("name") in (LOADER_WORKER, CHECKPOINT_WRITER):
        return f"{fmt.count(row['count'], row['name'])} of "
    name = f" ({row['name']})" if row.get("name") else ""
    return f"{fmt.count(row['count'], 'child process', 'child processes')}{name} of "


def _threads(rows: list[Json]) -> Iterator[Line]:
    for row in rows:
        if row["count"] > 1:
            who = fmt.count(row["count"], "thread") + (f', such as "{row["name"]}",' if row["name"] else "")
        else:
            who = f'thread "{row["name"]}"' if row["name"] else "a thread"
        child = f" in a child process ({row['child']})" if row.get("child") else ""
        yield [f"  {who}{child} of {ranks_text(row['ranks'])}"]
        yield from _frames(row["stack"])


def _frames(stack: list[list[Any]]) -> Iterator[Line]:
    return ([(f"      {file}:{number}", "dim"), f" in {function}"] for file, number, function in stack)
