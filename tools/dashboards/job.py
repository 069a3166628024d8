"""One job on all its nodes. No graph has a line for each rank."""

from panels import Column, choice, dashboard, graph, row, stat, table
from queries import RANGE, annotations, incident_table, job_names, losses, ranks_by_state, select, with_node_name

_SCOPE = 'job_key="$job"'


def _its(name: str) -> str:
    return select(f"meshdog_{name}", _SCOPE)


def _spread(query: str, low: str, high: str) -> dict[str, str]:
    return {high: f"max({query})", "median": f"quantile(0.5, {query})", low: f"min({query})"}


def _of_its_gpus(name: str) -> str:
    return f"meshdog_gpu_{name} and on (instance, uuid) {_its('rank_gpu_info')}"


def _commonest(labels: str, query: str) -> str:
    return f"topk(1, sum by ({labels}) ({query}))"


_STATES = f"({_its('rank_state')} == 1)"
_RAREST = f"bottomk(50, {_STATES} * on (state) group_left () count by (state) {_STATES})"
_INFO = f"count_over_time({_its('job_info')}[$__range])"
_PEERS = {"suspected": _its("job_peers_suspected"), "lost": _its("job_peers_lost")}
_HOTTEST = (
    f"topk(5, max_over_time(meshdog_gpu_temperature_celsius{RANGE})"
    f" and on (instance, uuid) last_over_time({_its('rank_gpu_info')}{RANGE}))"
)

JOB = dashboard(
    "job",
    "One job, across all its nodes and attempts.",
    [choice("job", "Job", job_names(), "job_name", "job_key")],
    annotations(_SCOPE),
    [
        stat(
            "State", "As most of its nodes see it.", _commonest("state", f"{_its('job_state')} == 1"), name="{{state}}"
        ),
        stat(
            "Owner",
            "The user, the scheduler's id for the job, and meshdog's mode.",
            _commonest("owner, scheduler_job, mode", _INFO),
            name="{{owner}} {{scheduler_job}} ({{mode}})",
        ),
        stat("Ranks alive", "On the nodes that are scraped.", f"sum({_its('rank_up')})"),
        stat(
            "Ranks unwatched",
            "Those that the best-informed daemon does not know of.",
            f"min({_its('job_world_size')} - {_its('job_ranks_seen')})",
            bad_from=1,
        ),
        stat("Step", "The furthest rank's.", f"max({_its('rank_step')})"),
        stat("Since a beat", "Of any rank.", f"min({_its('rank_beat_age_seconds')})", "s"),
        stat(
            "Attempt began",
            "When the first process of the current attempt began.",
            f"min({_its('job_attempt_start_timestamp_seconds')}) * 1000",
            "dateTimeFromNow",
        ),
        stat(
            "GPU time lost",
            "To stalls, in the time range.",
            f"sum(increase({_its('job_stall_gpu_seconds_total')}[$__range]))",
            "s",
        ),
        row("Progress"),
        graph(
            "Step", "The label of each rank's last beat.", _spread(_its("rank_step"), "lowest", "highest"), "none", 8
        ),
        graph(
            "Step time",
            "In synchronous training a straggler slows all ranks alike; its warning names it.",
            _spread(_its("rank_step_duration_seconds"), "fastest", "slowest"),
            "s",
            8,
        ),
        graph(
            "Time since a beat",
            "All rise together in a stall, and the longest alone when one rank is left behind.",
            _spread(_its("rank_beat_age_seconds"), "shortest", "longest"),
            "s",
            8,
        ),
        row("Ranks"),
        ranks_by_state(_SCOPE),
        table(
            "Ranks that stand out",
            "The 50 ranks in the rarest states. In a hang, the first is the likeliest culprit.",
            ["rank", "state", "node_name", "instance"],
            [Column("Ranks in this state", with_node_name(_RAREST))],
            rising=True,
        ),
        graph(
            "Collectives",
            "Ranks with a collective under way, and those in one that has not moved for 10 s.",
            {
                "under way": f"sum({_its('rank_collective_pending')})",
                "stuck": f"sum({_its('rank_collective_pending')} * ({_its('rank_collective_age_seconds')} > bool 10))",
            },
            "none",
        ),
        losses("meshdog_job", _SCOPE),
        row("Incidents"),
        incident_table(_SCOPE),
        graph(
            "Open warnings and attempts",
            "A warning is 1 while it is open. The attempt rises with each restart.",
            {"{{kind}}": f"max by (kind) ({_its('job_warning')})", "attempt": f"max({_its('job_attempt')})"},
            "none",
        ),
        graph(
            "Nodes",
            "Those that Prometheus scrapes, those that the worst-informed daemon knows, and those that any doubts.",
            {
                "scraped": f"count({_its('job_peers')})",
                "in the mesh": f"min({_its('job_peers')}) + 1",
                **{name: f"max({query})" for name, query in _PEERS.items()},
            },
            "none",
        ),
        row("Its GPUs"),
        graph(
            "Utilisation",
            "NCCL's waiters spin, so in a hang the culprit's GPU is often the only idle one.",
            _spread(_of_its_gpus("utilization_ratio"), "lowest", "highest"),
            "percentunit",
            8,
        ),
        graph(
            "Memory in use",
            "By all the processes on each of its GPUs.",
            _spread(_of_its_gpus("memory_used_bytes"), "least", "most"),
            "bytes",
            8,
        ),
        graph(
            "Hottest GPUs",
            "The five that were hottest in the time range.",
            {
                "{{node_name}} GPU {{gpu}}": with_node_name(
                    f"meshdog_gpu_temperature_celsius and on (instance, uuid) {_HOTTEST}"
                )
            },
            "celsius",
            8,
        ),
    ],
)
