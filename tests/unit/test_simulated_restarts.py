"""`--restarts` in the seeded simulator, with the production sidecar around a simulated supervisor and command."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from simulator import restart_scale, seeds
from simulator.allocations import Allocation, Shape
from simulator.restart_stories import LIMITS, OVERLAP
from simulator.sidecars import simulated_commands
from simulator.world import simulation

from watchdog.core.failures import Next, NextStep
from watchdog.core.mesh.wire import RestartVote
from watchdog.core.retries import decision, votes
from watchdog.core.retries.votes import VoteCount
from watchdog.daemon.restarts.voting import Leader, Voter, Voting
from watchdog.sidecar.restarter import Restarter

pytestmark = pytest.mark.slow


def test_a_job_never_runs_twice_and_every_node_restarts_or_exits():
    results = [seeds.run(seed, "restarts") for seed in range(25)]
    for result in results:
        assert not result.violations, "\n".join(result.log)
    for what in ("restarts", "requeues", "finished", "stopped as a bug", "ended otherwise"):
        assert any(result.total(what) for result in results), what


def by_majority(count, voter, timing, now):
    return decision.combine(count._steps()) if count.voters and 2 * len(count._ready) > len(count.voters) else None


async def clear_at_once(restarter):
    restarter._is_clear = True


@pytest.mark.parametrize(
    ("owner", "name", "flaw", "rule"),
    [
        (VoteCount, "_for_all_ready", by_majority, OVERLAP),
        (Restarter, "_clear", clear_at_once, OVERLAP),
        (VoteCount, "_for_silent_nodes", lambda *_: None, "liveness: a node neither exited nor restarted"),
        (NextStep, "fault_of", lambda *_: "node", "safety: a healthy node was blamed"),
    ],
    ids=[
        "a majority is enough",
        "a node is ready before its ranks have gone",
        "the leader waits for ever",
        "every failure is the node's",
    ],
)
def test_a_planted_flaw_is_found(owner, name, flaw, rule):
    with mock.patch.object(owner, name, flaw):
        found = (seeds.run(seed, "restarts").violations for seed in range(200))
        assert any(rule in broken for rules in found for broken in rules)


@pytest.fixture
def starting():
    """A job on three nodes, whose commands have just been started."""
    with simulation(0, 3) as world, simulated_commands(world):
        for machine in world.machines:
            machine.kill_daemon()
        yield Allocation(world, "job", world.machines, Shape(steps=40), LIMITS, [1] * 3)


@pytest.fixture
def job(starting):
    """A job on three nodes. Its last rank has crashed, and its first takes 3 s to exit, so the others are ready."""
    first, wait = starting.attempts[0], starting.world.timeline.run
    assert wait(10, lambda: first.steps > 20)
    first.processes[0].exit_s = 3
    first.processes[2].end(-9)
    wait(2.9)
    assert first.living()
    return starting


def statuses(job):
    assert job.world.timeline.run(LIMITS.startup / 2, lambda: all(one.status is not None for one in job.supervisors))
    return [supervisor.status for supervisor in job.supervisors]


def at_the_decision(job, action):
    """Return a patch that runs the action once, just before the leader's first answer with a decision is sent."""
    reply_to, actions = VoteCount.reply_to, [action]

    def act_and_reply(count, voter):
        if count.decision is not None and actions:
            actions.pop()()
        return reply_to(count, voter)

    return mock.patch.object(VoteCount, "reply_to", act_and_reply)


def test_the_sigterm_with_which_meshdog_ends_a_command_is_not_a_request_to_stop(starting):
    _, slow, unregistered = starting.attempts[0].processes
    slow.exit_s = 3
    unregistered.end(-9)
    assert statuses(starting) == [0] * 3


def test_a_node_whose_answers_were_lost_restarts_although_the_next_attempt_has_a_verdict_already(job):
    wait, late = job.world.timeline.run, job.supervisors[2]
    call = late.sidecar.mesh.call

    async def lose_decisions(*arguments):
        answer = await call(*arguments)
        return None if isinstance(answer, votes.VoteReply) and answer.decision else answer

    with mock.patch.object(late.sidecar.mesh, "call", lose_decisions):
        assert wait(20, lambda: len(job.attempts) == 2 and len(job.attempts[1].processes) == 2)
        wait(1)
        job.attempts[1].processes[1].end(-9)
        wait(3)
    assert wait(LIMITS.startup, lambda: late.runs == 2)


def test_nobody_restarts_if_a_node_is_lost_just_after_it_was_ready(job):
    job.world.cut(job.machines[2:])
    assert (statuses(job), len(job.attempts)) == ([75] * 3, 1)


@pytest.mark.parametrize("how", ["cut off", "frozen"])
def test_a_node_that_misses_the_decision_for_a_while_still_joins_the_restart(job, how):
    world, machine = job.world, job.machines[2]

    def disturb():
        undo = world.cut([machine]) if how == "cut off" else machine.freeze() or machine.thaw
        world.timeline.after(2 * LIMITS.node_lost, undo)

    with at_the_decision(job, disturb):
        assert statuses(job) == [0] * 3


def test_a_leader_that_was_frozen_as_it_decided_does_not_restart_alone(job):
    leader = job.machines[0]
    with at_the_decision(job, lambda: (leader.freeze(), job.world.cut([leader]))):
        assert job.world.timeline.run(100, lambda: all(one.status == 75 for one in job.supervisors[1:]))
    leader.thaw()
    assert (statuses(job), len(job.attempts)) == ([75] * 3, 1)


def test_a_job_too_large_for_held_answers_restarts():
    with mock.patch.object(votes, "_MAX_HELD", 4), mock.patch.object(votes, "_S_PER_NODE", 0.25):
        meter, _, attempts = restart_scale.restart_once(8)
    assert not attempts[0].living()
    assert max(meter.ready_at.values()) <= min(attempts[1].started_at.values())


def vote_in_the_other_count(step, state=votes.VoteState.READY, leads_it=True):
    """Let a node lead two counts and decide in one. Return its answer to a vote in the other."""
    ready = votes.Vote(votes.VoteState.READY, step)
    as_rank_0 = Leader("job", "a", ("", 0), "job", 1, {"job": "a"})
    as_coordinator = Leader("launch", "a", ("", 0), "launch", 2)  # It does not know all of the launchers.
    voting = Voting(mesh=None)
    leaders = [as_rank_0, as_coordinator][: 1 + leads_it]

    def other_vote(leader_id, restart=1, vote=ready):
        return voting.serve(RestartVote(leader_id, "b", "", restart, 0, vote))

    async def vote():
        assert await other_vote("launch", restart=2) is await other_vote("earlier launch") is None
        assert await voting.agree(Voter(1, lambda: ready, lambda: leaders, 10)) == step
        assert await other_vote("launch", restart=2) is await other_vote("earlier launch") is None
        return await other_vote("launch", vote=votes.Vote(state, step))

    return asyncio.run(vote())


@pytest.mark.parametrize("leads_it", [True, False])
@pytest.mark.parametrize("state", [votes.VoteState.READY, votes.VoteState.LEAVING])
def test_a_node_that_has_restarted_answers_no_vote_in_its_other_count(state, leads_it):
    assert vote_in_the_other_count(NextStep(Next.RESTART, "again"), state, leads_it) is None


def test_a_node_that_exits_gives_the_same_decision_in_its_other_count():
    assert vote_in_the_other_count(step := NextStep(Next.BUG, "a bug")).decision == step


def test_nodes_that_took_a_restart_from_different_leaders_agree_on_the_next():
    """Before the first step, both the launchers' coordinator and the node of rank 0 count the votes."""
    with simulation(0, 3) as world, simulated_commands(world):
        for machine in world.machines:
            machine.kill_daemon()
        job = Allocation(world, "job", world.machines, Shape(steps=40, import_s=0.5), LIMITS, [2] * 3)
        agree, asked = Voting.agree, []

        async def agree_with_any(voting, voter):
            decision = await agree(voting, voter)
            asked.append(len(voter.asked))
            if voter.restart == 1:
                voter.agreed_with = voter.asked[len(asked) % 2]
            return decision

        with mock.patch.object(Voting, "agree", agree_with_any):
            first = job.attempts[0]
            first.broken = True
            world.timeline.run(1)
            first.processes[2].end(-9)
            assert world.timeline.run(20, lambda: all(one.runs == 2 for one in job.supervisors))
            assert asked == [2] * 3
            job.attempts[1].processes[2].end(-9)  # It has not registered, so there is no verdict on the ranks.
            assert statuses(job) == [0] * 3


def test_a_voter_waits_for_its_first_leader_although_another_has_decided_sooner():
    step = NextStep(Next.BUG, "a bug")
    leaders = [Leader(name, name, (name, 0), "me", 2) for name in ("slow", "quick")]

    async def call(address, *_):
        await asyncio.sleep(0.05 * (address[0] == "slow"))
        return votes.VoteReply(step)

    voter = Voter(1, lambda: votes.Vote(votes.VoteState.READY, step), lambda: leaders, 10)
    assert asyncio.run(Voting(SimpleNamespace(call=call)).agree(voter)) == step
    assert voter.agreed_with is leaders[0]
