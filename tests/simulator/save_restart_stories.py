"""Random scenarios of a job that both saves and restarts, so that a save meets a fault, a vote or the next attempt."""

import asyncio
import signal
from unittest import mock

from msgspec.structs import replace

from simulator.allocations import SavingAttempt
from simulator.restart_stories import LIMITS, RestartStory
from simulator.save_stories import NOT_SAVED, SPLIT, SPLIT_STOP, recorded_results
from simulator.sidecars import Sidecar
from simulator.story import CALM
from watchdog.common import shm_layout
from watchdog.common.save_protocol import Stage, unpack
from watchdog.core.mesh.wire import AskForSave, OrderSave, Relay
from watchdog.daemon.saves.requests import SaveRequests

AT_ORDER = "at an order"
OLD_ORDER = "safety: an order or a request of an earlier attempt was obeyed"
_STAGES = (Stage.HOLD, Stage.CHOSEN, Stage.SAVE, Stage.SAVE, Stage.CONFIRMED)
_AT_ONE_STEP = ("bug", "bad GPU")  # A failure at a later step would be progress, and so no repeat.
_EARLY_STEPS = (4, 6)  # For a save before any fault. By the first, every sidecar has seen a call of `should_save()`.
_NO_ORDER_STEPS = 8  # What is aimed at an order happens after this many steps, if the order has not come.
_ALL_HAVE_BEATEN_S = 0.003  # After the first rank has left a collective.
# torch's timeout, shortened like the others. A node that is lost as its ranks wait to save is given two thirds of it.
_COLLECTIVE_TIMEOUT_MS = 90_000
_GIVEN_UP_S = 3  # By then the caller of a request that is held up has given up on it.


class SaveRestartStory(RestartStory):
    """One seed's scenario. It adds saves to a `RestartStory`, and aims its faults and disturbances at their orders."""

    EPISODES = (*RestartStory.EPISODES, AT_ORDER, AT_ORDER)
    SLOW_KILLS = ("quick", "slow exit", "ignores SIGTERM")
    STEPS = 28
    limits = replace(LIMITS, save=20)

    def __init__(self, world, nodes):
        super().__init__(world, nodes)
        rng = self.rng
        self._savers = {"sync_every": rng.choice([1, 1, 4]), "spread": rng.choice([0, 0.3])}
        self._savers["save_s"] = rng.choice([0.01, 0.01, 0.3, 0.3, 1, 5])
        if self.fault in _AT_ONE_STEP:
            self._savers["sync_every"] = 1
        self._store_is_in_rank_0, self._every_ms = rng.random() < 0.5, rng.choice([0, 0, 0, 0, 700])
        self._stops_left, self._was_asked_to_stop = rng.choice([0, 0, 1, 1, 2]), False
        self._disturbs_at = rng.choice([1, 1, 2]) if self.episode == AT_ORDER else None  # The number of the attempt.
        self._attempts, self._voted_on = [], set()
        self._asked = {}  # For each open request: when it was made, and in which attempt.
        self._attempt_of_round, self._failing = {}, set()
        self._slow_node, self._held_up = None, []  # A node that gets requests late, and those that are on their way.
        world.log(f"{self._savers}; store in rank 0: {self._store_is_in_rank_0}; every {self._every_ms} ms")

    def patches(self):
        add, answer = SaveRequests.add, Sidecar.answer

        def add_and_tell(requests, *arguments):
            request = add(requests, *arguments)
            if request.result is None:
                self._asked.setdefault(request, (self.world.timeline.now, self.allocation.attempts[-1]))
            return request

        async def answer_or_hold_up(sidecar, request):
            if not self._holds_up(sidecar, request):
                return await answer(sidecar, request)
            self._held_up.append((sidecar, request))
            return await asyncio.sleep(_GIVEN_UP_S)

        return [
            *super().patches(),
            recorded_results(self._check_result),
            mock.patch.object(SaveRequests, "add", add_and_tell),
            mock.patch.object(Sidecar, "answer", answer_or_hold_up),
        ]

    # The plan for each attempt.

    def new_attempt(self, allocation):
        """Create an attempt, and plan a save just before its fault. Perhaps plan an earlier save too."""
        rng, attempt = self.rng, SavingAttempt(allocation, **self._savers)
        attempt.store_is_in_rank_0, attempt.at_step, attempt.at_stage = self._store_is_in_rank_0, [], []
        self._attempts.append(attempt)
        self._slow_node, will_fail = None, self._will_fail(attempt)
        self._plan_fault(attempt)
        if will_fail:
            self._failing.add(attempt)
        if self._disturbs_at == len(self._attempts):
            self._aim(attempt, rng.randint(*_EARLY_STEPS), self._disturb)
        elif not will_fail or rng.random() < 0.2:
            attempt.at_step.append((rng.randint(*_EARLY_STEPS), self.ask))
        if allocation.attempts:
            attempt.at_step.append((rng.randint(1, 3), lambda: self._deliver_held_up(attempt)))
        attempt.on_step = lambda: self._on_step(attempt)
        attempt.on_order = lambda trainer, stage: self._on_order(attempt, trainer, stage)
        return attempt

    def _plan_late_fault(self, attempt, fail):
        rng = self.rng
        if rng.random() < 0.25:
            slow = rng.choice(attempt.allocation.machines)
            attempt.at_step.append((self.fails_at - 5, lambda: setattr(self, "_slow_node", slow)))
        if self.fault in _AT_ONE_STEP or rng.random() < 0.3:
            attempt.at_step.append((self.fails_at - rng.randint(0, 4), self.ask))
            attempt.at_step.append((self.fails_at, lambda: self.after(_ALL_HAVE_BEATEN_S, fail)))
        else:
            self._aim(attempt, self.fails_at - 4, fail)

    def _aim(self, attempt, step, action):
        """Ask for a save at this step, and run the action once: just after a random order, or in the save."""
        actions, stage = [action], self.rng.choice(_STAGES)
        delay_s = self.rng.uniform(0, attempt.save_s if stage == Stage.SAVE and self.rng.random() < 0.5 else 0.003)

        def run():
            if actions and len(attempt.living()) == attempt.spec.world_size:
                actions.pop()()

        def begin():
            attempt.at_stage.append((stage, lambda: self.after(delay_s, run)))
            self.ask()

        attempt.at_step += [(step, begin), (step + _NO_ORDER_STEPS, run)]

    def _on_step(self, attempt):
        for process in attempt.processes if attempt.steps == 1 else ():
            process.trainer.cells[shm_layout.SAVE_EVERY_MS] = self._every_ms
            process.trainer.cells[shm_layout.COLLECTIVE_TIMEOUT_MS] = _COLLECTIVE_TIMEOUT_MS
        for step, action in attempt.at_step:
            if step == attempt.steps:
                action()

    def _on_order(self, attempt, trainer, stage):
        round_id = unpack(trainer.cells[shm_layout.SAVE_ORDER])[0]
        if self._attempt_of_round.setdefault(round_id, attempt) is not attempt:
            self.violated(OLD_ORDER)
        due = [action for aimed_at, action in attempt.at_stage if stage >= aimed_at]
        attempt.at_stage = [(aimed_at, action) for aimed_at, action in attempt.at_stage if stage < aimed_at]
        for action in due:
            action()

    # Requests.

    def ask(self):
        """Ask a random node for a save, or a save and a stop, by a signal or as `meshdog save` does."""
        rng, allocation = self.rng, self.allocation
        supervisor, stop = rng.choice(allocation.supervisors), self._stops_left > 0 and rng.random() < 0.4
        sidecar, by_signal = supervisor.sidecar, rng.random() < 0.5
        if supervisor.status is not None or supervisor.machine.frozen:
            return
        self._stops_left -= stop
        self._was_asked_to_stop |= stop
        what = ("SIGTERM" if stop else "SIGUSR1") if by_signal else f"meshdog save{' --stop' if stop else ''}"
        self.world.log(f"{supervisor.machine.name} gets {what}")
        self.count(f"asked by {what}")

        def add():
            if sidecar.running and (job := sidecar.jobs.get(allocation.spec)):
                job.saves.requests.add("requested", stop)

        if not by_signal:
            sidecar.loop.call_soon(add)
        elif stop and rng.random() < 0.5:  # A scheduler signals every node.
            for one in allocation.supervisors:
                self.after(rng.uniform(0, 0.05), one.when_awake, lambda one=one: one.receive_signal(signal.SIGTERM))
        else:
            supervisor.receive_signal(signal.SIGTERM if stop else signal.SIGUSR1)

    def _ask_during_restart(self):
        self.count("asked during a restart")
        self.ask()

    def _holds_up(self, sidecar, request):
        inner = request.request if isinstance(request, Relay) else request
        is_order = isinstance(inner, OrderSave) and inner.order.stage > Stage.CHECK
        return sidecar.machine is self._slow_node and (is_order or isinstance(request, AskForSave))

    def _deliver_held_up(self, attempt):
        """Give the new attempt the requests that were sent in the last, as TCP may after a partition."""

        async def deliver(sidecar, request):
            job = sidecar.jobs.get(attempt.spec)
            is_in_new_attempt = job and any(rank.process.launch is attempt for rank in job.live_ranks)
            self.count("old orders and requests that reached a new attempt", bool(is_in_new_attempt))
            answer = await sidecar.answer(request)
            if answer is not None and is_in_new_attempt and not isinstance(request, Relay):  # `_on_order` checks those.
                self.violated(OLD_ORDER, request)

        held_up, self._held_up = self._held_up, []
        for sidecar, request in held_up:
            if sidecar.running:
                sidecar.loop.create_task(deliver(sidecar, request))

    # Faults, disturbances and votes.

    def _count_if_saving(self, attempt, event):
        """Count an event if a request is open, or a rank is in a round."""
        is_open = any(asked_in is attempt for _, asked_in in self._asked.values())
        if is_open or any(rank.phase for rank in attempt.living()):
            self.count(f"{event} during a save")

    def _fail(self, attempt, slot):
        self._count_if_saving(attempt, "faults")
        super()._fail(attempt, slot)
        if self.rng.random() < 0.25:
            self.after(self.rng.choice([0.05, 1, 4]) * self.rng.random(), self._ask_during_restart)

    def _disturb(self):
        self._count_if_saving(self.allocation.attempts[-1], "disturbances")
        super()._disturb()

    def on_vote(self, count, vote):
        super().on_vote(count, vote)
        if (count, is_decided := count.decision is not None) not in self._voted_on:
            self._voted_on.add((count, is_decided))
            if not is_decided:
                self._count_if_saving(self.allocation.attempts[-1], "votes")
            if self.rng.random() < 0.2:
                self.after(self.rng.choice([0.002, 0.5]) * self.rng.random(), self._ask_during_restart)

    # Checks.

    def on_start(self, attempt, supervisor):
        super().on_start(attempt, supervisor)
        if supervisor.was_terminated:
            self.violated("safety: a node restarted after SIGTERM")

    def _check_result(self, request, result):
        asked_at, _ = self._asked.pop(request)
        self.world.log(f"a request ({request.reason}) ends: {result}")
        self.count("requests refused" if result.problem else "requests confirmed")
        if request.reason == "interval":
            asked_at = 0  # A save that is under way starts the interval again, so it serves this request too.
        if not result.problem and not any(one.has_saved(result, asked_at) for one in self._attempts):
            self.violated(NOT_SAVED, result)

    def _check_allocation(self, allocation, verdicts):
        super()._check_allocation(allocation, verdicts)
        for number, attempt in enumerate(allocation.attempts):
            saves = attempt.saves.values()
            whole = sum(len(save.finished) == attempt.spec.world_size for save in saves)
            self.count("saves by every rank", whole)
            self.count("saves by every rank, after a restart", whole if number else 0)
            self.count("saves that a fault cut short", len(saves) - whole)
            self.count("stops", sum(any(save.stops.values()) for save in saves))
            for round_id, save in attempt.saves.items():
                for rule in [SPLIT] * attempt.is_split(save) + [SPLIT_STOP] * save.is_split_stop:
                    if round_id not in attempt.store.missed_rounds:
                        self.violated(rule, save)
                    else:
                        self.count("saves or stops that split after the store had died")
            is_healthy = attempt not in self._failing and attempt.steps == attempt.last_step
            if self.episode == CALM and is_healthy and not self._was_asked_to_stop and not whole:
                self.violated("liveness: a healthy attempt was asked to save, and did not")
            if any(any(save.stops.values()) for save in saves) and not self._was_asked_to_stop:
                self.violated("safety: a job stopped although nobody had asked it to")

    def _has_known_outcome(self):
        return super()._has_known_outcome() and not self._was_asked_to_stop
