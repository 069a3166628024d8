"""The checks for wrong training in the simulator: seeded stories, the traffic budget, and what reviews cost."""

import asyncio
from functools import partial
from unittest import mock

import pytest
from simulator import machines, seeds
from simulator.readings import DDP, HSDP, Layout, ReadingLaunch
from simulator.scale import Cluster, recorded_reviews
from simulator.world import simulation

from watchdog.core.checks import review_plan
from watchdog.core.checks.review import Review
from watchdog.core.checks.review_plan import Reason
from watchdog.core.mesh import packets, tree, wire
from watchdog.core.verdicts import DIVERGED, NONFINITE, SAME_DATA
from watchdog.daemon.checks import gathering, job_checks, local_readings

pytestmark = pytest.mark.slow


def cluster_of(world, step_s=0.32, **options):
    cluster = Cluster(world)
    cluster.form(step_s, partial(ReadingLaunch, **options))
    return cluster


def have(cluster, kind):
    jobs = (job for job, machine in zip(cluster.jobs, cluster.world.machines, strict=True) if not machine.is_released)
    return all(job and kind in job.checks.warnings.incidents for job in jobs)


@pytest.mark.parametrize("seed", range(8))
def test_only_faults_are_reported_and_every_node_learns_of_them(seed):
    result = seeds.run(seed, "checks")
    assert not result.violations, "\n".join(result.log)
    assert any(" reviews" in line for line in result.log)


@pytest.mark.parametrize(
    ("layout", "step_s", "ranks"), [(DDP, 0.62, range(64)), (HSDP, 5.1, [21]), (Layout(16), 0.32, [63])], ids=str
)
def test_readings_fit_the_traffic_budget_and_one_review_finds_a_divergence_in_time(layout, step_s, ranks):
    with simulation(0, 8) as world:
        cluster = cluster_of(world, step_s, layout=layout)
        cluster.wait(5 * step_s)
        assert cluster.steady_traffic(20) < 5000
        found = cluster.diverge(ranks)
        assert (found.seconds < 15, found.reviews) == (True, 1)
        blamed = [culprit.rank for culprit in cluster.job_on(0).checks.warnings.incidents[DIVERGED].culprits]
        assert blamed == ([] if len(ranks) > 1 else ranks)


def test_the_last_node_in_the_order_need_not_wait_for_its_turn():
    with simulation(0, 20) as world, mock.patch.object(review_plan, "_TURN_S", 60):
        cluster = cluster_of(world)
        last = max(range(20), key=lambda index: cluster.job_on(index).state.member_id)
        found = cluster.diverge([8 * last + 3])
    assert (found.seconds - found.waited_s < 3, found.reviews) == (True, 1)


def test_a_suspicion_that_is_never_confirmed_costs_few_reviews_and_hides_no_fault():
    reasons, reviews = job_checks.JobChecks._reasons, []

    def suspicious(*arguments):
        return [*reasons(*arguments), Reason(SAME_DATA, False)]

    always = mock.patch.object(job_checks.JobChecks, "_reasons", suspicious)
    with simulation(0, 3) as world, recorded_reviews(reviews.append), always:
        cluster = cluster_of(world, 0.62)
        cluster.wait(100)
        assert 3 <= len(reviews) <= 6
        assert not any(daemon.incidents for daemon in world.daemons)
        cluster.launch.nan_rank = 9
        assert cluster.wait(5, lambda: have(cluster, NONFINITE))


def test_ranks_that_are_not_neighbours_are_compared_at_a_roll_call():
    with simulation(0, 5) as world:
        cluster = cluster_of(world)
        cluster.launch.data_of = lambda rank: 3 if rank == 20 else rank
        assert cluster.wait(40, lambda: have(cluster, SAME_DATA))
        assert [culprit.rank for culprit in cluster.job_on(4).checks.warnings.incidents[SAME_DATA].culprits] == [3, 20]


def test_a_released_daemon_is_seldom_asked_and_keeps_no_warning_open():
    with simulation(0, 3) as world:
        world.machines[1].is_released = True
        cluster = cluster_of(world, 0.62)
        cluster.wait(20)
        assert world.machines[1].daemon.dropped["malformed"] == 1
        cluster.launch.nan_rank = 0
        assert cluster.wait(15, lambda: have(cluster, NONFINITE))
        cluster.launch.nan_rank = None
        assert cluster.wait(30, lambda: not any(job.checks.warnings.incidents for job in cluster.jobs))


def test_a_restarted_daemon_learns_of_a_warning_without_a_review():
    reviews = []
    with simulation(0, 4) as world:
        cluster = cluster_of(world)
        cluster.diverge([3])
        with recorded_reviews(reviews.append):
            world.machines[2].kill_daemon()
            world.machines[2].start_daemon()
            assert cluster.wait(5, lambda: have(cluster, DIVERGED))
        assert (len({incident for daemon in world.daemons for incident in daemon.incidents}), reviews) == (1, [])


def test_a_nan_that_begins_during_a_review_is_blamed_on_its_rank_although_that_had_answered():
    report = gathering.report

    async def answer_late_on_one_node(job, *arguments):
        if job is cluster.job_on(2) and cluster.launch.nan_rank is None:
            await asyncio.sleep(0.1)
            cluster.launch.nan_rank = 9
            await asyncio.sleep(0.5)
        return await report(job, *arguments)

    with simulation(0, 3) as world, mock.patch.object(gathering, "report", answer_late_on_one_node):
        cluster = cluster_of(world, 0.1)
        with mock.patch.object(job_checks.JobChecks, "_compare_with_neighbours", lambda *_: None):
            world.machines[0].daemon.loop.call_soon(cluster.job_on(0).checks.suspect_same_data)
            assert cluster.wait(10, lambda: have(cluster, NONFINITE))
        assert [culprit.rank for culprit in cluster.job_on(0).checks.warnings.incidents[NONFINITE].culprits] == [9]


def test_a_divergence_in_a_surveyed_job_is_resolved_although_no_daemon_that_saw_it_is_left():
    with simulation(0, 6) as world, mock.patch.object(tree, "FANOUT", 3):
        cluster = cluster_of(world)
        cluster.diverge([19])
        cluster.launch.drifting = ()
        for machine in world.machines[1:4]:
            machine.kill_daemon()
        cluster.wait(30)
        for machine in world.machines[1:4]:
            machine.start_daemon()
        assert cluster.wait(10, lambda: have(cluster, DIVERGED))
        assert cluster.wait(120, lambda: not any(job.checks.warnings.incidents for job in cluster.jobs))


@pytest.mark.parametrize("registers_late", [False, True])
def test_an_answer_to_a_review_is_late_if_a_rank_registered_after_the_hooks_were_asked(registers_late):
    with simulation(0, 2) as world:
        cluster = cluster_of(world)
        job, loop = cluster.job_on(1), world.machines[1].daemon.loop
        if registers_late:
            loop.call_later(0.001, job.current.assignments.update, [job.current.assignments.popitem()])
        answering = loop.create_task(gathering.report(job, ()))
        assert cluster.wait(2, answering.done)
        assert (answering.result().ranks, answering.result().is_late) == (((8, 15),), registers_late)


def test_a_warning_is_corrected_once_a_slow_hook_has_answered():
    def blamed():
        return [culprit.rank for culprit in cluster.job_on(1).checks.warnings.incidents[NONFINITE].culprits]

    with simulation(0, 2) as world:
        cluster = cluster_of(world)
        slow = next(process for process in cluster.launch.processes if process.slot == 3)
        is_open = machines.Rank.has_open_request.fget
        unanswered = property(lambda rank: rank.process is slow or is_open(rank))
        with mock.patch.object(slow.hook, "send"), mock.patch.object(machines.Rank, "has_open_request", unanswered):
            cluster.launch.nan_rank = 3
            assert cluster.wait(15, lambda: have(cluster, NONFINITE))
            assert 3 not in blamed()
            # A review that was planned just before the warning arrived corrects it too, so it needs its readings.
            review = cluster.job_on(1).checks._run_review((Reason(SAME_DATA, False),))
            with mock.patch.object(gathering, "Gathering", side_effect=gathering.Gathering) as begun:
                world.machines[1].daemon.loop.create_task(review)
                cluster.wait(1)
            assert set(begun.call_args_list[0].args[1]) == {Reason(SAME_DATA, False), Reason(NONFINITE, True)}
        slow.hook.send()
        assert cluster.wait(30, lambda: blamed() == [3])


def test_a_job_without_readings_sends_and_compares_nothing():
    seal, sent = packets.seal, set()

    def record(message, *arguments):
        sent.add(type(message))
        return seal(message, *arguments)

    reviews = mock.patch.object(Review, "__init__", side_effect=AssertionError)
    with simulation(0, 3) as world, mock.patch.object(packets, "seal", record), reviews:
        cluster = Cluster(world)
        cluster.form()
        cluster.wait(10)
        with mock.patch.object(local_readings, "ranks", side_effect=AssertionError):
            cluster.job_on(0).checks.tick(0)
    assert wire.RollCall in sent
    assert not any(issubclass(kind, wire.CheckRequest) for kind in sent)
