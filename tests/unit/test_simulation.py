"""The production core in the seeded simulator."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from simulator import machines, seeds
from simulator.scale import Cluster
from simulator.totals import Totals
from simulator.world import simulation

from watchdog.core.mesh.agreement import Agreement
from watchdog.core.mesh.directives import PAUSE
from watchdog.core.processes import kill_plan, rank_assignment
from watchdog.core.samples import Activity, Error, Exit, NodeStatus
from watchdog.core.verdicts import Finding, Kind
from watchdog.daemon.control import job_controller
from watchdog.daemon.control.judge_loop import JudgeLoop
from watchdog.daemon.job import roll_call
from watchdog.daemon.saves.job_saves import JobSaves

pytestmark = pytest.mark.slow


def simulate(*arguments, **env):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | env
    return subprocess.run([sys.executable, "-m", "simulator", *arguments], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("first", [0, 100, 200])
def test_no_seed_breaks_a_rule(first):
    done = simulate("--first", str(first), "--seeds", "100")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Seeds {first} to {first + 99}: 100 passed, 0 unsafe, " in done.stdout


@pytest.mark.parametrize("kind", seeds.KINDS)
def test_a_seed_gives_the_same_events_in_another_process(kind):
    seed = next(seed for seed in range(1000) if seeds.kind_of(seed) == kind)
    done = simulate("--seed", str(seed), PYTHONHASHSEED="1")
    assert done.stdout.startswith(f"   0.00  {kind}: ")
    assert done.stdout == "\n".join([*seeds.run(seed, kind).log, ""])


def test_a_seed_counts_under_the_worst_rule_that_it_breaks():
    totals = Totals(first=7)
    for violations in (["blame: a", "safety: b"], ["blame: a", "liveness: c"], ["liveness: c"], ["error: d"], []):
        totals.add(seeds.Result(0, "mesh", violations, Counter(), [], 0.5))
    expected = "1 passed, 1 unsafe, 1 raised an error, 2 failed only liveness, 0 failed only blame"
    assert totals.summary() == f"Seeds 7 to 11: {expected}. 0.500 s of CPU a seed"


def test_an_error_that_a_daemon_only_logs_fails_the_seed():
    with mock.patch.object(JobSaves, "tick", lambda *_: 1 / 0):
        assert seeds.run(0, "mesh").violations == ["error: ZeroDivisionError division by zero"]


def prefer_the_child(process, rivals, has_live_ancestor):
    return rank_assignment.Choice(True, displaces=process.ancestors)


@pytest.mark.parametrize(
    ("owner", "name", "flaw", "check"),
    [
        (job_controller, "summarise_ranks", lambda *_: NodeStatus(Activity.MOVING), "safety"),
        (Agreement, "_predecessors", lambda *_, **__: [], "safety"),
        (JudgeLoop, "start_if_due", lambda *_: None, "liveness"),
        (machines, "exit_of", lambda status, heartbeat: Exit(status or heartbeat.exit_status or 0), "safety"),
        (kill_plan, "is_launcher", lambda command: "torchrun" in command, "safety"),
        (kill_plan, "to_kill", lambda targets: [], "liveness"),
        (rank_assignment, "choose", prefer_the_child, "liveness"),
    ],
    ids=[
        "a node always reports progress",
        "a rank's earlier processes are forgotten",
        "no node runs a roll call",
        "the hook's status outranks the kernel's",
        "any command that mentions torchrun counts as a launcher",
        "SIGKILL is never sent",
        "a worker that beats is taken for its rank",
    ],
)
def test_a_planted_flaw_is_found_and_its_seed_is_printed(owner, name, flaw, check):
    with mock.patch.object(owner, name, flaw):
        results = (seeds.run(seed, "mesh") for seed in range(100))
        found = next((result for result in results if any(rule.startswith(check) for rule in result.violations)), None)
    assert found, "The stories rarely reach this rule. Add an episode that needs it."
    assert found.log[-1] == f"Replay: make simulate ARGS='--kind mesh --seed {found.seed}'"


@pytest.mark.parametrize("nodes", [2, 5, 16])
def test_the_busiest_node_sends_and_receives_under_5_kb_a_second(nodes):
    with simulation(0, nodes) as world:
        cluster = Cluster(world)
        cluster.form()
        gossip, with_roll_calls = cluster.traffic(70)
    assert 0 < gossip < with_roll_calls <= 5000


def test_a_larger_job_meets_its_deadlines_and_loses_no_node_to_packet_loss():
    with simulation(0, 80) as world:
        cluster = Cluster(world)
        cluster.form()
        seconds, reached, *_ = cluster.stalled_roll_call()
        assert (seconds < 5, reached) == (True, 1)
        assert cluster.crash() < 1
        cluster.wait(2)
        cluster.form()
        world.network.loss = 0.3
        assert cluster.accusations(20)[1] == 0
        assert cluster.crash() < 5


def count_roll_calls():
    return mock.patch.object(roll_call, "call_roll", side_effect=roll_call.call_roll)


def test_when_a_third_of_a_large_job_is_cut_off_with_its_caller_each_side_ends_with_few_roll_calls():
    with simulation(0, 60) as world:
        cluster = Cluster(world)
        cluster.form()
        side = sorted(world.machines, key=lambda machine: machine.daemon.jobs[cluster.spec].state.member_id)[:20]
        cluster.launch.broken = True
        world.cut(side)
        with count_roll_calls() as calls:
            assert cluster.seconds_until(lambda: not cluster.launch.living(), 40) > cluster.spec.limits.node_lost - 1
        assert calls.call_count < 40
        cluster.wait(5)
        for machine in world.machines:
            (incident,) = (stored for stored in machine.daemon.incidents.values() if stored.action == "killed")
            others = {other.name for other in world.machines if (other in side) != (machine in side)}
            assert (incident.kind, {culprit.node for culprit in incident.culprits}) == ("node_lost", others)


def test_when_ranks_fail_on_every_node_at_once_few_nodes_call_the_roll():
    with simulation(0, 60) as world:
        cluster = Cluster(world)
        cluster.form()
        cluster.launch.broken = True
        for process in cluster.launch.processes:
            process.error = Error("DistBackendError", "timed out", origin="collective")
            process.machine.notice(process)
        with count_roll_calls() as calls:
            cluster.seconds_until(lambda: not cluster.launch.living(), 5)
        assert 0 < calls.call_count < 10


def test_a_node_that_vanishes_during_a_roll_call_is_still_named_when_connections_to_it_break():
    with simulation(0, 3) as world:
        cluster = Cluster(world)
        cluster.form()
        cluster.launch.broken = True
        lost, _, caller = world.machines
        # This makes the node send gossip, so that its last status is recent.
        lost.daemon.jobs[cluster.spec].gossip.start_directive(PAUSE, 0, lost.daemon.loop.time())
        cluster.wait(0.01)
        lost.kill_daemon()
        cluster.call_roll(urgent=False)
        victim = caller.processes[0]
        victim.error = Error("RuntimeError", "Connection reset by peer", origin="collective")
        caller.notice(victim)
        current = caller.daemon.jobs[cluster.spec].current
        cluster.seconds_until(lambda: current.verdict, 10)
        assert current.verdict.finding.kind == "node_lost"


def test_a_caller_whose_gossip_missed_a_verdict_takes_it_from_the_roll_call_and_issues_no_other():
    with simulation(0, 3) as world:
        cluster = Cluster(world)
        cluster.form()
        cluster.launch.broken = True
        issuer, caller = cluster.job_on(0), cluster.job_on(2)
        with mock.patch.object(world.machines[2].daemon, "receive", lambda *_: None):
            world.machines[0].processes[0].end(-9)
            cluster.wait(0.5)
            verdict = issuer.current.verdict
            assert (verdict.finding.kind, caller.current.verdict) == ("crash", None)
            victim = world.machines[2].processes[0]
            victim.error = Error("RuntimeError", "Connection reset by peer", origin="collective")
            victim.machine.notice(victim)
            cluster.seconds_until(lambda: caller.current.verdict, 3)
            assert caller.current.verdict == verdict
            cluster.seconds_until(lambda: not cluster.launch.living(), 3)


def test_an_attempt_keeps_its_id_when_one_daemon_after_another_restarts():
    with simulation(0, 2) as world:
        cluster = Cluster(world)
        cluster.form(0.2)
        first_id = cluster.job_on(0).current.id
        for machine in world.machines * 8:
            machine.kill_daemon()
            machine.start_daemon()
            cluster.wait(5)
            assert [job.current.id for job in cluster.jobs] == [first_id] * 2


@pytest.mark.parametrize("ends_by", ["its exit", "a verdict"])
def test_a_leftover_rank_that_has_ended_is_in_none_of_the_attempts_that_it_was_carried_through(ends_by):
    with simulation(0, 2) as world:
        cluster = Cluster(world)
        cluster.form()
        cluster.launch.broken = True
        cluster.wait(1)
        job, loop = cluster.job_on(0), world.machines[0].daemon.loop
        first, later = job.current, [job.state.attempts.open(number) for number in (2, 3)]
        assert all(0 in attempt.assignments for attempt in later)
        if ends_by == "its exit":
            next(process for process in cluster.launch.processes if process.slot == 0).end(-9)
        else:
            loop.call_soon(job.condemn, Finding(Kind.CRASH, "it crashed"), first)
        cluster.seconds_until(lambda: first.verdict, 1)
        assert (0 in first.assignments, [attempt.assignments for attempt in later]) == (True, [{}, {}])
