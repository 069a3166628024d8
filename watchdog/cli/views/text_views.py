"""Prints the commands' results. Text is never read as markup, because much of it comes from users."""

import sys
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from watchdog.cli.views import Json, hardware_views
from watchdog.core import fmt
from watchdog.core.samples import LastSave
from watchdog.core.states import Action, JobStatus
from watchdog.core.verdicts import PREEMPTED

Part = str | tuple[str, str]  # A text, or a text and its style.
_GOOD = (JobStatus.RUNNING, JobStatus.FINISHING, JobStatus.FINISHED, "ok")
_BAD = (JobStatus.FAILING, JobStatus.FAILED, JobStatus.DEADLOCKED, JobStatus.ENDING, JobStatus.ENDED)
_COLOURS: dict[str, str] = dict.fromkeys(_GOOD, "green") | dict.fromkeys((*_BAD, Action.KILLED, "problem"), "red")
_MAX_ROWS = 12
_LEVELS = ("ok", "note", "problem")
_console = Console(highlight=False, soft_wrap=True)


def safe_text(parts: Iterable[Part], encoding: str) -> Text:
    """Join the parts, escaping control characters and any character that `encoding` lacks."""
    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    safe = [(fmt.printable(t).encode(encoding, "backslashreplace").decode(encoding), style) for t, style in styled]
    return Text.assemble(*safe)


def line(*parts: Part) -> None:
    """Print the parts as one line."""
    _console.print(safe_text(parts, sys.stdout.encoding or "utf-8"))


def badge(word: str) -> tuple[str, str]:
    """Return a label with its style: green if it is good, red if it is bad, and otherwise yellow."""
    return word, f"bold {_COLOURS.get(word, 'yellow')}"


def state_badge(job: Json) -> tuple[str, str]:
    """Return the label of a job's state. A preemption is no failure, so it is never red."""
    return (job["state"], "bold yellow") if job.get("verdict") == PREEMPTED else badge(job["state"])


def action_badge(incident: Json) -> tuple[str, str]:
    """Return the label of an incident's action. A preempted job's ranks often exit by themselves, with no kill."""
    is_stopped = (incident["kind"], incident["action"]) == (PREEMPTED, Action.KILLED)
    return badge("stopped" if is_stopped else incident["action"])


def last_save_text(job: Json) -> str:
    """Describe a job's last save, or return "" if the job does not call `should_save()`."""
    if save := job.get("last_save"):
        return fmt.last_save(msgspec.convert(save, LastSave))
    if job.get("has_bad_save"):
        return fmt.NO_GOOD_SAVE
    return "no save in this attempt" if job.get("can_save") else ""


def steps_since_save_text(incident: Json) -> str:
    """Return " (31 steps since the last save)", to follow an incident's summary, or "" if there was no save."""
    save = incident.get("last_save")
    return f" ({fmt.steps_since(msgspec.convert(save, LastSave))})" if save else ""


def _check_text(check: Json) -> str:
    """Return "weights (ddp) of ranks 0-1 at step 120"."""
    source = f" ({check['source']})" if check["source"] else ""
    step = "" if check["step"] is None else f" at step {check['step']}"
    return f"{check['reads']}{source} of {ranks_text(check['ranks'])}{step}"


def ranks_text(numbers: str) -> str:
    """Return "rank 3" or "ranks 0-2,7" for a list of ranks from the JSON, cut short if it is long."""
    return f"{'rank' if numbers.isdigit() else 'ranks'} {numbers if len(numbers) < 60 else numbers[:57] + '...'}"


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def budget_text(budget: Json) -> str:
    limit = fmt.duration(budget["limit_s"]) if budget["limit_s"] is not None else "no limit"
    return f"budget: {budget['name']}, {fmt.duration(budget['used_s'])} of {limit}"


def show_status(status: Json) -> None:
    if not status["jobs"]:
        line(f"No jobs on node {status['node']}. A job appears at its first watchdog.beat().")
    for job in status["jobs"]:
        line((job["job"], "bold"), "  ", state_badge(job), f"  {job['summary']}")
        size = f"{job['ranks_seen']} of {job['world_size']} ranks on {fmt.count(len(job['nodes']), 'node')}"
        scheduler_job = f", scheduler job {job['scheduler_job']}" if job.get("scheduler_job") else ""
        line(f"  {size}, attempt {job['attempt']} ({job['id']}), mode {job['mode']}{scheduler_job}")
        if save := last_save_text(job):
            line(f"  {save}")
        if checks := job.get("checks"):
            line(f"  last read for checks: {'; '.join(map(_check_text, checks))}")
        if job["budget"] and job["state"] != JobStatus.RUNNING:
            line(f"  {budget_text(job['budget'])}")
        for warning in job["warnings"][:_MAX_ROWS]:
            line("  ", badge(warning["kind"]), f": {warning['summary']}")
        _show_states(job["ranks"])
        if job.get("unseen_ranks"):
            line(f"    {ranks_text(job['unseen_ranks'])}: unseen (reported by no daemon)")
        for text in hardware_views.node_lines(job.get("node_details", [])):
            line(f"    {text}")
        if silent := job.get("silent_nodes"):
            line(f"    silent (not answering): {fmt.names(silent, _MAX_ROWS)}")
    for fault in status.get("concerns", ()) if not status["jobs"] else ():
        line(badge(f"{fault['part']}_warning"), f": {hardware_views.fault_text(fault)}")
    for collector in hardware_views.failing_collectors(status):
        if "detail" in collector:
            line(badge("setup problem"), f": collector {collector['name']} {collector['state']}: {collector['detail']}")
    for problem in status.get("troubles", ()):
        line(badge("setup problem"), f": {problem}")


def _show_states(states: list[Json]) -> None:
    for row in states[:_MAX_ROWS]:
        step = "" if row["step"] is None else f" at step {row['step']}"
        line(f"    {ranks_text(row['ranks'])} ({', '.join(row['nodes'])}): {row['state']}{step}")
    if len(states) > _MAX_ROWS:
        line(f"    and {len(states) - _MAX_ROWS} more sets of ranks; --json lists them all")


def show_incidents(incidents: list[Json]) -> None:
    if not incidents:
        line("No incidents.")
    for incident in incidents:
        line(*_incident_line(incident), steps_since_save_text(incident))


def _incident_line(incident: Json) -> list[Part]:
    id_and_time = (f"{incident['id']}  {_when(incident['time'])}  ", "dim")
    kind = f"{incident['kind']} (resolved)" if incident["resolved"] else incident["kind"]
    subject = (incident["job"] or incident["node"], "bold")
    return [id_and_time, action_badge(incident), f"  {kind}  ", subject, f": {incident['summary']}"]


def show_explanation(incident: Json) -> None:
    line(*_incident_line(incident))  # The notes give the last save.
    for note in (*incident["notes"], *incident["aftermath"]):
        line(f"  {note}")
    if fault_of := incident.get("fault_of"):  # A daemon of an earlier release gives none.
        line(f"  {fmt.fault_and_next(fault_of, incident['next_step']['text'])}")
    if incident["advice"]:
        line()
        line(("What to do: ", "bold"), incident["advice"])
    if evidence := incident["evidence"]:
        if incident["kind"] == PREEMPTED:  # Ranks that are exiting have no stack, and there is no culprit to look for.
            evidence = evidence | {"stacks": [row for row in evidence["stacks"] if row["stack"]]}
        show_evidence(evidence)


def _section(title: str, rows: list[Json]) -> list[Json]:
    """Print a section's title if it has any rows, and return the rows."""
    if rows:
        line()
        line((title, "bold"))
    return rows


def show_evidence(evidence: Json) -> None:
    _show_states(_section("Ranks", evidence["states"]))
    for row in _section("Exceptions", evidence["exceptions"]):
        error = row["error"]
        line(f"  {ranks_text(row['ranks'])}, {'uncaught' if row['uncaught'] else 'being handled'}: {error['type']}")
        for text in error.get("message", "").splitlines():
            line(f"    {text}")
        _show_stack(error.get("stack", []))
    for row in _section("Stacks (the odd ones first, the innermost frame on top)", evidence["stacks"]):
        pids = ", ".join(map(str, row["pids"][:4])) + (", ..." if row["count"] > 4 else "")
        owner = f"{fmt.count(row['count'], 'child process', 'child processes')} of " if row.get("worker") else ""
        channel = f" ({row['wait_channel']})" if row.get("wait_channel") else ""
        line(f"  {owner}{ranks_text(row['ranks'])}, pid {pids}: {row['state']}{channel}")
        _show_stack(row["stack"])
    for row in _section("Last collectives", evidence["collectives"]):
        group = row.get("description") or row["group"]
        line(f"  {ranks_text(row['ranks'])}, group {group}: {', '.join(row['latest'])}")
    for text in hardware_views.evidence_lines(_section("GPUs and links", evidence.get("hardware", []))):
        line(f"  {text}")
    for report in _section("NCCL's own report", [evidence["nccl"]] if evidence.get("nccl") else []):
        for text in hardware_views.nccl_lines(report):
            line(f"  {text}")


def _show_stack(stack: list[list[Any]]) -> None:
    for file, number, function in stack:
        line((f"      {file}:{number}", "dim"), f" in {function}")


def show_stacks(answer: Json) -> None:
    for job in answer["jobs"]:
        line((job["job"], "bold"), f" ({job['id']})")
        show_evidence(job["evidence"])


def show_checks(report: Json) -> None:
    """Print the report of `meshdog doctor`. A result that is the same on several nodes is printed once."""
    nodes_of: dict[tuple[str, ...], list[str]] = {}
    for check in report["checks"]:
        nodes_of.setdefault((check["level"], check["topic"], check["text"], check["mend"]), []).append(check["node"])
    for (level, topic, text, fix), nodes in sorted(nodes_of.items(), key=lambda item: _LEVELS.index(item[0][0])):
        names = list(dict.fromkeys(filter(None, nodes)))
        where = f" [{fmt.names(names, 3)}]" if names and report["nodes"] > 1 else ""
        line(badge(level), f"{'':{8 - len(level)}}{topic}{where}: {text}")
        if fix:
            line(f"        {fix}")
