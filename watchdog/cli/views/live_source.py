"""Where `status --watch` gets its overview: from the daemon, or else made out of an older daemon's status."""

import time
from collections import Counter
from typing import Any

from watchdog.cli import client
from watchdog.core import fmt
from watchdog.core.report import overview
from watchdog.core.states import RankStatus

Json = dict[str, Any]
_TOO_OLD = ("has no command", "HTTP status 404")


def read_overview(socket: str | None, host: str | None) -> Json:
    try:
        return client.fetch(host, "overview") if host else _ask_all(socket)
    except client.Failure as failure:
        if not any(sign in failure.message for sign in _TOO_OLD):
            raise
    incidents = client.fetch(host, "incidents") if host else client.ask(socket, "incidents")
    return from_status(client.read_status(socket, host), incidents)


def _ask_all(socket: str | None) -> Json:
    """The node's daemon and this user's sidecars, as one."""
    answers = list(client.ask_each(socket, "overview"))
    failures = [each for each in answers if isinstance(each, client.Failure)]
    too_old = [each for each in failures if _TOO_OLD[0] in each.message]
    found: list[Json] = [each for each in answers if not isinstance(each, client.Failure)]
    if too_old or not found:
        raise (too_old or failures)[0]
    jobs = {job["id"]: job for each in found for job in each["jobs"]}
    incidents = {incident["id"]: incident for each in found for incident in each["incidents"]}
    return found[0] | {"jobs": list(jobs.values()), "incidents": sorted(incidents.values(), key=lambda e: e["time"])}


def from_status(status: Json, incidents: list[Json]) -> Json:
    return {
        "node": status["node"],
        "time": time.time(),
        "jobs": [_job(job, incidents) for job in status["jobs"]],
        "troubles": status.get("troubles", []),
        "machine": {"gpus": [gpu | _values(gpu) for gpu in status.get("gpus", ())], "problems": _problems(status)},
        "incidents": incidents,
    }


def _values(gpu: Json) -> Json:
    return {name: each["value"] for name, each in gpu.get("readings", {}).items() if each["state"] == "value"}


def _problems(node: Json) -> list[str]:
    return [each["text"] for each in node.get("concerns", ())]


def _job(job: Json, incidents: list[Json]) -> Json:
    """Such a status names no suspect, but the incident of its verdict or its stall does."""
    details = job.get("node_details", [])
    kinds = dict.fromkeys(range(job["world_size"]), RankStatus.UNWATCHED)
    kinds |= {n: _status_of(alike["state"]) for alike in job["ranks"] for n in fmt.numbers_in(alike["ranks"])}
    kinds |= {rank["rank"]: _status_of(rank["state"]) for node in details for rank in node["ranks"]}
    verdicts = [each for each in incidents if each["id"] == job["id"]]
    stalls = [
        each for each in incidents if (each["job"], each["kind"], each["resolved"]) == (job["job"], "stall", None)
    ]
    stalled = any(each["kind"] == "stall" for each in job["warnings"])
    blame = (verdicts or stalls * stalled or [{}])[-1]
    culprits = [each["rank"] for each in blame.get("culprits", ())]
    marked = overview.pointed_at(culprits, blame.get("suspects", ()), job["world_size"])
    nodes = [_node(node, kinds, marked) for node in details]
    return job | {
        "marked": fmt.ranges(marked),
        "marked_as": "culprit" if verdicts and culprits else "suspect",
        "grid": overview.grid(kinds),
        "placement": [(node["node"], node["ranks"]) for node in nodes] or [(name, "") for name in job["nodes"]],
        "silent_nodes": len(job.get("silent_nodes", ())),
        "nodes": sorted(nodes, key=lambda node: (not node["marked"], not node["problems"]))[: overview.LISTED_NODES],
        "hardware": {name: sum(node[name] for node in nodes) for name in ("gpus", "gpus_healthy")},
    }


def _status_of(words: str) -> RankStatus:
    """Return a rank's status, which an older daemon gives only in words."""
    if words in list(RankStatus):
        return RankStatus(words)
    if words.startswith("in "):
        return RankStatus.PHASE if words.startswith("in phase ") else RankStatus.STOPPED
    return RankStatus.DONE if words in ("exited", "exited with status 0") else RankStatus.DEAD


def _node(node: Json, kinds: dict[int, RankStatus], marked: set[int]) -> Json:
    ranks = [rank["rank"] for rank in node["ranks"]]
    return {
        "node": node["node"],
        "ranks": fmt.ranges(ranks),
        "states": Counter(kinds[number].value for number in ranks),
        "marked": not marked.isdisjoint(ranks),
        "problems": _problems(node),
        "gpus": len(node["gpus"]),
        "gpus_healthy": sum(gpu["healthy"] for gpu in node["gpus"]),
    }
