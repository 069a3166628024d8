"""Launches whose ranks send readings as hooks do, and the ways in which such a launch can train wrongly."""

import random
from dataclasses import dataclass

import msgspec

from simulator.training import Launch
from watchdog.common.check_protocol import HASH_CHARS, CheckKind, Source
from watchdog.core.checks.readings import HookReadings
from watchdog.hook.checks.outbox import Outbox, digest_of, id_of
from watchdog.hook.checks.schedule import Schedule

PARAMETERS = ["embed.weight", "head.weight"]  # A drift changes the last.
_EAGER_S, _EAGER_EVERY_S, _SEND_EVERY_S = 10, 0.3, 0.9  # A hook sends what is ready, at first more often.
_SKEW_S = 0.05  # Nodes reach the same point of a step up to this far apart.
_LOSS_AT, _OPTIMIZER_AT = 0.3, 0.95  # As shares of a step.
_FIRST_STEP, _COLLECTIVES_PER_STEP = 120_000, 97  # A resumed run, so that its numbers take as many bytes as real ones.
_RECOVERED_LOSSES, _RECOVERED_S = 3, 10


@dataclass(frozen=True)
class Layout:
    """Which ranks hold copies. With `shards` of 1 it is DDP. Otherwise it is HSDP, with so many shards in a row."""

    shards: int = 1

    def copies(self, rank, size):
        return range(rank % self.shards, size, self.shards)

    def other_shards(self, rank):
        return range(first := rank - rank % self.shards, first + self.shards)


DDP, HSDP = Layout(), Layout(8)


class Hook:
    """Stands in for the part of a rank's hook that sends readings."""

    def __init__(self, process, rng):
        self.outbox, self._process = Outbox(), process
        self._phase_s, self._is_due, self._rank = rng.uniform(0, _SEND_EVERY_S), False, None

    def connect(self, rank):
        self._rank = rank
        self.outbox.send_again()
        self.send_soon()

    def send_soon(self):
        if not self._is_due:
            timeline, self._is_due = self._process.launch.timeline, True
            every_s = _EAGER_EVERY_S if timeline.now - self._process.started_at < _EAGER_S else _SEND_EVERY_S
            timeline.after((self._phase_s - timeline.now) % every_s, self._on_tick)

    def _on_tick(self):
        self._is_due = False
        self.send()

    def send(self):
        if self._rank is not None and self._rank.daemon.running and (sent := self.outbox.take()):
            self._rank.daemon.loop.call_soon(self._rank.readings.add, msgspec.convert(sent, HookReadings))


class ReadingLaunch(Launch):
    """A launch that watches its model and logs its loss. Each node's ranks share the hook's real schedules.

    Faults are set through its attributes, and apply from the next reading. The ranks of `silent` machines take none.
    """

    def __init__(self, world, spec, machines, step_s, layout=DDP, silent=(), end_on=(), **options):
        super().__init__(world, spec, machines, step_s, **options)
        self.layout, self.end_on, self._silent = layout, end_on, silent
        self.skew_s = min(_SKEW_S, step_s / 2)
        self.drifting = ()  # Ranks with weights of their own.
        self.data_of = lambda rank: rank  # Ranks for which this is equal have the same losses.
        self.nan_rank = None  # Its losses are NaN, and from the next step so are those of all ranks.
        self.weights_taken_at = None  # When a rank last took a fingerprint of its weights.
        self._nan, self._finite_from, self._seed = None, None, world.rng.random()
        self._rng, self._ids, self._nodes = random.Random(self._seed), {}, []

    def _start(self, machine, slots, import_s):
        super()._start(machine, slots, import_s)
        processes = self.processes[-len(slots) :]
        for process in processes:
            process.end_on = self.end_on
            process.hook = None if machine in self._silent else Hook(process, self._rng)
        if machine not in self._silent:
            self._nodes.append((processes, {kind: Schedule() for kind in "lwf"}))

    def _step(self):
        """Plan the readings of the step that begins. Even a broken launch trains on until it loses a rank."""
        if not any(process.holds_up for process in self.processes):
            self.steps, self.stepped_at = self.steps + 1, self.timeline.now
            self._read(CheckKind.FEW_AT_BEAT, self.steps, 0)
            self._read(CheckKind.LOSSES, self.steps, _LOSS_AT * self.step_s)
            self._read(CheckKind.WEIGHTS, self.steps - 1, _OPTIMIZER_AT * self.step_s)
            self.timeline.after(_LOSS_AT * self.step_s, self._follow_nan, self.steps)
        if any(process.status is None for process in self.processes):
            self.timeline.after(self.step_s, self._step)

    def _read(self, kind, index, after_s):
        for processes, schedules in self._nodes:
            delay_s = after_s + self._rng.random() * self.skew_s
            is_due = schedules[kind].is_due(index, self.timeline.now + delay_s)
            if (is_due and index > 3) or index == 3 if kind == CheckKind.LOSSES else is_due:
                self.timeline.after(delay_s, self._take, processes, kind, index, self.steps)

    def _take(self, processes, kind, index, step):
        for process in processes:
            if process.status is None and not process.machine.frozen:
                add = self._add_losses if kind == CheckKind.LOSSES else self._add_weights
                add(process.hook.outbox, process.slot, kind, index, step)
                process.hook.send_soon()

    def _digest(self, *parts):
        return digest_of(ascii((self._seed, parts)).encode())

    def _place(self, kind, rank, group):
        if (kind, group) not in self._ids:
            self._ids[kind, group] = id_of(kind, group)
        next_rank = group[(group.index(rank) + 1) % len(group)]
        return {"check": self._ids[kind, group], "kind": kind, "rank": rank, "size": len(group), "next_rank": next_rank}

    def _add_weights(self, outbox, rank, kind, index, step):
        copies, own = self.layout.copies(rank, self.spec.world_size), rank + 1 if rank in self.drifting else 0
        fields = {"index": index, "step": _FIRST_STEP + step, "save_calls": step}
        fields |= {"collectives": step * _COLLECTIVES_PER_STEP, "digest": self._digest(kind, index, copies[0], own)}
        fields["source"] = Source.DDP if self.layout == DDP else Source.DTENSOR
        fields["hashes"] = f"{0:0{HASH_CHARS}x}{own:0{HASH_CHARS}x}"
        if kind == CheckKind.WEIGHTS:
            fields["gradient"], self.weights_taken_at = self._digest("gradient", index, copies[0]), self.timeline.now
        else:
            fields["updates"] = index
        if len(copies) > 1:
            outbox.add(fields | self._place(kind, rank, copies), PARAMETERS)
        if index == 0 and len(shards := self.layout.other_shards(rank)) > 1:
            outbox.add(fields | self._place(CheckKind.SHARDS, rank, shards), PARAMETERS)

    def _add_losses(self, outbox, rank, kind, index, step):
        fields = {"index": index, "step": _FIRST_STEP + step, "losses": 3 if index % 8 else 5}
        fields["digest"] = self._digest(kind, index, self.data_of(rank))
        for group in (self.layout.other_shards(rank), self.layout.copies(rank, self.spec.world_size)):
            if len(group) > 1 and self.nan_rank is None:
                outbox.add(fields | self._place(kind, rank, group), [])

    def _follow_nan(self, step):
        if self.nan_rank is not None:
            self._nan, self._finite_from = self._nan or (self.nan_rank, step), None
            if step <= self._nan[1] + 1:
                self._report_nan(step, is_over=False)
        elif self._nan is not None:
            first, at = self._finite_from = self._finite_from or (step, self.timeline.now)
            if step - first + 1 >= _RECOVERED_LOSSES and self.timeline.now - at >= _RECOVERED_S:
                self._report_nan(step, is_over=True)
                self._nan = None

    def _report_nan(self, step, is_over):
        origin, began = self._nan
        for process in self.processes:
            if process.hook is not None and (index := began + (process.slot != origin)) <= step:
                fields = {"index": index, "step": _FIRST_STEP + index, "save_calls": index - 1, "is_over": is_over}
                process.hook.outbox.set_nonfinite(fields)
                process.hook.send_soon()
