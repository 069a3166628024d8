"""Formats GPUs, links and NCCL's report as lines of text."""

from collections.abc import Iterator

from watchdog.cli.views import Json
from watchdog.core import fmt

_MAX_ROWS = 12
_UNITS = {"temperature_celsius": "C", "power_watts": "W"}


def gpu_text(gpu: Json) -> str:
    readings = gpu.get("readings", {}).values()
    values, parts = gpu_values(gpu), []
    if "utilization_ratio" in values:
        parts.append(f"{values['utilization_ratio']:.0%} busy")
    if "memory_used_bytes" in values:
        parts.append(f"{fmt.size(values['memory_used_bytes'])} of {fmt.size(values['memory_total_bytes'])}")
    parts += [f"{values[name]:.0f} {unit}" for name, unit in _UNITS.items() if name in values]
    parts += [f"{values['ecc_uncorrected']:.0f} uncorrected ECC errors"] if values.get("ecc_uncorrected") else []
    parts += ["MIG"] if values.get("mig_enabled") else []
    parts += sorted({f"failed ({reading.get('error')})" for reading in readings if reading["state"] == "failed"})
    parts += ["stale"] if any(reading["state"] == "stale" for reading in readings) else []
    age = fmt.duration(gpu.get("age_s", 0))
    return f"GPU {gpu['index']} ({gpu.get('uuid', 'unknown')}): {', '.join(parts)}; read {age} ago"


def gpu_values(gpu: Json) -> Json:
    """Return a GPU's readings by name, leaving out those that have no current value."""
    return {name: reading["value"] for name, reading in gpu.get("readings", {}).items() if reading["state"] == "value"}


def fault_text(fault: Json) -> str:
    text = f"{fault['text']}, {fmt.duration(fault.get('age_s', 0))} ago"
    return text if fault.get("open", True) else f"{text} (cleared)"


def _node_summary(node: Json) -> str:
    ranks, gpus, links = node["ranks"], node["gpus"], node["links"]
    parts = [f"{sum(rank['alive'] for rank in ranks)} of {len(ranks)} ranks alive"]
    if counters := [rank["collectives"] for rank in ranks if rank["collectives"]]:
        latest = fmt.duration(min(counter["changed_s"] for counter in counters))
        parts.append(f"{sum(counter['pending'] for counter in counters)} in a collective, last change {latest} ago")
    if gpus:
        age = fmt.duration(max(gpu.get("age_s", 0) for gpu in gpus))
        parts.append(f"{sum(gpu['healthy'] for gpu in gpus)} of {len(gpus)} GPUs healthy, read {age} ago")
    if links:
        parts.append(f"{sum(link.get('state') == 'active' for link in links)} of {len(links)} links up")
    parts += [f"{collector['name']} {collector['state']}" for collector in failing_collectors(node)]
    return f"{node['node']}: {'; '.join(parts)}"


def failing_collectors(node: Json) -> list[Json]:
    return [collector for collector in node.get("collectors", ()) if collector["state"] in ("failed", "hung")]


def node_lines(details: list[Json]) -> Iterator[str]:
    """Yield a line for each node of a job, first those with a hardware fault or a rank that has exited."""
    ordered = sorted(details, key=lambda node: not node["concerns"] and all(rank["alive"] for rank in node["ranks"]))
    yield from map(_node_summary, ordered[:_MAX_ROWS])
    if len(ordered) > _MAX_ROWS:
        yield f"and {len(ordered) - _MAX_ROWS} more nodes; --json lists them all"


def evidence_lines(hardware: list[Json]) -> Iterator[str]:
    """Yield the lines that `meshdog explain` prints about each node's hardware."""
    for node in hardware:
        yield f"{node['node']}:"
        yield from (f"  {fault_text(fault)}" for fault in node.get("concerns", ()))
        for gpu in node.get("gpus", ()):
            users = node.get("ranks", {}).get(gpu.get("uuid"))
            yield f"  {gpu_text(gpu)}" + (f"; used by rank {users}" if users else "")
        for link in node.get("links", ()):
            yield f"  link {link['name']}: {link.get('state', 'unknown')}, {link.get('rate_gbps', 0):g} Gb/s"
        for collector in node.get("collectors", ()):
            yield f"  {collector['name']} {collector['state']}: {collector.get('detail')}"


def nccl_lines(report: Json) -> Iterator[str]:
    if "failure" in report:
        yield f"no report: {report['failure']}"
        return
    yield f"NCCL {report.get('version')}, {fmt.count(report.get('communicators', 0), 'communicator')}"
    for problem in report.get("problems", ()):
        where = f" in {problem['communicator']}" if "communicator" in problem else ""
        who = ", ".join(f"pid {pid} on {host}" for host, pid in problem.get("processes", ()))
        yield f"{problem['kind']}{where}: {problem['text']}" + (f" ({who})" if who else "")
    if "problems" not in report:
        yield "NCCL saw no problem, but it counts only the collectives that started, not those that finished"
