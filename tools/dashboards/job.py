"""The dashboard for one job, across all its nodes. No graph has a line per rank, because there may be thousands."""

from panels import PART_COLOURS, Column, choice, dashboard, graph, row, stat, table
from queries import (
    RANGE,
    annotations,
    incident_table,
    job_names,
    ranks_by_state,
    select,
    slowdowns,
    stall_graph,
    time_by_part,
    with_node_name,
)

_SCOPE = 'job_key="$job"'


def _job_metric(name: str) -> str:
    return select(f"meshdog_{name}", _SCOPE)


def _spread(query: str, low: str, high: str) -> dict[str, str]:
    """Return queries for the maximum, median and minimum, keyed by their legends."""
    return {high: f"max({query})", "median": f"quantile(0.5, {query})", low: f"min({query})"}


def _job_gpu_metric(name: str) -> str:
    """Return a query for a GPU metric, limited to the GPUs that the job uses."""
    return f"meshdog_gpu_{name} and on (instance, uuid) {_job_metric('rank_gpu_info')}"


def _most_common(labels: str, query: str) -> str:
    return f"topk(1, sum by ({labels}) ({query}))"


_STATES = f"({_job_metric('rank_state')} == 1)"
_RAREST = f"bottomk(50, {_STATES} * on (state) group_left () count by (state) {_STATES})"
_PENDING = _job_metric("rank_collective_pending")
_INFO = f"count_over_time({_job_metric('job_info')}[$__range])"
_PEERS = {"suspected": _job_metric("job_peers_suspected"), "lost": _job_metric("job_peers_lost")}
_PARTS = f"sum by (part) ({time_by_part(_SCOPE)})"
_HOTTEST = (
    f"topk(5, max_over_time(meshdog_gpu_temperature_celsius{RANGE})"
    f" and on (instance, uuid) last_over_time({_job_metric('rank_gpu_info')}{RANGE}))"
)

JOB = dashboard(
    "job",
    "One job, across all its nodes and attempts.",
    [choice("job", "Job", job_names(), "job_name", "job_key")],
    annotations(_SCOPE),
    [
        stat(
            "State",
            "The state that most of the job's nodes report.",
            _most_common("state", f"{_job_metric('job_state')} == 1"),
            name="{{state}}",
        ),
        stat(
            "Owner",
            "The user, the scheduler's id for the job, and meshdog's mode.",
            _most_common("owner, scheduler_job, mode", _INFO),
            name="{{owner}} {{scheduler_job}} ({{mode}})",
        ),
        stat("Ranks alive", "Live ranks on the nodes that Prometheus scrapes.", f"sum({_job_metric('rank_up')})"),
        stat(
            "Ranks unwatched",
            "The world size, minus the most ranks that any one daemon knows of.",
            f"min({_job_metric('job_world_size')} - {_job_metric('job_ranks_seen')})",
            bad_from=1,
        ),
        stat("Step", "The highest step of any rank.", f"max({_job_metric('rank_step')})"),
        stat(
            "Since last beat",
            "Time since the last beat of any rank.",
            f"min({_job_metric('rank_beat_age_seconds')})",
            "s",
        ),
        stat(
            "Attempt began",
            "When the first process of the current attempt began.",
            f"min({_job_metric('job_attempt_start_timestamp_seconds')}) * 1000",
            "dateTimeFromNow",
        ),
        stat(
            "GPU time lost",
            "GPU time lost to stalls in the time range.",
            f"sum(increase({_job_metric('job_stall_gpu_seconds_total')}[$__range]))",
            "s",
        ),
        row("Progress"),
        graph(
            "Step",
            "The step of each rank's last beat. If the script has no beat(), it is meshdog's count since the launch.",
            _spread(_job_metric("rank_step"), "lowest", "highest"),
            "none",
            8,
        ),
        graph(
            "Step time",
            "In synchronous training one slow rank slows all ranks equally. The `straggler` warning names that rank.",
            _spread(_job_metric("rank_step_duration_seconds"), "fastest", "slowest"),
            "s",
            8,
        ),
        graph(
            "Time since last beat",
            "In a stall, all three lines rise. If one rank falls behind, only the longest rises.",
            _spread(_job_metric("rank_beat_age_seconds"), "shortest", "longest"),
            "s",
            8,
        ),
        row("Where the time went"),
        graph(
            "Time by part",
            "The job's wall time over all attempts, as in `meshdog report`. Steps that are lost move to `redone`.",
            {"{{part}}": _PARTS},
            "s",
            8,
            stack=PART_COLOURS,
        ),
        table(
            "Time so far",
            "The parts of the job's wall time. `stalled`, `restarting` and `redone` are what its failures cost.",
            ["part"],
            [Column("Time", _PARTS, "s"), Column("Share", f"{_PARTS} / scalar(sum({_PARTS}))", "percentunit")],
            width=8,
        ),
        graph(
            "Why steps are slow",
            "The share of training time that removing each cause would save. `meshdog report` says what to do.",
            {"{{cause}}": slowdowns(_SCOPE)},
            "percentunit",
            8,
        ),
        row("Saves"),
        graph(
            "Time since last save",
            "The age of the last good save that every rank confirmed. It is empty unless the job calls should_save().",
            {"age": f"min({_job_metric('job_last_save_age_seconds')})"},
            "s",
        ),
        graph(
            "Steps since last save",
            "The steps that would have to be repeated if the job failed now.",
            {"steps": f"max({_job_metric('job_steps_since_last_save')})"},
            "none",
        ),
        row("Ranks"),
        ranks_by_state(_SCOPE),
        table(
            "Ranks that stand out",
            "The 50 ranks in the rarest states. In a hang, the first row is the most likely culprit.",
            ["rank", "state", "node_name", "instance"],
            [Column("Ranks in this state", with_node_name(_RAREST))],
            rising=True,
        ),
        graph(
            "Collectives",
            "Ranks with a collective in progress. Stuck ranks have not enqueued or completed one for 10 s.",
            {
                "in progress": f"sum({_PENDING})",
                "stuck": f"sum({_PENDING} * ({_job_metric('rank_collective_age_seconds')} > bool 10))",
            },
            "none",
        ),
        stall_graph("meshdog_job", _SCOPE),
        row("Incidents"),
        incident_table(_SCOPE),
        graph(
            "Open warnings and attempts",
            "A warning is 1 while it is open. The attempt rises with each restart.",
            {
                "{{kind}}": f"max by (kind) ({_job_metric('job_warning')})",
                "attempt": f"max({_job_metric('job_attempt')})",
                "attempts, with requeues": f"max({_job_metric('job_attempts')})",
            },
            "none",
        ),
        graph(
            "Nodes",
            "Nodes that are scraped, the fewest that any daemon knows, and the most that any marks suspect or lost.",
            {
                "scraped": f"count({_job_metric('job_peers')})",
                "in the mesh": f"min({_job_metric('job_peers')}) + 1",
                **{name: f"max({query})" for name, query in _PEERS.items()},
            },
            "none",
        ),
        row("The job's GPUs"),
        graph(
            "Utilisation",
            "A GPU spins while it waits in NCCL, so in a hang the culprit's GPU is often the only idle one.",
            _spread(_job_gpu_metric("utilization_ratio"), "lowest", "highest"),
            "percentunit",
            8,
        ),
        graph(
            "Memory in use",
            "Memory used on each of the job's GPUs, by all processes.",
            _spread(_job_gpu_metric("memory_used_bytes"), "least", "most"),
            "bytes",
            8,
        ),
        graph(
            "Hottest GPUs",
            "The five GPUs that were hottest in the time range.",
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
