"""A job's torch store, and the hook's real `Rounds` voting on it in simulated time."""

import copy

from watchdog.common import shm_layout
from watchdog.hook.saves.rounds import Rounds

_HOOKS_CELLS = slice(shm_layout.SAVE_STATE, shm_layout.SAVE_BEATS + 1)  # Those that `Rounds` writes.
_RESEND_S = 0.5


class Store:
    """One store for all ranks. Each way of a call takes a random time within `delay_s`."""

    def __init__(self, world, world_size, delay_s=(0.0001, 0.002)):
        self._timeline, self._rng, self._world_size = world.timeline, world.rng, world_size
        self.delay_s = delay_s
        self.is_gone = False  # Calls fail at once, as in a job with no store, or after the store's process has exited.
        self.cut_off = set()  # The machines whose calls get no answer.
        self.missed_rounds = set()  # Those with a call that came, or arrived, after it had gone.
        self._values = {}

    def vote(self, question, choice):
        return self._values.setdefault(question, choice)

    def has_every_rank(self, counter, add):
        self._values[counter] = self._values.get(counter, 0) + add
        return self._values[counter] >= self._world_size

    def call(self, machine, operation, arguments, timeout_s):
        """Yield the seconds that a call takes, and return its result, or None. A call that timed out still counts."""
        round_id = int(arguments[0].partition("/")[0])
        if self.is_gone:
            self.missed_rounds.add(round_id)
            return None
        there_s, back_s = (self._rng.uniform(*self.delay_s) for _ in range(2))
        while machine in self.cut_off:  # TCP resends the call until the network is back.
            if timeout_s <= 0:
                return None
            yield min(_RESEND_S, timeout_s)
            timeout_s -= _RESEND_S
        results, timeout_s = [], max(timeout_s, 0)

        def arrive():
            if self.is_gone:
                self.missed_rounds.add(round_id)
            else:
                results.append(operation(self, *arguments))

        self._timeline.after(there_s, arrive)
        yield min(there_s + back_s, timeout_s)
        return results[0] if results and there_s + back_s < timeout_s else None


class _NeedsTheStore(Exception):
    """Carries the arguments of `Store.call`."""


class BlockingRounds:
    """Runs a decision of `Rounds`, which may block on the store, as a generator of the seconds to sleep.

    A decision that needs the store is abandoned. Once the answer has come, it is run again from the same memory as
    before, so that it acts on what it had read before the call, as a blocked thread would.
    """

    def __init__(self, cells, store, machine):
        self._cells, self._store, self._machine = cells, store, machine
        self._copy = memoryview(bytearray(shm_layout.SIZE)).cast("q")
        self._rounds, self._answers = Rounds(self._copy, self), iter(())

    def decide(self, decision, *arguments):
        memory, answers = memoryview(self._cells.tobytes()).cast("q"), []
        while True:
            rounds, self._copy[:], self._answers = copy.copy(self._rounds), memory, iter(answers)
            try:
                result = decision(rounds, *arguments)
            except _NeedsTheStore as need:
                call = need.args
            else:
                call, self._rounds = None, rounds
            self._cells[_HOOKS_CELLS] = self._copy[_HOOKS_CELLS]
            if call is None:
                return result
            answers.append((yield from self._store.call(self._machine, *call)))

    def vote(self, question, choice, timeout_s):
        return self._answer(Store.vote, (question, choice), timeout_s) or choice

    def has_every_rank(self, counter, add, timeout_s):
        return bool(self._answer(Store.has_every_rank, (counter, add), timeout_s))

    def _answer(self, *call):
        for answer in self._answers:
            return answer
        raise _NeedsTheStore(*call)
