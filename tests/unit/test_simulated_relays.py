"""Roll calls and surveys through relays, in the simulator, with a fan-out so low that a few nodes need a tree."""

import math
from unittest import mock

import pytest
from msgspec.structs import replace
from simulator import machines
from simulator.formed import FormedCluster
from simulator.readings import ReadingLaunch
from simulator.scale import Cluster
from simulator.training import Process
from simulator.world import simulation

from watchdog.core.limits import Limits
from watchdog.core.mesh import summaries, tree, wire
from watchdog.core.slowdowns import schedule
from watchdog.core.slowdowns.step_times import RankTimes, StepTimes
from watchdog.core.verdicts import SAME_DATA
from watchdog.daemon.job import roll_call
from watchdog.daemon.slowdowns import step_timing

pytestmark = pytest.mark.slow
SHORT = Limits(stall=60, uneven=8)  # Surveys are then a few seconds apart.


@pytest.fixture(autouse=True)
def low_fanout(monkeypatch):
    monkeypatch.setattr(tree, "FANOUT", 3)


def formed(world):
    (cluster := FormedCluster(world)).form()
    return cluster


def in_order(cluster):
    """Return the machines in the order of their member ids, in which the first of each group is its relay."""
    return sorted(cluster.world.machines, key=lambda machine: machine.daemon.jobs[cluster.spec].state.member_id)


def requests_by_receiver():
    received, answer = [], machines.Daemon.answer

    def record(daemon, request):
        received.append((daemon.machine, request))
        return answer(daemon, request)

    return received, mock.patch.object(machines.Daemon, "answer", record)


def test_the_caller_reaches_every_rank_with_few_connections():
    with simulation(0, 25) as world:
        cluster, mesh = formed(world), world.machines[-1].daemon.mesh
        with mock.patch.object(mesh, "call", side_effect=mesh.call) as call:
            assert cluster.call_roll().reached == 1
        assert call.call_count == 3


def kill(world, machine):
    machine.kill_daemon()


def freeze(world, machine):
    machine.daemon.loop.freeze()


def freeze_while_relaying(world, machine):
    world.timeline.after(0.02, machine.daemon.loop.freeze)


@pytest.mark.parametrize("fault", [kill, freeze, freeze_while_relaying])
def test_relays_that_fail_at_every_level_hide_no_other_node(fault):
    with simulation(0, 25) as world:
        cluster = formed(world)
        for machine in [machine for machine in in_order(cluster) if machine is not world.machines[-1]][:3]:
            fault(world, machine)
        assert cluster.call_roll().reached == 22 / 25


def test_nodes_that_only_the_caller_can_reach_are_still_asked():
    with simulation(0, 25) as world:
        cluster = formed(world)
        others = {machine.address for machine in world.machines[:-1]}
        world.network.cuts.append((others, others))
        assert cluster.call_roll().reached == 1


def test_released_daemons_are_asked_but_never_relay():
    received, recording = requests_by_receiver()
    with simulation(0, 25) as world, recording:
        for machine in world.machines[::2]:
            machine.is_released = True
        cluster = formed(world)
        assert cluster.call_roll().reached == 1
        cluster.survey()
        assert any(isinstance(request, wire.Relay) for _, request in received)
        assert not any(machine.daemon.dropped for machine in world.machines)


def test_a_relay_dials_only_its_own_members_and_passes_nothing_on_too_late():
    received, recording = requests_by_receiver()
    with simulation(0, 3) as world, recording:
        cluster = formed(world)
        caller, relay, member = (job.state.member_id for job in cluster.jobs)
        for left_s, expected in ((0, {relay}), (5, {relay, member})):
            order = wire.Relay(relay, caller, "", str(left_s), wire.Echo("", caller, ""), (member, "stranger"), 1)
            daemon, order = world.machines[0].daemon, replace(order, left_s=left_s)
            call = daemon.loop.create_task(daemon.mesh.call(world.machines[1].address, order, wire.RelayReply, 5))
            cluster.seconds_until(call.done, 5)
            assert {key for packed in call.result().answers for key in packed.members} == expected
            assert {request.to for _, request in received} == expected


def test_answers_that_a_slow_relay_held_back_keep_their_ages_and_count_as_stale():
    with simulation(0, 13) as world:
        cluster, daemon = formed(world), world.machines[-1].daemon
        cluster.launch.processes[0].hung = True
        cluster.sample()
        cluster.wait(10)
        relay = next(machine for machine in in_order(cluster) if machine is not daemon.machine)
        freeze_while_relaying(world, relay)
        world.timeline.after(1.28, relay.daemon.loop.thaw)
        asked_after_s = world.timeline.now - cluster.launch.stepped_at
        call = daemon.loop.create_task(roll_call.call_roll(daemon.jobs[cluster.spec], wire.Purpose.JUDGE))
        cluster.seconds_until(call.done, 10)
        view = call.result().view
        assert (view.unwatched, call.result().is_stale) == (set(), True)
        ages = [rank.quiet_s for rank in view.ranks.values() if rank.node not in (relay.name, daemon.machine.name)]
        assert 10 <= min(ages) <= max(ages) < asked_after_s + 0.1


@pytest.mark.parametrize("fanout", [6, 32])
def test_at_30_percent_loss_a_roll_call_reaches_99_percent_of_ranks(fanout, monkeypatch):
    monkeypatch.setattr(tree, "FANOUT", fanout)
    with simulation(0, 32) as world:
        cluster = formed(world)
        world.network.loss = 0.3
        assert sum(cluster.call_roll().reached for _ in range(6)) / 6 >= 0.99


def test_a_survey_counts_every_rank_once_although_a_relay_is_gone():
    with simulation(0, 25) as world:
        cluster, found = formed(world), []
        caller, relay, *_ = in_order(cluster)
        freeze(world, relay)
        surveys = caller.daemon.jobs[cluster.spec].judge_loop.surveys
        with mock.patch.object(surveys, "_follow_up", lambda summary, took_s: found.append(summary)):
            caller.daemon.loop.call_soon(surveys.start)
            cluster.seconds_until(lambda: found, 20)
        assert found[0].ranks == 24 * 8


def test_every_node_gets_the_evidence_and_few_ask_the_issuer():
    received, recording = requests_by_receiver()
    with simulation(0, 13) as world, recording:
        (cluster := Cluster(world)).form()
        cluster.crash()
        cluster.seconds_until(lambda: all(job.endings[job.current].has_evidence for job in cluster.jobs), 3)
        issuer = cluster.job_on(0).current.verdict.issuer
        assert 0 < sum(isinstance(one, wire.FetchEvidence) and one.to == issuer for _, one in received) < 8


def heartbeats(change):
    """Patch the ranks' heartbeats. `change` gives the fields to replace, from the rank's number and its heartbeat."""
    heartbeat = Process.heartbeat

    def changed(process, ticks):
        return replace(beat := heartbeat(process, ticks), **change(process.slot, beat))

    return mock.patch.object(Process, "heartbeat", changed)


def all_warn_of(cluster, kind):
    def culprits(job):
        findings = (warning.finding for warning in job.warnings.active)
        return [[culprit.rank for culprit in finding.culprits] for finding in findings if finding.kind == kind]

    found = [culprits(job) for job in cluster.jobs]
    return found[0][0] if found[0] and all(one == found[0] for one in found) else None


def test_a_healthy_job_is_only_surveyed_until_steps_drift_and_again_once_they_are_level():
    ahead = {}
    with simulation(0, 6) as world, heartbeats(lambda rank, beat: {"step": beat.step + ahead.get(rank, 0)}):
        (cluster := Cluster(world, SHORT)).form()
        cluster.wait(10)
        with mock.patch.object(roll_call, "call_roll", side_effect=roll_call.call_roll) as calls:
            cluster.wait(15)
            assert calls.call_count == 0
            ahead[29] = 50
            assert cluster.wait(20, lambda: all_warn_of(cluster, "step_skew") == [29])
            ahead.clear()
            assert cluster.wait(10, lambda: not any(job.warnings.active for job in cluster.jobs))
            cluster.wait(5)
            calls.reset_mock()
            cluster.wait(10)
            assert calls.call_count == 0


def test_max_step_skew_ends_a_surveyed_job_on_time():
    limits = replace(SHORT, max_step_skew=20, uneven=30)
    with simulation(0, 5) as world, heartbeats(lambda rank, beat: {"step": beat.step + 50 * (rank == 29)}):
        (cluster := Cluster(world, limits)).form()
        with mock.patch.object(world, "signalled"):
            assert not cluster.wait(25, lambda: cluster.job_on(0).current.verdict)
            assert cluster.wait(25, lambda: cluster.job_on(0).current.verdict)
        assert [culprit.rank for culprit in cluster.job_on(0).current.verdict.finding.culprits] == [29]


def test_one_rank_that_stalls_while_the_rest_of_a_surveyed_job_trains_ends_it_on_time():
    stalled = {}

    def stop_beating(rank, beat):
        if rank not in stalled:
            return {}
        stalled[rank] = stalled[rank] or {"beats": beat.beats, "step": beat.step}
        return stalled[rank]

    with simulation(0, 6) as world, heartbeats(stop_beating), mock.patch.object(world, "signalled"):
        (cluster := Cluster(world, SHORT)).form(step_s=0.3)
        cluster.wait(10)
        rank = cluster.launch.on(in_order(cluster)[-1])[0].slot  # Its node would be the last to call the roll itself.
        stalled[rank] = None
        assert cluster.seconds_until(lambda: cluster.job_on(0).current.verdict, 2 * SHORT.uneven) > SHORT.uneven
        assert [culprit.rank for culprit in cluster.job_on(0).current.verdict.finding.culprits] == [rank]


def test_the_time_between_brief_skews_does_not_count_towards_ending_a_surveyed_job():
    ahead, limits = {}, replace(SHORT, max_step_skew=20)
    with simulation(0, 5) as world, heartbeats(lambda rank, beat: {"step": beat.step + ahead.get(rank, 0)}):
        (cluster := Cluster(world, limits)).form()
        with mock.patch.object(roll_call, "call_roll", side_effect=roll_call.call_roll) as calls:
            for _ in range(3):
                cluster.wait(2 * limits.uneven)
                calls.reset_mock()
                ahead[29] = 50
                cluster.seconds_until(lambda: calls.call_count, 10)
                cluster.wait(0.5)
                ahead.clear()
        assert not cluster.wait(1, lambda: cluster.job_on(0).current.verdict)


def waiting_unless(slow):
    """Make every rank wait for half of its ticks, except those in `slow` from the time that they were put there."""

    def change(rank, beat):
        if rank in slow:
            slow[rank] = slow[rank] or beat.ticks
        return {"waiting_ticks": slow.get(rank, beat.ticks) // 2}

    return heartbeats(change)


def test_a_survey_leads_to_a_straggler_whose_steps_cannot_be_timed():
    slow = {}
    with simulation(0, 5) as world, waiting_unless(slow):
        (cluster := Cluster(world, SHORT)).form(step_s=0.3)
        cluster.wait(10)
        slow[21] = None
        assert cluster.wait(40, lambda: all_warn_of(cluster, "straggler") == [21])


def test_a_survey_has_a_suspect_timed_although_only_a_few_nodes_are(monkeypatch):
    slow, taken = {}, {}

    def step_times(rank):
        first, last = taken.get(rank, math.inf), rank.process.launch.steps
        wait_us = 0 if not slow or rank.process.slot in slow else 150_000
        return RankTimes(tuple(StepTimes(beat, True, 300_000, wait_us) for beat in range(min(first, last), last)))

    def take(rank, times):
        taken[rank] = rank.process.launch.steps

    monkeypatch.setattr(machines.Rank, "times_steps", True)
    monkeypatch.setattr(machines.Rank, "step_times", property(step_times, take), raising=False)
    monkeypatch.setattr(Process, "queued_s", lambda process: 0, raising=False)
    monkeypatch.setattr(schedule, "_REST_FOR_SUSPECT_S", (2, 2))
    monkeypatch.setattr(schedule, "_FIRST_S", 10)
    monkeypatch.setattr(step_timing, "MOST_RANKS_FOR_SUSPECT", 0)
    with simulation(0, 6) as world, waiting_unless(slow):
        (cluster := Cluster(world, SHORT)).form(step_s=0.3)
        cluster.wait(15)
        slow[21] = None
        assert cluster.wait(40, lambda: all_warn_of(cluster, "straggler") == [21])
        job = cluster.job_on(5)
        assert "of the time: " in job.warnings.active[0].finding.headline
        assert cluster.wait(15, lambda: "16 of the 48 ranks" in job.slowdowns[job.current].note)


def test_a_survey_finds_two_distant_ranks_with_the_same_data(monkeypatch):
    monkeypatch.setattr(summaries, "HASHES_PER_SURVEY", 20)
    with simulation(0, 5) as world:
        (cluster := Cluster(world, SHORT)).form(0.32, ReadingLaunch)
        cluster.wait(5)
        cluster.launch.data_of = lambda rank: 3 if rank == 20 else rank
        assert cluster.wait(60, lambda: all(SAME_DATA in job.checks.warnings.incidents for job in cluster.jobs))
        cluster.launch.data_of = lambda rank: rank
        assert cluster.wait(90, lambda: not any(job.checks.warnings.incidents for job in cluster.jobs))
