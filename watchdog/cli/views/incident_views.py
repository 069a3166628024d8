"""`meshdog incidents`: its filters, and the nodes that are blamed again and again."""

import contextlib
import fnmatch
import math
import re
import time
from collections import Counter, defaultdict
from datetime import datetime
from typing import Any

from watchdog.cli.client import Failure
from watchdog.common.durations import parse_duration
from watchdog.core.verdicts import Trait, blamed_nodes, kinds_with

Json = dict[str, Any]
_NO_NODES_FAULT = kinds_with(Trait.NOT_THE_NODE)
_MAX_NODES = 10


def parse_time(flag: str, text: str) -> float:
    """A moment, or how long ago."""
    with contextlib.suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d", text := text.strip()):
            return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
        if text[-1:].isalpha() and math.isfinite(ago_s := parse_duration(text)):
            return time.time() - ago_s
    raise Failure(f"{flag}: {text!r} is not a time; write how long ago, as 90m or 7d, or a date, as 2025-03-01T14:00")


def _nodes(incident: Json) -> tuple[str, ...]:
    return blamed_nodes(incident["kind"], incident["node"], (culprit["node"] for culprit in incident["culprits"]))


def _matches(name: str, wanted: str) -> bool:
    return name == wanted or fnmatch.fnmatchcase(name, wanted)


def chosen(incidents: list[Json], job: str | None, node: str | None, since: float, until: float) -> list[Json]:
    return [
        each
        for each in incidents
        if since <= each["time"] <= until
        and (job is None or _matches(each["job"], job) or each.get("scheduler_job") == job)
        and (node is None or any(_matches(name, node) for name in _nodes(each)))
    ]


def blamed_repeatedly(incidents: list[Json]) -> list[Json]:
    """Those with faults of hardware first, then those that broke the most jobs: one job's bug proves little."""
    by_node = defaultdict(list)
    for each in incidents:
        if each["kind"] not in _NO_NODES_FAULT and each.get("severity") != "silent":
            for node in _nodes(each):
                by_node[node].append(each)
    found: list[Json] = [
        {
            "node": node,
            "incidents": len(its),
            "critical": sum(each.get("severity") == "critical" for each in its),
            "jobs": len({(each["uid"], each["job"]) for each in its if each["job"]}),
            "kinds": dict(Counter(each["kind"] for each in its).most_common()),
            "latest": max(its, key=lambda each: each["time"])["id"],
        }
        for node, its in by_node.items()
        if len(its) > 1
    ]
    return sorted(found, key=lambda each: (-each["critical"], -each["jobs"], -each["incidents"], each["node"]))


def show_blamed(nodes: list[Json], limit: int | None = _MAX_NODES) -> None:
    from watchdog.cli.views.text_views import line

    line(("Nodes blamed more than once", "bold") if nodes else "No node was blamed more than once.")
    for each in nodes[:limit]:
        kinds = ", ".join(f"{count} {kind}" for kind, count in each["kinds"].items())
        line("  ", (each["node"], "bold"), f": {kinds}; in {each['jobs']} job(s); latest {each['latest']}")
    if limit is not None and len(nodes) > limit:
        line(f"  and {len(nodes) - limit} more; --blamed lists them all")
