"""One node: its ranks, GPUs, links and daemon."""

from panels import Column, Json, choice, dashboard, graph, row, stat, table
from queries import LINK_ERRORS, RANGE, annotations, deliveries, incident_table, losses, select

_SCOPE = 'instance="$node"'
_DAEMON = f'job="meshdog", {_SCOPE}'


def _its(name: str, *matchers: str) -> str:
    return select(f"meshdog_{name}", _SCOPE, *matchers)


def _each_gpu(title: str, description: str, name: str, unit: str) -> Json:
    return graph(title, description, {"GPU {{gpu}}": _its(f"gpu_{name}")}, unit, 6)


def _gpu_column(title: str, name: str) -> Column:
    return Column(title, f"max by (gpu, uuid) ({_its(f'gpu_{name}')})")


def _rank_column(title: str, name: str, unit: str) -> Column:
    return Column(title, f"max by (job_key, rank) ({_its(f'rank_{name}')})", unit)


_AGE_AND_STATE = (
    f"max by (job_name, job_key, rank, state) (({_its('rank_state')} == 1)"
    f" * ignoring (state) group_left () {_its('rank_beat_age_seconds')})"
)
_HEALTH_AND_MODEL = (
    f"max by (gpu, uuid, model) ({_its('gpu_info')} * on (gpu, uuid) group_left () {_its('gpu_healthy')})"
)

NODE = dashboard(
    "node",
    "One node: its ranks, GPUs, links and daemon.",
    [choice("node", "Node", f"last_over_time(meshdog_node_info{RANGE})", "node_name", "instance")],
    annotations(_SCOPE),
    [
        stat("Daemon down", "1 if it did not answer the last scrape.", f"1 - up{{{_DAEMON}}}", bad_from=1),
        stat("Version", "Of meshdog.", _its("node_info"), name="{{version}}"),
        stat("Started", "The daemon.", f"process_start_time_seconds{{{_DAEMON}}} * 1000", "dateTimeFromNow"),
        stat("Jobs", "Those that have just ended count too.", _its("jobs")),
        stat("GPUs unhealthy", "With an open warning or fault.", f"sum(1 - {_its('gpu_healthy')})", bad_from=1),
        stat("Reload failed", "1 while it runs on older settings.", f"1 - {_its('config_reload_success')}", bad_from=1),
        stat("Incidents unsaved", "In memory only: look at the disk.", _its("incidents_unsaved"), bad_from=1),
        stat(
            "GPU time lost",
            "To stalls, in the time range.",
            f"increase({_its('stall_gpu_seconds_total')}[$__range])",
            "s",
        ),
        row("Ranks"),
        table(
            "Ranks",
            "Those on this node. Click a key for the whole job.",
            ["job_name", "job_key", "rank", "state"],
            [
                Column("Since a beat", _AGE_AND_STATE, "s"),
                _rank_column("Step", "step", "none"),
                _rank_column("Step time", "step_duration_seconds", "s"),
            ],
        ),
        losses("meshdog", _SCOPE),
        incident_table(_SCOPE),
        row("GPUs"),
        table(
            "GPUs",
            "Errors count from when the driver was loaded.",
            ["gpu", "model", "uuid"],
            [
                Column("Healthy", _HEALTH_AND_MODEL),
                _gpu_column("Watched", "watched"),
                _gpu_column("Throttled", "throttled"),
                _gpu_column("ECC corrected", "ecc_corrected_total"),
                _gpu_column("ECC uncorrected", "ecc_uncorrected_total"),
                _gpu_column("Remap pending", "remap_pending"),
                _gpu_column("NVLinks up", "nvlinks_active"),
                _gpu_column("NVLink errors", "nvlink_errors_total"),
                _gpu_column("PCIe replays", "pcie_replays_total"),
            ],
            width=24,
            rising=True,
        ),
        _each_gpu("Utilisation", "The share of the time in which a kernel ran.", "utilization_ratio", "percentunit"),
        _each_gpu("Memory in use", "By all its processes.", "memory_used_bytes", "bytes"),
        _each_gpu("Temperature", "Of the die.", "temperature_celsius", "celsius"),
        _each_gpu("Power", "What it draws.", "power_watts", "watt"),
        row("Links"),
        graph(
            "Link speed",
            "Of InfiniBand and RoCE ports; 0 while one is down.",
            {"{{link}}": f"8 * {_its('link_rate_bytes_per_second')} * {_its('link_up')}"},
            "bps",
        ),
        graph(
            "Link errors",
            "Congestion is left out.",
            {"{{link}}": f"sum by (link) (rate({_its('link_events_total', LINK_ERRORS)}[$__rate_interval]))"},
            "cps",
        ),
        row("Daemon"),
        graph(
            "Ticks",
            "Passes of the loop that judges: nearly 10 a second, fewer under load, none if it is broken.",
            {"ticks": f"rate({_its('ticks_total')}[$__rate_interval])"},
            "cps",
            8,
        ),
        graph(
            "CPU",
            "The daemon's share of one core.",
            {"CPU": f"rate(process_cpu_seconds_total{{{_DAEMON}}}[$__rate_interval])"},
            "percentunit",
            8,
        ),
        graph("Memory", "The daemon's.", {"resident": f"process_resident_memory_bytes{{{_DAEMON}}}"}, "bytes", 8),
        graph(
            "Collectors failing",
            "1 while one has failed or hangs. `meshdog status --json` says why.",
            {"{{collector}}": f"1 - {_its('collector_success')}"},
            "none",
        ),
        graph(
            "Collectors' time", "Of each one's last run.", {"{{collector}}": _its("collector_duration_seconds")}, "s"
        ),
        *deliveries(_SCOPE),
    ],
)
