"""Ranks that each run a training loop that calls `should_save()`, and the record of who saved where."""

from collections import defaultdict
from dataclasses import dataclass, field

from collectors.heartbeats import save_cells
from simulator.stores import BlockingRounds, Store
from simulator.training import Launch
from watchdog.common import shm_layout
from watchdog.common.save_protocol import WAIT_PHASE, SaveState, unpack
from watchdog.core.samples import Heartbeat, Phase
from watchdog.core.saves.orders import is_in_a_round
from watchdog.hook.saves.rounds import Order, Rounds

NEVER = 10**9  # As `sync_every`: the ranks make no collectives.
POLL_S = 0.02  # The longest sleep of a real rank that waits.
_FROZEN_POLL_S = 0.2  # How soon a rank notices that its machine has been thawed.


@dataclass
class Save:
    """What the ranks did in one round in which some rank saved."""

    began_at: list = field(default_factory=list)
    calls: dict = field(default_factory=dict)  # By rank, the call at which it began to save.
    finished: set = field(default_factory=set)
    stops: dict = field(default_factory=dict)  # By rank, whether it decided to exit.
    was_cut_short: bool = False  # A rank decided to exit before every rank had saved.

    @property
    def is_split_stop(self):
        return len(set(self.stops.values())) > 1 or self.was_cut_short


class Trainer:
    """One rank's training loop. Around the real `Rounds`, it does what `should_save()` and `SaveRequest` do.

    The loop is a generator, which yields the seconds to sleep, or None to sleep until it is woken.
    """

    def __init__(self, process, step_s):
        self.process, self.launch, self._step_s = process, process.launch, step_s
        self.cells = memoryview(bytearray(shm_layout.SIZE)).cast("q")
        self.rounds = Rounds(self.cells, None)  # To read and report. Decisions go through `_blocking`.
        self._blocking = BlockingRounds(self.cells, self.launch.store, process.machine)
        self._timeline, self._rng = self.launch.timeline, self.launch.world.rng
        self._loop, self._sleeps, self._is_polling, self._is_waiting = self._train(), 0, False, False
        self.in_collective = False
        self.passed = 0  # Its latest call of `should_save()` that has returned.

    def heartbeat(self, ticks):
        process, beats = self.process, self.cells[shm_layout.BEATS]
        return Heartbeat(
            beats,
            beats,
            ticks=ticks,
            waiting=self.in_collective,
            phase_changes=process.phase_changes,
            phase=process.phase,
            exit_status=process.hook_status,
            save=save_cells(self.cells),
        )

    def write_cells(self, first, values):
        for index, value in enumerate(values, first):
            self.cells[index] = value
        if first == shm_layout.SAVE_ORDER:
            self.launch.on_order(self, unpack(values[0])[1])
            if self._is_polling and self.launch.poll_s > POLL_S:
                self.wake(self._rng.uniform(0, POLL_S))

    def wake(self, after_s):
        self._sleeps += 1
        self._timeline.after(after_s, self._resume, self._sleeps)

    def _resume(self, sleep):
        process = self.process
        if sleep != self._sleeps or process.status is not None or process.error:
            return
        if process.machine.frozen:
            self.wake(_FROZEN_POLL_S)
        elif process.hung and not self._is_waiting:  # It hangs in the script's own code: in a step, or in its save.
            process.working = self.in_collective = False
        elif (after_s := next(self._loop, None)) is not None:
            self.wake(after_s)

    def _train(self):
        cells, process = self.cells, self.process
        for step in range(1, self.launch.last_step + 1):
            process.working = True
            yield self._step_s * self._rng.uniform(0.9, 1.1)
            process.working = False
            if step % self.launch.sync_every == 0:
                self.in_collective = True
                self.launch.enter_collective(self)
                yield None
                self.in_collective = False
            cells[shm_layout.BEATS] = cells[shm_layout.STEP] = step
            self.launch.record_step(step)
            yield self._rng.uniform(0, self._step_s / 20)
            cells[shm_layout.SAVE_CALLS] = step
            order = cells[shm_layout.SAVE_ORDERED] and (yield from self._should_save(step))
            self.passed = step
            if isinstance(order, Order) and (yield from self._save(order)):
                process.hook_status = shm_layout.EXIT_RETRY
                yield self._rng.choice([0.001, 0.05, 1])
                process.end(shm_layout.EXIT_RETRY)
                return
        process.end(0)

    def _should_save(self, call):
        began = self._timeline.now
        if (decision := (yield from self._blocking.decide(Rounds.at_call, call, 0))) is True:
            order = self.rounds.read_order()
            decision = yield from self._wait(Rounds.at_call, call, True, order.wait_s + order.store_wait_s)
        self.launch.longest_wait_s = max(self.launch.longest_wait_s, self._timeline.now - began)
        return decision

    def _save(self, order):
        """Save inside `with request:`, and return whether the rank exits."""
        save, slot = self.launch.saves[order.round], self.process.slot
        save.calls[slot] = self.cells[shm_layout.SAVE_CALLS]
        save.began_at.append(self._timeline.now)
        self._set_phase(Phase("save", self.cells[shm_layout.SAVE_PHASE_MS] / 1000, protected=True))
        self.rounds.report(order.round, SaveState.SAVING)
        yield self.launch.save_s * self._rng.uniform(0.5, 1)
        self._set_phase(None)
        save.finished.add(slot)
        if not order.stop:
            self.rounds.report(order.round, SaveState.SAVED)
            return False
        began = self._timeline.now
        save.stops[slot] = yield from self._wait(Rounds.should_stop, order, None, order.timeout_s + 3 * order.wait_s)
        self.launch.longest_wait_to_stop_s = max(self.launch.longest_wait_to_stop_s, self._timeline.now - began)
        save.was_cut_short |= save.stops[slot] and len(save.finished) < self.launch.spec.world_size
        self.launch.broken |= save.stops[slot]  # From now on, a daemon may end the ranks.
        return save.stops[slot]

    def _wait(self, decide, argument, undecided, limit_s):
        began, poll_s = self._timeline.now, self.launch.poll_s
        self._set_phase(Phase(WAIT_PHASE, 2 * limit_s + 1))
        self._is_waiting = True
        while (
            decision := (yield from self._blocking.decide(decide, argument, self._timeline.now - began))
        ) is undecided:
            self._is_polling = True
            yield min(0.001 + (self._timeline.now - began) / 20, POLL_S) if poll_s == POLL_S else poll_s
            self._is_polling = False
        self._is_waiting = False
        self._set_phase(None)
        return decision

    def _set_phase(self, phase):
        self.process.phase = phase
        self.process.phase_changes += 1


class Savers:
    """The part of a launch that runs `Trainer`s. They meet in a collective every `sync_every` steps, and their speeds
    differ by up to the share `spread`.

    With a `poll_s` above `POLL_S`, a rank that waits is woken by each order instead, which takes far fewer events.
    """

    last_step = NEVER

    def __init__(self, *arguments, sync_every=1, spread=0.0, save_s=1.0, poll_s=POLL_S, **options):
        super().__init__(*arguments, **options)
        self.sync_every, self.save_s, self.poll_s, self._spread = sync_every, save_s, poll_s, spread
        self.store, self.store_is_in_rank_0 = Store(self.world, self.spec.world_size), False
        self.saves = defaultdict(Save)  # By round.
        self.longest_wait_s = self.longest_wait_to_stop_s = 0.0
        self.on_order = lambda trainer, stage: None
        self._in_collective = []

    def start_training(self):
        for process in self.processes:
            process.trainer = Trainer(process, self.step_s * (1 + self.world.rng.uniform(0, self._spread)))
            process.trainer.wake(0)

    def record_step(self, step):
        self.steps = step

    def enter_collective(self, trainer):
        self._in_collective.append(trainer)
        if len(self._in_collective) == self.spec.world_size:
            arrived, self._in_collective = self._in_collective, []
            for waiting in arrived:
                waiting.wake(self.world.rng.uniform(0, 0.002))

    def on_exit(self, process):
        self.store.is_gone |= self.store_is_in_rank_0 and process.slot == 0 and process.trainer is not None
        super().on_exit(process)

    def has_called(self):
        return bool(self.processes) and all(
            p.trainer and p.trainer.cells[shm_layout.SAVE_CALLS] for p in self.processes
        )

    def is_between_saves(self):
        """Return whether every rank has finished with each round in which some rank has saved."""
        cells = (save_cells(process.trainer.cells) for process in self.living())
        return not any(unpack(one.order)[0] in self.saves and is_in_a_round(one) for one in cells)

    def is_split(self, save):
        """Return whether only some ranks saved in a round that is over, or they saved at different calls."""
        return len(save.calls) < self.spec.world_size or len(set(save.calls.values())) > 1

    def has_saved(self, result, asked_at):
        """Return whether every rank has made the save that this result reports, for a request made at `asked_at`."""
        whole = (save for save in self.saves.values() if len(save.finished) == self.spec.world_size)
        fresh = (save for save in whole if result.stopped or min(save.began_at) >= asked_at)
        return any(set(save.calls.values()) == {result.step} for save in fresh)


class SavingLaunch(Savers, Launch):
    """A launch whose ranks call `should_save()`, and train until they are stopped."""

    def _step(self):
        self.start_training()
