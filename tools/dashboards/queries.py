"""PromQL, and the panels, that more than one dashboard has."""

from panels import Column, Json, annotation, graph, table

# The whole time range, seen alike from every step of a graph.
RANGE = "[$__range] @ ${__to:date:seconds}"
VERDICTS, WARNINGS = 'action!="warned"', 'action="warned"'
LINK_ERRORS = (
    'event=~"link_downed|link_error_recovery|symbol_error|port_rcv_.*|port_xmit_discards|.*_errors|local_ack_.*"'
)


def select(metric: str, *matchers: str) -> str:
    return metric + (f"{{{', '.join(filter(None, matchers))}}}" if any(matchers) else "")


def incidents(*matchers: str) -> str:
    """One series for each, although every node of its job has it. The value is when the first of them saw it."""
    return f"bottomk by (id) (1, min_over_time({select('meshdog_incident_timestamp_seconds', *matchers)}{RANGE}))"


def latest_incidents(*matchers: str) -> str:
    return f"topk(200, {incidents(*matchers)}) * 1000"


def job_names(*matchers: str) -> str:
    """A job with no name goes by its rendezvous, which nodes spell their own ways. This takes the commonest."""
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
        annotation("Warnings", "orange", latest_incidents(scope, WARNINGS)),
    ]


def incident_table(scope: str = "") -> Json:
    return table(
        "Incidents",
        "The latest 200 verdicts and warnings in the time range, each once. Run `meshdog explain ID` on that instance.",
        ["job_name", "job_key", "kind", "action", "severity", "culprit", "id", "instance"],
        [Column("When", latest_incidents(scope), "dateTimeAsIso")],
        width=24,
    )


def ranks_by_state(scope: str = "") -> Json:
    return graph(
        "Ranks by state",
        "In a hang, most ranks wait and the culprit is idle or held.",
        {"{{state}}": f"sum by (state) ({select('meshdog_job_local_ranks', scope)})"},
        "none",
        states=True,
    )


def losses(prefix: str, scope: str = "") -> Json:
    def lost(what: str) -> str:
        return f"sum(rate({select(f'{prefix}_stall_{what}_seconds_total', scope)}[$__rate_interval]))"

    return graph(
        "GPUs lost to stalls",
        "Seconds lost each second. A stall's past is booked when it is recognised, so it begins with a spike.",
        {"GPUs": lost("gpu"), "ranks": lost("rank")},
        "none",
    )


def deliveries(scope: str = "") -> list[Json]:
    def rise(metric: str) -> str:
        return f"increase({select(metric, scope)}[$__rate_interval])"

    return [
        graph(
            "Alerts",
            "What became of alerts to webhooks and commands. `by_peer` ones were sent by another node.",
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
