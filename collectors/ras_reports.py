"""Parses NCCL's RAS reports, in JSON or as text, and keeps only their problems."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from watchdog.core.hardware import RasProblem, RasReport

_MAX_PROBLEMS, _MAX_PROCESSES = 32, 16
_ERRORS = {1: "CUDA", 2: "system", 3: "internal", 4: "argument", 5: "usage", 6: "remote", 8: "timeout"}
_FINE = (0, 7)  # ncclSuccess and ncclInProgress.
_MISSING_COMMA = re.compile(r'("nvml_dev": -?\d+)(?=\s+")')  # In a missing rank's JSON, from NCCL 2.28.7 and 2.28.9.
_HEADER = re.compile(r"(?:#\d+-\d+ \((?P<hash>\w+)\) )?(?P<kind>INCOMPLETE|DEAD|ERROR|MISMATCH|TIMEOUT)")
_PROCESS = re.compile(r"[Pp]rocess (\d{1,9}) on node (\S{1,64})")
_GROUP_ROW = re.compile(r"\s*\d+\s+(\d{1,9})\s.*\b(?:NOCOMM|UNKNOWN|INIT|RUNNING|FINALIZE|ABORT)\b.*")

Json = dict[str, Any]


def from_json(text: str) -> RasReport:
    report = json.loads(_MISSING_COMMA.sub(r"\1,", text))
    problems = [problem for communicator in report["communicators"] for problem in _problems(communicator)]
    if timeouts := int(report.get("ras", {}).get("timeouts_count", 0)):
        problems.append(RasProblem("timeout", f"{timeouts} timeout(s) while the report was gathered"))
    return RasReport(str(report["nccl_version"])[:40], len(report["communicators"]), tuple(problems[:_MAX_PROBLEMS]))


def _problems(communicator: Json) -> Iterator[RasProblem]:
    name = f"{int(communicator['hash'], 16) % 2**64:016x}"
    ranks, missing = communicator["ranks"], communicator.get("missing_ranks", ())
    if dead := [rank for rank in missing if rank["status"]["considered_dead"]]:
        yield RasProblem("dead", f"{len(dead)} rank(s) are considered dead", name, _processes(dead))
    if silent := [rank for rank in missing if rank["status"]["unresponsive"] and not rank["status"]["considered_dead"]]:
        yield RasProblem("incomplete", f"{len(silent)} rank(s) did not answer", name, _processes(silent))
    for field, when in (("init_state", "at initialisation"), ("async_error", "since")):
        if failed := [rank for rank in ranks if rank["status"][field] not in _FINE]:
            kinds = ", ".join(sorted({_ERRORS.get(rank["status"][field], "unknown") for rank in failed}))
            yield RasProblem("error", f"{len(failed)} rank(s) had errors {when}: {kinds}", name, _processes(failed))
    yield from _mismatch(name, "state", [(_state(rank["status"]), rank) for rank in ranks])
    for operation in ranks[0]["collective_counts"] if ranks else ():
        counts = [(str(int(rank["collective_counts"][operation])), rank) for rank in ranks]
        yield from _mismatch(name, f"{operation[:40]} count", counts)


def _state(status: Json) -> str:
    if status["abort_flag"]:
        return "ABORT"
    if status["finalize_called"] or status["destroy_flag"]:
        return "FINALIZE"
    return "RUNNING" if status["init_state"] == 0 else "INIT"


def _mismatch(name: str, what: str, values: list[tuple[str, Json]]) -> Iterator[RasProblem]:
    """Yield a problem if the ranks' values differ. It names the ranks that do not have the most common value."""
    by_value: dict[str, list[Json]] = defaultdict(list)
    for value, rank in values:
        by_value[value].append(rank)
    if len(by_value) > 1:
        ordered = sorted(by_value, key=lambda value: -len(by_value[value]))
        counts = ", ".join(f"{len(by_value[value])} at {value[:20]}" for value in ordered[:4])
        odd = [rank for value in ordered[1:] for rank in by_value[value]]
        yield RasProblem("mismatch", f"ranks differ in their {what}: {counts}", name, _processes(odd))


def _processes(ranks: list[Json]) -> tuple[tuple[str, int], ...]:
    known = [rank for rank in ranks if 0 < rank["pid"] < 2**31]
    return tuple((str(rank["host"])[:64], int(rank["pid"])) for rank in known[:_MAX_PROCESSES])


def from_text(text: str) -> RasReport:
    version = re.search(r"NCCL version (\S{1,40})", text)
    summary, heading, findings = text.partition("\nErrors\n")
    if version is None or not heading:
        raise ValueError("not a report")
    rows = (_GROUP_ROW.fullmatch(line) for line in summary.partition("Communicators...")[2].splitlines())
    blocks: list[tuple[re.Match[str], list[str]]] = []
    for line in findings.splitlines():
        if header := _HEADER.fullmatch(line.rstrip()):
            blocks.append((header, []))
        elif line.startswith("  ") and blocks:
            blocks[-1][1].append(line.strip())
    problems = tuple(_text_problem(header, lines) for header, lines in blocks[:_MAX_PROBLEMS])
    return RasReport(version[1], sum(int(row[1]) for row in rows if row), problems)


def _text_problem(header: re.Match[str], lines: list[str]) -> RasProblem:
    processes = [(found[2], int(found[1])) for line in lines if (found := _PROCESS.search(line))]
    details = [line.partition(" -- GPU")[0] for line in lines if not line.startswith("Process ")]
    kind: Any = header["kind"].lower()
    communicator = (header["hash"] or "")[:16]
    return RasProblem(kind, "; ".join(details[:6])[:400], communicator, tuple(processes[:_MAX_PROCESSES]))
