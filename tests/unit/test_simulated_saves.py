"""Saving at one step in the seeded simulator, with the production daemon code and the hook's decisions."""

import asyncio
from functools import partial
from unittest import mock

import pytest
from simulator import seeds
from simulator.savers import SavingLaunch
from simulator.scale import Cluster
from simulator.stores import Store
from simulator.world import simulation

from watchdog.common.save_protocol import Stage, unpack
from watchdog.common.shm_layout import SAVE_ORDER
from watchdog.core.limits import Limits
from watchdog.core.saves import agreement
from watchdog.core.saves.orders import SaveOrder
from watchdog.daemon.saves import local_ranks
from watchdog.daemon.saves.leader import Round
from watchdog.daemon.saves.requests import SaveRequest

pytestmark = pytest.mark.slow


def test_no_save_is_split_and_requests_are_confirmed_unless_a_fault_lasts():
    results = [seeds.run(seed, "saves") for seed in range(6)]
    for result in results:
        assert not result.violations, "\n".join(result.log)
    assert all(any(result.total(what) for result in results) for what in ("confirmed", "refused", "stops"))


@pytest.mark.parametrize(
    ("owner", "name", "flaw", "rule"),
    [
        (agreement, "_HAVE_SAVED", (*agreement._HAVE_SAVED, agreement.SaveState.SAVING), "safety: a save was reported"),
        (Store, "has_every_rank", lambda *_: True, "safety: "),
        (
            local_ranks,
            "_heartbeat",
            lambda rank: rank.timers.heartbeat,
            "liveness: a request was refused with no fault",
        ),
    ],
    ids=[
        "a save counts once it has begun",
        "one rank that has saved counts as all",
        "a node answers from its last sample",
    ],
)
def test_a_planted_flaw_is_found(owner, name, flaw, rule):
    with mock.patch.object(owner, name, flaw):
        assert any(rule in broken for seed in range(10) for broken in seeds.run(seed, "saves").violations)


@pytest.fixture
def cluster():
    """A synchronous job on three nodes, which has called `should_save()`."""
    with simulation(0, 3) as world:
        cluster = Cluster(world, Limits(save=60))
        cluster.form(0.5, partial(SavingLaunch, save_s=5))
        yield cluster


def at_order(cluster, stage, action):
    """Run the action just after the first rank has been given an order of this stage, and before any other node has."""

    def on_order(trainer, given):
        if given == stage:
            cluster.launch.on_order = lambda trainer, given: None
            cluster.world.timeline.after(0, action)

    cluster.launch.on_order = on_order


def result_of(cluster, request):
    assert cluster.wait(200, lambda: request.result)
    return request.result


@pytest.mark.parametrize("has_store", [True, False])
def test_only_the_store_prevents_a_split_if_the_leader_is_cut_off_as_it_orders_the_save(cluster, has_store):
    launch = cluster.launch
    launch.store.is_gone = not has_store
    at_order(cluster, Stage.SAVE, lambda: cluster.world.cut(cluster.world.machines[:1]))
    assert "no daemon answers for ranks 8-23" in result_of(cluster, cluster.ask_to_save(0)).problem
    (save,) = launch.saves.values()
    assert launch.is_split(save) is not has_store


@pytest.mark.parametrize("stage", [Stage.HOLD, Stage.CHOSEN, Stage.SAVE], ids=lambda stage: stage.name)
def test_a_request_outlasts_a_restart_of_the_leader(cluster, stage):
    leader = cluster.world.machines[0]
    at_order(cluster, stage, lambda: (leader.kill_daemon(), leader.start_daemon()))
    assert result_of(cluster, cluster.ask_to_save(1)).problem == ""


@pytest.mark.parametrize("node", [0, 1])
def test_a_request_follows_its_processes_into_a_new_attempt(cluster, node):
    at_order(cluster, Stage.SAVE, cluster.job_on(node).state.attempts.rearm)
    assert result_of(cluster, cluster.ask_to_save(node)).problem == ""


@pytest.mark.parametrize("is_asked_again", [False, True])
def test_a_round_that_outlasts_its_attempt_gives_no_order_to_the_next(cluster, is_asked_again):
    send, is_delayed, old_rounds, given = Round._send, [True], set(), []

    async def send_late(round_):
        while round_.order.stage is Stage.HOLD and is_delayed:
            old_rounds.add(round_.order.round)
            await asyncio.sleep(0.01)
        await send(round_)

    with mock.patch.object(Round, "_send", send_late):
        first = cluster.ask_to_save(0)
        assert cluster.wait(5, lambda: old_rounds)
        cluster.crash()
        assert cluster.wait(60, lambda: not cluster.launch.living())
        cluster.form(0.5, partial(SavingLaunch, save_s=0.01))
        cluster.launch.on_order = lambda trainer, stage: given.append(unpack(trainer.cells[SAVE_ORDER])[0])
        second = cluster.ask_to_save(0) if is_asked_again else None
        cluster.wait(0.1)
        is_delayed.clear()
        cluster.wait(10)
    assert first.result.problem == "the job ended first"
    assert old_rounds.isdisjoint(given)
    assert second is None or second.result.problem == ""


def test_a_request_begins_no_round_in_the_next_attempt_before_a_tick_has_finished_it(cluster):
    job, rounds = cluster.job_on(0), []
    request = SaveRequest("requested", False, job.state.attempts.current, deadline=0)
    cluster.crash()
    assert cluster.wait(60, lambda: not cluster.launch.living())
    cluster.form(0.5, partial(SavingLaunch, save_s=0.01))
    job.saves.requests._by_id["earlier"] = request
    with mock.patch.object(Round, "begin", rounds.append):
        leading = cluster.world.machines[0].daemon.loop.create_task(job.saves.requests._lead())
        assert cluster.wait(5, leading.done)
    assert (request.result.problem, rounds) == ("the job ended first", [])


def test_an_order_that_arrives_after_its_round_has_ended_holds_no_rank(cluster):
    daemon, job = cluster.world.machines[1].daemon, cluster.job_on(1)
    for stage in (Stage.CHECK, Stage.CANCELLED, Stage.HOLD):
        obeying = daemon.loop.create_task(local_ranks.obey(job, SaveOrder(7, stage, wait_s=10)))
        assert cluster.wait(1, obeying.done)
    cluster.wait(12)
    assert cluster.launch.longest_wait_s == 0


def test_a_node_is_asked_again_if_its_answer_lacked_some_of_its_ranks(cluster):
    obey, is_restarting = local_ranks.obey, [True]

    async def answer_in_part_once(job, order):
        answers = await obey(job, order)
        if job is cluster.job_on(1) and order.stage is Stage.SAVE and is_restarting:
            cluster.world.timeline.after(8, is_restarting.clear)
            return answers[:1]
        return answers

    with mock.patch.object(local_ranks, "obey", answer_in_part_once):
        assert result_of(cluster, cluster.ask_to_save(0)).problem == ""


@pytest.mark.parametrize("is_older", [True, False])
def test_a_daemon_is_called_older_if_it_refuses_orders_but_not_if_they_time_out(cluster, is_older):
    obey = local_ranks.obey

    async def fail_on_one_node(job, order):
        if job is not cluster.job_on(1):
            return await obey(job, order)
        return await asyncio.sleep(0 if is_older else 5)

    with mock.patch.object(local_ranks, "obey", fail_on_one_node):
        problem = result_of(cluster, cluster.ask_to_save(0)).problem
    assert ("gpu-0001 is of a release that cannot save" if is_older else "no daemon answers for ranks 8-15") in problem


def test_a_node_that_has_been_replaced_does_not_delay_a_save():
    with simulation(0, 4) as world:
        *kept, lost, spare = world.machines
        world.machines = [*kept, lost]
        cluster = Cluster(world)
        cluster.form()
        cluster.launch.broken = True
        lost.freeze()
        assert cluster.wait(60, lambda: not cluster.launch.living())
        world.machines = [*kept, spare]
        cluster.launch = SavingLaunch(world, cluster.spec, world.machines, 0.1, save_s=0.01)
        cluster.wait(5)
        request = cluster.ask_to_save(0)
        assert cluster.seconds_until(lambda: request.result, 60) < 1
        assert request.result.problem == ""
        world.machines.append(lost)
