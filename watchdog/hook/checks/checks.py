"""Serves `watch` and `log_loss`, and takes the readings that are due at each optimizer step and beat."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from watchdog.common import shm_layout
from watchdog.common.stderr import print_notice_once
from watchdog.hook.checks import loss_values
from watchdog.hook.checks.fingerprints import Fingerprint
from watchdog.hook.checks.losses import LoggedLoss, Losses
from watchdog.hook.checks.models import Models
from watchdog.hook.checks.outbox import Outbox
from watchdog.hook.checks.schedule import Schedule
from watchdog.hook.checks.transfers import Transfers, is_capturing
from watchdog.hook.checks.watched_model import WatchedModel
from watchdog.hook.collectives import groups
from watchdog.hook.isolation.unpatched import time

_FIRST_COMPARED_LOSS = 3  # The schedule would skip it, and it is the first with enough losses before it.
_MAX_AWAITING_STEP = 4096


class Checks:
    """One rank's checks. `finish_readings` and `outbox` are for the hook's thread, and the rest for the trainer's."""

    def __init__(self, cells: memoryview) -> None:
        self.models, self.outbox = Models(cells), Outbox()
        self._cells = cells
        self._transfers, self._losses = Transfers(), Losses(self.outbox)
        self._in_step: list[Fingerprint] = []  # Started before the optimizer's step, and sent after it.
        self._loss_schedule, self._loss_count = Schedule(), 0
        self._logs_before_beat = False  # The script's loop logs a step's loss before it beats with that step.
        self._awaiting_step: list[LoggedLoss] = []

    def watch(self, model: Any, group: Any) -> None:
        torch = sys.modules.get("torch")
        if group is not None and not (torch and isinstance(group, torch.distributed.ProcessGroup)):
            print_notice_once(f"watch() ignores its group, of type {type(group).__name__}; pass a process group")
            group = None
        for module in model if isinstance(model, (list, tuple)) else [model]:
            if torch is not None and isinstance(module, torch.nn.Module):
                self.models.add(module._modules.get("_orig_mod", module), group)  # Without torch.compile's wrapper.
            else:
                print_notice_once(f"watch() ignores a value of type {type(module).__name__}; pass a torch.nn.Module")

    def before_step(self, optimizer: Any) -> None:
        now = time.monotonic()
        for model in self.models.trained_by(optimizer):
            if model.count_step(optimizer, now):
                self._send(self._start(model, WatchedModel.first_shards))
                self._in_step += self._start(model, WatchedModel.before_step)

    def after_step(self) -> None:
        """Add the gradients now, because an optimizer that is given a closure has none before its step."""
        if self._in_step:
            started, self._in_step = self._in_step, []
            for fingerprint in started:
                _run_eagerly(fingerprint.add_gradients)
            self._send(started)

    def after_beat(self) -> None:
        cells = self._cells
        while self._awaiting_step:
            logged = self._awaiting_step.pop()
            logged.step, logged.awaits_step = self._step(), False
        # An automatic beat may come in the middle of a step, from an optimizer inside another.
        if cells[shm_layout.AUTOMATIC] != cells[shm_layout.BEATS]:
            for model in self.models.all():
                if model.count_beat(sys.modules["torch"], time.monotonic()):
                    self._send(self._start(model, WatchedModel.at_beat))

    @staticmethod
    def _start(model: WatchedModel, start: Callable[[WatchedModel, Any], list[Fingerprint]]) -> list[Fingerprint]:
        torch = sys.modules["torch"]
        if groups.distributed() is None or is_capturing(torch):
            return []
        return _run_eagerly(partial(start, model, torch)) or []

    def _send(self, fingerprints: list[Fingerprint]) -> None:
        for fingerprint in fingerprints:
            _run_eagerly(partial(fingerprint.send, self._transfers, self.outbox))

    def _step(self) -> int | None:
        return None if (step := self._cells[shm_layout.STEP]) == shm_layout.NO_STEP else step

    def log_loss(self, loss: Any, step: int | None) -> None:
        self._loss_count += 1
        index, now = self._loss_count, time.monotonic()
        if index == 1:
            self._logs_before_beat = self._step() is None
        logged = LoggedLoss(index, now, self._cells[shm_layout.SAVE_CALLS], self._step() if step is None else step)
        if step is None and self._logs_before_beat and len(self._awaiting_step) < _MAX_AWAITING_STEP:
            logged.step, logged.awaits_step = None if logged.step is None else logged.step + 1, True
            self._awaiting_step.append(logged)
        is_due = self._loss_schedule.is_due(index, now) or index == _FIRST_COMPARED_LOSS
        if is_due and index >= _FIRST_COMPARED_LOSS and groups.distributed() is not None:
            with contextlib.suppress(Exception):
                logged.groups = self.models.data_parallel_groups(search_heap=index == _FIRST_COMPARED_LOSS)
        if not loss_values.transfer(loss, self._transfers, partial(self._losses.add, logged)):
            print_notice_once(f"log_loss() ignores a value of type {type(loss).__name__}; pass a number or a tensor")

    def finish_readings(self) -> None:
        """Put the readings whose values have arrived in the outbox."""
        self._transfers.deliver()
        self._losses.report_nonfinite(time.monotonic())


def _run_eagerly(call: Callable[[], Any]) -> Any:
    """Return the result of a call that is hidden from autograd and `torch.compile`, or None if it fails."""
    torch = sys.modules["torch"]
    with contextlib.suppress(Exception), torch.no_grad():
        return torch._dynamo.disable(call)() if "torch._dynamo" in sys.modules else call()
    return None
