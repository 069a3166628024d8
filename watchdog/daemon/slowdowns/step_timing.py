"""Times one attempt's steps. The node of rank 0 gives the orders, compares the ranks, and tells the others."""

import asyncio
import math
from collections.abc import Container
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from watchdog.core.mesh import tree
from watchdog.core.mesh.members import ranks_in
from watchdog.core.mesh.wire import Member, Purpose, RollCall
from watchdog.core.slowdowns.history import History
from watchdog.core.slowdowns.measurement import Measurement
from watchdog.core.slowdowns.orders import NodeTimes, TimingOrder
from watchdog.core.slowdowns.schedule import MOST_RANKS, MOST_RANKS_FOR_SUSPECT, Schedule, most_steps
from watchdog.core.slowdowns.slowdown import Stragglers
from watchdog.core.slowdowns.step_times import RankTimes
from watchdog.daemon.base.tasks import REST_PER_WORK, clock, compute, may_fail, spawn
from watchdog.daemon.job import fan_out
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks.rank import Rank

_CALL_S = 2
_SPARE_S = 5  # An order outlasts the wait for the next by this much.
_EMPTY_ANSWERS_PER_CALL = 25  # The last order's answers come through relays, and so many cost as much as one call.
_GROWTH = 1.15  # The steps are compared again when there are this many times as many.
_MAX_RANKS_WITH_PLACES = 64  # In a larger job, only the rank of each node that waits least says where its time goes.


class StepTiming:
    """One attempt's measurements on this node."""

    def __init__(self, job: Job) -> None:
        self._job, self._attempt = job, job.current
        self._schedule, self._history = Schedule(job.key.world_size, clock()), History()
        self._queued_s: WeakKeyDictionary[Rank, float] = WeakKeyDictionary()  # At the last order.
        self._beats = self._beats_at_start = 0  # Of rank 0: now, and when the latest measurement with a result began.
        self._task: asyncio.Task[None] | None = None

    def obey(self, order: TimingOrder) -> NodeTimes:
        """Pass an order on to the hooks here, and return the steps that they have timed since the last one."""
        job = self._job
        if order.slowdowns.steps:
            job.slowdowns[self._attempt] = order.slowdowns
        job.stragglers[self._attempt] = order.stragglers
        ranks = [rank for rank in job.live_ranks if rank.hook.times_steps]
        for rank in ranks:
            rank.hook.send(type="time_steps", seconds=order.seconds)
        times = [taken for rank in ranks if (taken := self._take(rank, order)).steps]
        if job.key.world_size > _MAX_RANKS_WITH_PLACES:
            times.sort(key=lambda rank: sum(step.collective_us + step.transfer_us for step in rank.steps))
            times[1:] = (replace(rank, places=()) for rank in times[1:])
        return NodeTimes(tuple(times))

    def _take(self, rank: Rank, order: TimingOrder) -> RankTimes:
        times, rank.hook.step_times = rank.hook.step_times, RankTimes()
        before_s = self._queued_s.pop(rank, None)
        if not order.seconds:
            return RankTimes()
        self._queued_s[rank] = queued_s = rank.process.queued_s()
        if before_s is None:
            return RankTimes()  # These are left over from the last measurement.
        if not times.steps:
            self._queued_s[rank] = before_s
        steps = times.steps[-most_steps(self._job.key.world_size) :]
        share = sum(step.step_us for step in steps) / max(sum(step.step_us for step in times.steps), 1)
        places = tuple((is_input, place, seconds * share) for is_input, place, seconds in times.places)
        queued_s = max(queued_s - before_s, 0) * share
        return replace(times, steps=steps, places=places, queued_s=queued_s, rank=rank.assignment.rank)

    def tick(self, now: float) -> None:
        """On the node of rank 0, start a measurement if one is due."""
        job, assignment = self._job, self._attempt.assignments.get(0)
        if assignment is None or (rank := job.ranks.get(assignment)) is None or not rank.hook.times_steps:
            return
        self._beats = rank.timers.heartbeat.beats
        self._schedule.record_beats(self._beats, rank.timers.beat_at)
        if (self._task is not None and not self._task.done()) or not self._is_training:
            return
        has_straggler = bool(self._stragglers.found)
        is_routine = self._schedule.is_due(now, has_straggler)
        if is_routine or ((has_straggler or self._attempt in job.suspects) and self._schedule.is_due_for_suspect(now)):
            self._schedule.start(now)
            self._task = spawn(self._run(is_routine))

    def _leave_out(self, most_ranks: int) -> list[Member]:
        """Return the nodes that a measurement leaves out: random ones in a large job, but none with a suspect."""
        job, members = self._job, self._job.state.members.present()
        suspects = {rank for slowdown in self._stragglers.found for rank in slowdown.ranks}
        suspects.add(job.suspects.pop(self._attempt, 0))
        drawn = job.state.rng.sample(members, math.floor(len(members) * max(0, 1 - most_ranks / job.key.world_size)))
        return [member for member in drawn if suspects.isdisjoint(ranks_in(member.ranks))]

    @property
    def _stragglers(self) -> Stragglers:
        return self._job.stragglers.get(self._attempt, Stragglers())

    @property
    def _is_training(self) -> bool:
        return self._job.current is self._attempt and self._attempt.verdict is None and bool(self._job.live_ranks)

    async def _run(self, is_routine: bool) -> None:
        with may_fail("time a job's steps"):
            await self._measure(MOST_RANKS if is_routine else MOST_RANKS_FOR_SUSPECT)
        if not is_routine:
            self._schedule.record_suspect(bool(self._stragglers.found))
        self._schedule.end(clock())

    async def _measure(self, most_ranks: int) -> None:
        job, schedule, stragglers = self._job, self._schedule, self._stragglers
        left_out = self._leave_out(most_ranks)
        measurement = Measurement(job.key.world_size, (rank for peer in left_out for rank in ranks_in(peer.ranks)))
        only = job.state.members.by_id.keys() - {peer.id for peer in left_out} if left_out else None
        first_beat, compared, rest_s = self._beats, 0, 0.0
        while self._is_training:
            interval_s = max(schedule.interval_s(job.state.members.nodes_with_ranks), rest_s)
            if schedule.is_stepping(clock()):  # In a pause or a hang, the last order runs out.
                measurement.add(await self._order(2 * interval_s + _SPARE_S, stragglers, only))
            steps, began = measurement.steps, clock()
            is_complete = schedule.is_complete(steps, began)
            if is_complete or steps > compared * _GROWTH:
                result, found = await compute(measurement.analyse)
                compared, rest_s = steps, (clock() - began) * REST_PER_WORK
                if result is not None:
                    if self._beats_at_start != first_beat:
                        self._history.close(first_beat - self._beats_at_start)
                    self._beats_at_start = first_beat
                    self._history.update(result)
                    job.slowdowns[self._attempt] = self._history.so_far(self._beats - first_beat)
                if found.found or found.is_partial or is_complete:  # An open warning outlasts a measurement's start.
                    job.stragglers[self._attempt] = stragglers = found
            if is_complete:
                break
            await asyncio.sleep(interval_s)
        if self._is_training:
            await self._order(0, stragglers)

    async def _order(
        self, seconds: float, stragglers: Stragglers, only: Container[str] | None = None
    ) -> list[RankTimes]:
        """Give an order to every node, or to those in `only`, and return the steps in the answers."""
        job, attempt = self._job, self._attempt
        order = TimingOrder(seconds, self._history.so_far(self._beats - self._beats_at_start), stragglers)

        def request(peer: Member) -> RollCall:
            return RollCall(*job.request_header(peer, attempt), Purpose.EVIDENCE, timing=order)

        here = self.obey(order)
        answers = await fan_out.ask_all(job, request, NodeTimes, _CALL_S, only=only)
        others = [times for answer in answers.values() for times in answer.times]
        calls = len(answers) if seconds else min(len(answers), tree.FANOUT) + len(answers) // _EMPTY_ANSWERS_PER_CALL
        self._schedule.record_calls(calls, sum(len(times.steps) for times in others))
        return [*here.times, *others]
