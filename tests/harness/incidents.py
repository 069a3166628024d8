"""Incidents that blame nodes, as daemons store them. An `age` is in hours."""

import itertools
import time

import msgspec

from watchdog.core.failures import Failure, Next, NextStep
from watchdog.core.incident import Incident
from watchdog.core.verdicts import Culprit

HOUR = 3600
NOW = time.time()
_numbers = itertools.count(1)


def verdict(node, rank=1, *, age=1, signature="", node_count=4, **fields):
    """A crash that nothing explains, unless `fields` say otherwise."""
    usual = {
        "format": 1,
        "id": f"{next(_numbers):010x}",
        "job": "train",
        "kind": "crash",
        "action": "killed",
        "culprits": (Culprit(rank, node),),
        "summary": f"it failed on {node}",
        "headline": f"it failed on {node}",
        "time": NOW - age * HOUR,
        "node": "head",
        "world_size": node_count,
        "severity": "info",
        "failure": Failure(signature, node_count=node_count),
        "next_step": NextStep(Next.EXIT),
    }
    by = {"node": fields.pop("by")} if "by" in fields else {}
    return Incident(**usual | by | fields)


def _replacing(*nodes):
    return {"fault_of": "node", "next_step": NextStep(Next.REPLACE_NODE, exclude=nodes)}


def gpu_fault(node, **fields):
    return verdict(node, **{"kind": "gpu_fault", "severity": "critical"} | _replacing(node) | fields)


def gpu_warning(node, **fields):
    usual = {"kind": "gpu_warning", "action": "warned", "severity": "critical", "fault_of": "node", "job": ""}
    return verdict(node, **usual | {"by": node, "culprits": ()} | fields)


def repeat(node, **fields):
    """A crash that happened on one node again, so that the job asked for another."""
    return verdict(node, **{"signature": "segfault"} | _replacing(node) | fields)


def lost(*nodes, **fields):
    culprits = tuple(Culprit(rank, node) for rank, node in enumerate(nodes))
    usual = {"kind": "node_lost", "severity": "critical", "culprits": culprits}
    return verdict(nodes[0], **usual | _replacing(*nodes) | fields)


def as_released(incident):
    """The incident as it is read from a release that had no `fault_of`."""
    fields = msgspec.to_builtins(incident)
    del fields["fault_of"], fields["failure"], fields["next_step"]
    return msgspec.convert(fields, Incident)
