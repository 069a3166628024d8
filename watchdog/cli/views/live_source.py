"""Gets the overview for `status --watch`. For a daemon that is too old to have one, builds it from the status."""

import time
from collections import Counter

from watchdog.cli import client
from watchdog.cli.views import Json
from watchdog.cli.views.hardware_views import gpu_values
from watchdog.cli.views.text_views import outcome_text
from watchdog.core import fmt
from watchdog.core.report import overview
from watchdog.core.states import RankStatus
from watchdog.core.verdicts import Kind

_TOO_OLD = ("has no command", "HTTP status 404")  # Parts of the errors from a daemon that has no overview.


def read_overview(socket: str | None, host: str | None) -> Json:
    try:
        return client.fetch(host, "overview") if host else _merged_overview(socket)
    except client.Failure as failure:
        if not any(sign in failure.message for sign in _TOO_OLD):
            raise
    incidents = client.fetch(host, "incidents") if host else client.ask(socket, "incidents")
    return from_status(client.read_status(socket, host), incidents)


def _merged_overview(socket: str | None) -> Json:
    """Return the overviews of the node's daemon and this user's sidecars, merged into one."""
    answers = list(client.ask_daemons(socket, "overview"))
    for answer in answers:
        if isinstance(answer, client.Failure) and _TOO_OLD[0] in answer.message:
            raise answer
    incidents = [item for answer in answers if not isinstance(answer, client.Failure) for item in answer["incidents"]]
    return client.merge_jobs(answers) | {"incidents": client.merge_incidents(incidents)}


def from_status(status: Json, incidents: list[Json]) -> Json:
    """Build an overview from an older daemon's status and incidents."""
    return {
        "node": status["node"],
        "time": time.time(),
        "jobs": [_job(job, incidents) for job in status["jobs"]],
        "troubles": status.get("troubles", []),
        "machine": {"gpus": [gpu | gpu_values(gpu) for gpu in status.get("gpus", ())], "problems": _problems(status)},
        "incidents": incidents,
    }


def _problems(node: Json) -> list[str]:
    return [fault["text"] for fault in node.get("concerns", ())]


def _job(job: Json, incidents: list[Json]) -> Json:
    """Build a job's entry. An older status names no suspect, so take that from the job's verdict or stall warning."""
    details = job.get("node_details", [])
    statuses = dict.fromkeys(range(job["world_size"]), RankStatus.UNWATCHED)
    statuses |= {n: _status_of(row["state"]) for row in job["ranks"] for n in fmt.numbers_in(row["ranks"])}
    statuses |= {rank["rank"]: _status_of(rank["state"]) for node in details for rank in node["ranks"]}
    verdicts = [incident for incident in incidents if incident["id"] == job["id"]]
    unresolved = [incident for incident in incidents if incident["job"] == job["job"] and not outcome_text(incident)]
    stalled = any(warning["kind"] == Kind.STALL.value for warning in job["warnings"])
    stalls = [incident for incident in unresolved if stalled and incident["kind"] == Kind.STALL.value]
    blame = (verdicts or stalls or [{}])[-1]
    culprits = [culprit["rank"] for culprit in blame.get("culprits", ())]
    marked = overview.marked_ranks(culprits, blame.get("suspects", ()), job["world_size"])
    nodes = [_node(node, statuses, marked) for node in details]
    return job | {
        "marked": fmt.ranges(marked),
        "marked_as": "culprit" if verdicts and culprits else "suspect",
        "grid": overview.grid(statuses),
        "placement": [(node["node"], node["ranks"]) for node in nodes] or [(name, "") for name in job["nodes"]],
        "silent_nodes": len(job.get("silent_nodes", ())),
        "nodes": sorted(nodes, key=lambda node: (not node["marked"], not node["problems"]))[: overview.LISTED_NODES],
        "hardware": {name: sum(node[name] for node in nodes) for name in ("gpus", "gpus_healthy")},
    }


def _status_of(text: str) -> RankStatus:
    """Parse a rank's status from an older daemon's description, such as "in phase save" or "in a debugger"."""
    if text in list(RankStatus):
        return RankStatus(text)
    if text.startswith("in "):
        return RankStatus.PHASE if text.startswith("in phase ") else RankStatus.STOPPED
    return RankStatus.DONE if text in ("exited", "exited with status 0") else RankStatus.DEAD


def _node(node: Json, statuses: dict[int, RankStatus], marked: set[int]) -> Json:
    ranks = [rank["rank"] for rank in node["ranks"]]
    return {
        "node": node["node"],
        "ranks": fmt.ranges(ranks),
        "states": Counter(statuses[number].value for number in ranks),
        "marked": not marked.isdisjoint(ranks),
        "problems": _problems(node),
        "gpus": len(node["gpus"]),
        "gpus_healthy": sum(gpu["healthy"] for gpu in node["gpus"]),
    }
