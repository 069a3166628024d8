"""Queries and panels that several dashboards share."""

from panels import STATE_COLOURS, Column, Json, annotation, graph, table

# Selects the dashboard's whole time range. The `@` makes it the same range at every step of a graph.
RANGE = "[$__range] @ ${__to:date:seconds}"
VERDICTS, WARNINGS = 'action!="warned", kind!="preempted"', 'action="warned"'
PREEMPTIONS = 'kind="preempted"'  # They are no failures, so they are neither counted nor coloured as other verdicts.
LINK_ERRORS = (
    'event=~"link_downed|link_error_recovery|symbol_error|port_rcv_.*|port_xmit_discards|.*_errors|local_ack_.*"'
)


def select(metric: str, *matchers: str) -> str:
    """Return a PromQL selector for the metric, skipping empty matchers."""
    return metric + (f"{{{', '.join(filter(None, matchers))}}}" if any(matchers) else "")


def incidents(*matchers: str) -> str:
    """Return a query with one series per incident, although every node of the job exports it.

    The value is the earliest time at which any node recorded the incident.
    """
    return f"bottomk by (id) (1, min_over_time({select('meshdog_incident_timestamp_seconds', *matchers)}{RANGE}))"


def latest_incidents(*matchers: str) -> str:
    """Return a query for the latest 200 incidents, with their times in milliseconds as Grafana expects."""
    return f"topk(200, {incidents(*matchers)}) * 1000"


def job_names(*matchers: str) -> str:
    """Return a query with the value 1 for each job, labelled with the name that most of its nodes use.

    Nodes may differ in a job's first seconds, and an earlier release names a job after its rendezvous address.
    """
    known = f"last_over_time({select('meshdog_job_info', *matchers)}{RANGE})"
    return f"topk by (job_key) (1, count by (job_key, job_name) ({known})) ^ 0"


def with_job_name(query: str) -> str:
    return f"({query}) * on (job_key) group_left (job_name) ({job_names()})"


def with_node_name(query: str) -> str:
    names = f"topk by (instance) (1, last_over_time(meshdog_node_info{RANGE}))"
    return f"({query}) * on (instance) group_left (node_name) {names}"


def annotations(scope: str = "") -> list[Json]:
    return [
        annotation("Verdicts", "red", latest_incidents(scope, VERDICTS)),
        annotation("Preemptions", "blue", latest_incidents(scope, PREEMPTIONS)),
        annotation("Warnings", "orange", latest_incidents(scope, WARNINGS)),
    ]


def incident_table(scope: str = "") -> Json:
    return table(
        "Incidents",
        "The latest 200 verdicts and warnings in the time range. Run `meshdog explain ID` on the listed instance.",
        ["job_name", "job_key", "kind", "action", "severity", "culprit", "id", "instance"],
        [Column("When", latest_incidents(scope), "dateTimeAsIso")],
        width=24,
    )


def time_by_part(scope: str = "") -> str:
    """Return a query for each job's seconds by part, all from the node that has seen most of the job."""
    parts = select("meshdog_job_time_seconds", scope)
    longest = f"topk by (job_key) (1, sum by (job_key, instance) ({parts}))"
    return f"sum by (job_key, part) ({parts} and on (job_key, instance) {longest})"


def slowdowns(scope: str = "") -> str:
    """Return a query for the share of each job's training time that each cause of slow steps takes."""
    return f"max by (job_key, cause) ({select('meshdog_job_slowdown_ratio', scope)})"


def ranks_by_state(scope: str = "") -> Json:
    return graph(
        "Ranks by state",
        "In a hang, most ranks wait and the culprit is idle or held (stopped, or in a debugger).",
        {"{{state}}": f"sum by (state) ({select('meshdog_job_local_ranks', scope)})"},
        "none",
        stack=STATE_COLOURS,
    )


def stall_graph(prefix: str, scope: str = "") -> Json:
    """Return the graph of time lost to stalls. `prefix` is "meshdog" for nodes, or "meshdog_job" for a job."""

    def lost(what: str) -> str:
        return f"sum(rate({select(f'{prefix}_stall_{what}_seconds_total', scope)}[$__rate_interval]))"

    return graph(
        "GPUs lost to stalls",
        "Seconds lost per second. Once a stall is recognised, it is counted from its start, so it begins with a spike.",
        {"GPUs": lost("gpu"), "ranks": lost("rank")},
        "none",
    )


def deliveries(scope: str = "") -> list[Json]:
    """Return the graphs of alert delivery."""

    def rise(metric: str) -> str:
        return f"increase({select(metric, scope)}[$__rate_interval])"

    return [
        graph(
            "Alerts",
            "Alerts to webhooks and commands, by outcome. `by_peer` means that another node sent the alert.",
            {
                "{{target}} {{outcome}}": f"sum by (target, outcome) ({rise('meshdog_alerts_total')})",
                "{{target}} retries": f"sum by (target) ({rise('meshdog_alert_retries_total')})",
                "{{target}} pending": f"sum by (target) ({select('meshdog_alerts_pending', scope)})",
            },
            "none",
        ),
        graph(
            "Alert delay",
            "The age of the oldest alert that has failed and is being retried.",
            {"{{target}}": f"max by (target) ({select('meshdog_alert_delay_seconds', scope)})"},
            "s",
        ),
    ]
