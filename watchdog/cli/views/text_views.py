"""Prints the commands' results. Text is never read as markup, because much of it comes from users."""

import sys
import time
from collections.abc import Iterable

import msgspec
from rich.console import Console
from rich.text import Text

from watchdog.cli.views import Json, Part, evidence_views, hardware_views, job_lines, ranks_text
from watchdog.core import fmt
from watchdog.core.report.overview import urgency
from watchdog.core.samples import LastSave
from watchdog.core.states import Action, JobStatus
from watchdog.core.verdicts import PREEMPTED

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


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def budget_text(budget: Json) -> str:
    limit = fmt.duration(budget["limit_s"]) if budget["limit_s"] is not None else "no limit"
    return f"budget: {budget['name']}, {fmt.duration(budget['used_s'])} of {limit}"


def show_status(status: Json) -> None:
    if not status["jobs"]:
        line(f"No jobs on node {status['node']}. A job appears at its first watchdog.beat().")
        line("For jobs that have ended, run `meshdog incidents`.")
    for job in sorted(status["jobs"], key=urgency):
        line((job["job"], "bold"), "  ", state_badge(job), f"  {job['summary']}")
        size = f"{job['ranks_seen']} of {job['world_size']} ranks on {fmt.count(len(job['nodes']), 'node')}"
        scheduler_job = f", scheduler job {job['scheduler_job']}" if job.get("scheduler_job") else ""
        line(f"  {size}, attempt {job['attempt']} ({job['id']}), mode {job['mode']}{scheduler_job}")
        if save := last_save_text(job):
            line(f"  {save}")
        if checks := job.get("checks"):
            line(f"  last read for checks: {'; '.join(map(_check_text, checks))}")
        if job_lines.shows_budget(job):
            line(f"  {budget_text(job['budget'])}")
        if late := job_lines.late_text(job):
            line("  ", badge("late"), f": {late}")
        if slowdowns := job_lines.slowdown_texts(job):
            line(f"  training time that could be won back: {'; '.join(slowdowns)}")
        for warning in job["warnings"][:_MAX_ROWS]:
            line("  ", badge(warning["kind"]), f": {warning['summary']}")
        for parts in evidence_views.state_lines(job["ranks"]):
            line(*parts)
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


def show_incidents(incidents: list[Json]) -> None:
    if not incidents:
        line("No incidents.")
    for incident in incidents:
        line(*_incident_line(incident), steps_since_save_text(incident))


def outcome_text(incident: Json) -> str:
    """Return how a warning was closed, or "" if it is open. A daemon of an earlier release gives only `resolved`."""
    if incident.get("outcome"):
        return fmt.outcome(incident["outcome"], incident.get("ended_by", ""))
    return "resolved" if incident["resolved"] else ""


def _incident_line(incident: Json) -> list[Part]:
    id_and_time = (f"{incident['id']}  {_when(incident['time'])}  ", "dim")
    kind = f"{incident['kind']} ({outcome})" if (outcome := outcome_text(incident)) else incident["kind"]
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
    _show_sections(evidence_views.incident_sections(incident))


def _show_sections(sections: list[evidence_views.Section]) -> None:
    for title, lines in sections:
        line()
        line((title, "bold"))
        for parts in lines:
            line(*parts)


def show_stacks(answer: Json) -> None:
    for job in answer["jobs"]:
        line((job["job"], "bold"), f" ({job['id']})")
        _show_sections(evidence_views.sections(job["evidence"]))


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
