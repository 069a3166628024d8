"""GPUs, links and NCCL's report as lines of text."""

from collections.abc import Iterator
from typing import Any

from watchdog.core import fmt

Json = dict[str, Any]
_MAX_ROWS = 12


def gpu(found: Json) -> str:
    readings = found.get("readings", {})
    values = {name: each["value"] for name, each in readings.items() if each["state"] == "value"}
    parts = [f"{values['utilization_ratio']:.0%} busy"] if "utilization_ratio" in values else []
    if "memory_used_bytes" in values:
        parts.append(f"{fmt.size(values['memory_used_bytes'])} of {fmt.size(values['memory_total_bytes'])}")
    parts += [
        f"{values[n]:.0f} {unit}" for n, unit in (("temperature_celsius", "C"), ("power_watts", "W")) if n in values
    ]
    parts += [f"{values['ecc_uncorrected']:.0f} uncorrected ECC errors"] if values.get("ecc_uncorrected") else []
    parts += ["MIG"] if values.get("mig_enabled") else []
    parts += sorted({f"failed ({each.get('error')})" for each in readings.values() if each["state"] == "failed"})
    parts += ["stale"] if any(each["state"] == "stale" for each in readings.values()) else []
    age = fmt.duration(found.get("age_s", 0))
    return f"GPU {found['index']} ({found.get('uuid', 'unknown')}): {', '.join(parts)}; read {age} ago"


def fault(found: Json) -> str:
    return f"{found['text']}, {fmt.duration(found.get('age_s', 0))} ago" + " (over)" * (not found.get("open", True))


def node_summary(node: Json) -> str:
    ranks, gpus, links = node["ranks"], node["gpus"], node["links"]
    parts = [f"{sum(rank['alive'] for rank in ranks)} of {len(ranks)} ranks alive"]
    if seen := [rank["collectives"] for rank in ranks if rank["collectives"]]:
        latest = fmt.duration(min(each["changed_s"] for each in seen))
        parts.append(f"{sum(each['pending'] for each in seen)} in a collective, last change {latest} ago")
    if gpus:
        age = fmt.duration(max(each.get("age_s", 0) for each in gpus))
        parts.append(f"{sum(each['healthy'] for each in gpus)} of {len(gpus)} GPUs healthy, read {age} ago")
    if links:
        parts.append(f"{sum(link.get('state') == 'active' for link in links)} of {len(links)} links up")
    parts += [f"{each['name']} {each['state']}" for each in node["collectors"] if each["state"] in ("failed", "hung")]
    return f"{node['node']}: {'; '.join(parts)}"


def nodes(details: list[Json]) -> Iterator[str]:
    """Those with something wrong first."""
    ordered = sorted(details, key=lambda node: not node["concerns"] and all(rank["alive"] for rank in node["ranks"]))
    yield from map(node_summary, ordered[:_MAX_ROWS])
    if len(ordered) > _MAX_ROWS:
        yield f"and {len(ordered) - _MAX_ROWS} more nodes; --json has them"


def evidence(hardware: list[Json]) -> Iterator[str]:
    for node in hardware:
        yield f"{node['node']}:"
        yield from (f"  {fault(each)}" for each in node.get("concerns", ()))
        for each in node.get("gpus", ()):
            users = node.get("ranks", {}).get(each.get("uuid"))
            yield f"  {gpu(each)}" + (f"; used by rank {users}" if users else "")
        for link in node.get("links", ()):
            yield f"  link {link['name']}: {link.get('state', 'unknown')}, {link.get('rate_gbps', 0):g} Gb/s"
        yield from (f"  {each['name']} {each['state']}: {each.get('detail')}" for each in node.get("collectors", ()))


def nccl(report: Json) -> Iterator[str]:
    if "failure" in report:
        yield f"no report: {report['failure']}"
        return
    yield f"NCCL {report.get('version')}, {report.get('communicators', 0)} communicator(s)"
    for problem in report.get("problems", ()):
        where = f" in {problem['communicator']}" if "communicator" in problem else ""
        who = ", ".join(f"pid {pid} on {host}" for host, pid in problem.get("processes", ()))
        yield f"{problem['kind']}{where}: {problem['text']}" + f" ({who})" * bool(who)
    if "problems" not in report:
        yield "it saw no problem; it counts launches, not completions"
