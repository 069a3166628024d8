"""Terminal views. Everything is printed as plain text, never as markup: much of it comes from users."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from watchdog.cli.views import hardware_views
from watchdog.core import fmt

Json = dict[str, Any]
Part = str | tuple[str, str]  # A text, or a text and its style.
_COLOURS = {
    **dict.fromkeys(("running", "finished", "finishing", "ok"), "green"),
    **dict.fromkeys(("failed", "failing", "deadlocked", "ending", "ended", "killed", "problem"), "red"),
}
_MAX_ROWS = 12
_LEVELS = ("ok", "note", "problem")
_console = Console(highlight=False, soft_wrap=True)


def safe_text(parts: Iterable[Part], encoding: str) -> Text:
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    safe = [(fmt.printable(t).encode(encoding, "backslashreplace").decode(encoding), style) for t, style in styled]
    return Text.assemble(*safe)


def line(*parts: Part) -> None:
    _console.print(safe_text(parts, sys.stdout.encoding or "utf-8"))


def badge(word: str) -> tuple[str, str]:
    return word, f"bold {_COLOURS.get(word, 'yellow')}"


def ranks_text(numbers: str) -> str:
    return f"rank{'s' * (not numbers.isdigit())} {numbers if len(numbers) < 60 else numbers[:57] + '...'}"


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def budget_text(budget: Json) -> str:
    limit = fmt.duration(budget["limit_s"]) if budget["limit_s"] is not None else "no limit"
    return f"budget: {budget['name']}, {fmt.duration(budget['used_s'])} of {limit}"


def show_status(status: Json) -> None:
    if not status["jobs"]:
        line(f"No jobs on node {status['node']}. A job appears at its first watchdog.beat().")
    for job in status["jobs"]:
        line((job["job"], "bold"), "  ", badge(job["state"]), f"  {job['summary']}")
        line(
            f"  {job['ranks_seen']} of {job['world_size']} ranks on {len(job['nodes'])} node(s),"
            f" attempt {job['attempt']} ({job['id']}), mode {job['mode']}"
            + (f", scheduler job {job['scheduler_job']}" if job.get("scheduler_job") else "")
        )
        if job["budget"] and job["state"] != "running":
            line(f"  {budget_text(job['budget'])}")
        for warning in job["warnings"][:_MAX_ROWS]:
            line("  ", badge(warning["kind"]), f": {warning['summary']}")
        _show_states(job["ranks"])
        if job.get("unseen_ranks"):
            line(f"    {ranks_text(job['unseen_ranks'])}: not seen")
        for text in hardware_views.nodes(job.get("node_details", [])):
            line(f"    {text}")
        if silent := job.get("silent_nodes"):
            line(f"    silent: {', '.join(silent[:_MAX_ROWS])}" + ", ..." * (len(silent) > _MAX_ROWS))
    for fault in status.get("concerns", ()) if not status["jobs"] else ():
        line(badge(f"{fault['part']}_warning"), f": {hardware_views.fault(fault)}")
    for each in status.get("collectors", ()):
        if each["state"] in ("failed", "hung") and "detail" in each:
            line(badge("trouble"), f": collector {each['name']} {each['state']}: {each['detail']}")
    for trouble in status.get("troubles", ()):
        line(badge("trouble"), f": {trouble}")


def _show_states(states: list[Json]) -> None:
    for alike in states[:_MAX_ROWS]:
        step = "" if alike["step"] is None else f" at step {alike['step']}"
        line(f"    {ranks_text(alike['ranks'])} ({', '.join(alike['nodes'])}): {alike['state']}{step}")
    if len(states) > _MAX_ROWS:
        line(f"    and {len(states) - _MAX_ROWS} more sets of ranks; --json has them")


def show_incidents(incidents: list[Json]) -> None:
    if not incidents:
        line("No incidents.")
    for each in incidents:
        resolved = " (resolved)" if each["resolved"] else ""
        line(
            (f"{each['id']}  {_when(each['time'])}  ", "dim"),
            badge(each["action"]),
            f"  {each['kind']}{resolved}  ",
            (each["job"] or each["node"], "bold"),
            f": {each['summary']}",
        )


def show_explanation(incident: Json) -> None:
    show_incidents([incident])
    for note in (*incident["notes"], *incident["aftermath"]):
        line(f"  {note}")
    if incident["advice"]:
        line()
        line(("What to do: ", "bold"), incident["advice"])
    if incident["evidence"]:
        show_evidence(incident["evidence"])


def _heading(title: str, rows: list[Json]) -> list[Json]:
    if rows:
        line()
        line((title, "bold"))
    return rows


def show_evidence(evidence: Json) -> None:
    _show_states(_heading("Ranks", evidence["states"]))
    for alike in _heading("Exceptions", evidence["exceptions"]):
        error = alike["error"]
        line(f"  {ranks_text(alike['ranks'])}, {'uncaught' if alike['uncaught'] else 'being handled'}: {error['type']}")
        for text in error.get("message", "").splitlines():
            line(f"    {text}")
        _show_stack(error.get("stack", []))
    for alike in _heading("Stacks (the odd ones first, the innermost frame on top)", evidence["stacks"]):
        pids = ", ".join(map(str, alike["pids"][:4])) + ", ..." * (alike["count"] > 4)
        owner = f"{alike['count']} child process(es) of " if alike.get("worker") else ""
        channel = f" ({alike['wait_channel']})" if alike.get("wait_channel") else ""
        line(f"  {owner}{ranks_text(alike['ranks'])}, pid {pids}: {alike['state']}{channel}")
        _show_stack(alike["stack"])
    for alike in _heading("Last collectives", evidence["collectives"]):
        group = alike.get("description") or alike["group"]
        line(f"  {ranks_text(alike['ranks'])}, group {group}: {', '.join(alike['latest'])}")
    for text in hardware_views.evidence(_heading("GPUs and links", evidence.get("hardware", []))):
        line(f"  {text}")
    for report in _heading("NCCL's own report", [evidence["nccl"]] if evidence.get("nccl") else []):
        for text in hardware_views.nccl(report):
            line(f"  {text}")


def _show_stack(stack: list[list[Any]]) -> None:
    for file, number, function in stack:
        line((f"      {file}:{number}", "dim"), f" in {function}")


def show_stacks(answer: Json) -> None:
    for job in answer["jobs"]:
        line((job["job"], "bold"), f" ({job['id']})")
        show_evidence(job["evidence"])


def show_checks(report: Json) -> None:
    """What several nodes say alike is printed once."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for check in report["checks"]:
        alike.setdefault((check["level"], check["topic"], check["text"], check["mend"]), []).append(check["node"])
    for (level, topic, text, fix), nodes in sorted(alike.items(), key=lambda item: _LEVELS.index(item[0][0])):
        names = list(dict.fromkeys(filter(None, nodes)))
        where = f" [{fmt.some(names, 3)}]"
        line(badge(level), f"{'':{8 - len(level)}}{topic}{where * bool(names and report['nodes'] > 1)}: {text}")
        if fix:
            line(f"        {fix}")
