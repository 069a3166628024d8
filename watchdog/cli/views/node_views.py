"""Shows the suspect nodes of `meshdog nodes`, as JSON and as text."""

import time

from watchdog.cli.views import Json
from watchdog.cli.views.text_views import line
from watchdog.core import fmt
from watchdog.core.incident import Incident
from watchdog.core.retries.node_evidence import Reason
from watchdog.core.retries.suspects import MAX_SCORE, Suspect, is_host_name

_MAX_LINES = 5
_REASONS = {
    Reason.HARDWARE: "its hardware or driver failed",
    Reason.REPEAT: "a job failed there repeatedly",
    Reason.FOLLOWS: "unexplained failures follow it",
    Reason.LOST: "a job lost it",
}


def as_json(suspect: Suspect) -> Json:
    evidence = [
        {
            "id": item.incident.id,
            "time": item.incident.time,
            "kind": item.incident.kind,
            "job": item.incident.job,
            "headline": _headline(item.incident),
            "reason": item.reason.value,
            "expires": item.expires,
        }
        for item in suspect.evidence
    ]
    fields = {"node": suspect.node, "score": suspect.score, "expires": suspect.expires, "excluded": suspect.excluded}
    return fields | {"evidence": evidence}


def _headline(incident: Incident) -> str:
    return incident.headline or incident.summary


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def show_suspects(suspects: list[Suspect]) -> None:
    if not suspects:
        line("No node is a suspect.")
        return
    for suspect in suspects:
        reasons = {item.reason for item in suspect.evidence}
        why = ", and ".join(text for reason, text in _REASONS.items() if reason in reasons)
        line((suspect.node, "bold"), f": {why}; score {suspect.score} of {MAX_SCORE}, until {_when(suspect.expires)}")
        if earlier := suspect.evidence[:-_MAX_LINES]:
            line(f"  {fmt.count(len(earlier), 'earlier incident')}; --json lists them all")
        for incident in (item.incident for item in suspect.evidence[-_MAX_LINES:]):
            job = f"{incident.job}: " if incident.job else ""
            line(f"  {incident.id}  {_when(incident.time)}  {incident.kind}  {job}{_headline(incident)}")
        if not suspect.excluded:
            why = "too many nodes are suspects" if is_host_name(suspect.node) else "this is not a plain host name"
            line(f"  Not in --exclude, because {why}.")
    line()
    line("To avoid them: sbatch --exclude=$(meshdog nodes --exclude) ...")
    line("After a repair: meshdog nodes --forgive NODE")
