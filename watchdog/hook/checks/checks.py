"""Serves `watch` and `log_loss`, and takes the readings that are due at each optimizer step and beat."""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from watchdog.common import shm_layout
from watchdog.common.stderr import print_notice_once
from watchdog.hook.checks import copies, loss_values
from watchdog.hook.checks.fingerprints import Fingerprint
from watchdog.hook.checks.losses import LoggedLoss, Losses
from watchdog.hook.checks.models import Models, uncompiled
from watchdog.hook.checks.outbox import Outbox
from watchdog.hook.checks.schedule import Schedule
from watchdog.hook.checks.transfers import Transfers, is_capturing
from watchdog.hook.checks.watched_model import WatchedModel
from watchdog.hook.collectives import groups
from watchdog.hook.isolation.unpatched import time

_FIRST_COMPARED_LOSS = 3  # The schedule would skip it, and it is the first with enough losses before it.
# A reading covers several losses, so one just after the data became the same shows nothing. If steps are slow, the
# next that is due would come too late, so a few more are taken at once.
_FOLLOWING_LOSSES, _SLOW_STEP_S = 2, 0.5
_MAX_AWAITING_STEP = 4096
_MAX_CALLERS = 16  # How far above an optimizer's hook its caller is sought.


class Checks:
    """One rank's checks. `finish_readings` and `outbox` are for the hook's thread, and the rest for the trainer's."""

    def __init__(self, cells: memoryview) -> None:
        self.models, self.outbox = Models(cells), Outbox()
        self._cells = cells
        self._transfers, self._losses = Transfers(), Losses(self.outbox)
        self.in_step: list[Fingerprint] = []  # Started before the optimizer's step, and sent after it.
        self._loss_schedule, self._loss_count = Schedule(), 0
        self._last_due_loss = (0, 0.0)  # Its index and time.
        self._logs_before_beat = False  # The script's loop logs a step's loss before it beats with that step.
        self._awaiting_step: list[LoggedLoss] = []
        self._has_trained = False  # Since the last call of `watch`.
        self._graph_nodes = 0  # How many autograd had made by that call.

    def watch(self, model: Any, group: Any) -> None:
        torch = sys.modules.get("torch")
        if group is not None and not (torch and isinstance(group, torch.distributed.ProcessGroup)):
            print_notice_once(f"watch() ignores its group, of type {type(group).__name__}; pass a process group")
            group = None
        for module in model if isinstance(model, (list, tuple)) else [model]:
            if torch is not None and isinstance(module, torch.nn.Module):
                self.models.add(uncompiled(module), group)
                self._has_trained, self._graph_nodes = False, _graph_nodes(torch)
            else:
                print_notice_once(f"watch() ignores a value of type {type(module).__name__}; pass a torch.nn.Module")
        self.models.all()  # Now, while the script still holds the wrappers.

    def before_step(self, optimizer: Any) -> None:
        if (models := self.models.known_to_be_trained_by(optimizer)) is None:
            # torch's `get_state_dict` makes a step that changes nothing, often before the weights have been loaded.
            if _is_called_by("_init_optim_state"):
                return
            models = self.models.trained_by(optimizer)
        now, self._has_trained = time.monotonic(), True
        for model in models:
            if model.count_step(optimizer, now):
                if _is_called_by("_maybe_opt_step"):  # A scaler, which may be freed before its overflow is seen.
                    self._losses.record_scaler()
                self._send(self._start(model, WatchedModel.first_shards))
                self.in_step += self._start(model, WatchedModel.before_step)

    def after_step(self) -> None:
        """Add the gradients now, because an optimizer that is given a closure has none before its step."""
        if self.in_step:
            started, self.in_step = self.in_step, []
            for fingerprint in started:
                _without_autograd(fingerprint.add_gradients)
            self._send(started)

    def after_beat(self) -> None:
        cells = self._cells
        # An automatic beat may come in the middle of a step, from an optimizer inside another.
        is_scripts = cells[shm_layout.AUTOMATIC] != cells[shm_layout.BEATS]
        while self._awaiting_step:
            logged = self._awaiting_step.pop()
            logged.step, logged.awaits_step = self._step() if is_scripts else None, False
        if not (is_scripts and (models := self.models.all())):
            return
        # While a script loads weights or evaluates, copies may differ.
        self._has_trained = self._has_trained or self._shows_training(sys.modules["torch"], models)
        if self._has_trained and sys.modules["torch"].is_grad_enabled():
            for model in models:
                if model.count_beat(time.monotonic()):
                    self._send(self._start(model, WatchedModel.at_beat))

    def _shows_training(self, torch: Any, models: list[WatchedModel]) -> bool:
        """Return whether a forward or backward pass has been run since the last call of `watch`."""
        # Loading an FSDP2 model adds to autograd's graph too.
        is_sharded = any(copies.is_fsdp(model.module()) for model in models)
        has_run_forward = not is_sharded and _graph_nodes(torch) != self._graph_nodes
        return has_run_forward or any(model.has_a_gradient() for model in models)

    @staticmethod
    def _start(model: WatchedModel, start: Callable[[WatchedModel, Any], list[Fingerprint]]) -> list[Fingerprint]:
        torch = sys.modules["torch"]
        if groups.distributed() is None or is_capturing(torch):
            return []
        return _without_autograd(partial(start, model, torch)) or []

    def _send(self, fingerprints: list[Fingerprint]) -> None:
        for fingerprint in fingerprints:
            _without_autograd(partial(fingerprint.send, self._transfers, self.outbox))

    def _step(self) -> int | None:
        """Return the step that the script gave its last beat, if any."""
        step = self._cells[shm_layout.STEP]
        return None if step == shm_layout.NO_STEP or shm_layout.beats_are_automatic(self._cells) else step

    def log_loss(self, loss: Any, step: int | None) -> None:
        self._loss_count, self._has_trained = self._loss_count + 1, True
        index, now = self._loss_count, time.monotonic()
        if index == 1:
            self._logs_before_beat = self._step() is None
        logged = LoggedLoss(index, now, self._cells[shm_layout.SAVE_CALLS], self._step() if step is None else step)
        if step is None and self._logs_before_beat and len(self._awaiting_step) < _MAX_AWAITING_STEP:
            logged.step, logged.awaits_step = None if logged.step is None else logged.step + 1, True
            self._awaiting_step.append(logged)
        if self._is_loss_due(index, now) and index >= _FIRST_COMPARED_LOSS and groups.distributed() is not None:
            with contextlib.suppress(Exception):
                logged.groups = self.models.data_parallel_groups(search_heap=index == _FIRST_COMPARED_LOSS)
        if not loss_values.transfer(loss, self._transfers, partial(self._losses.add, logged)):
            print_notice_once(f"log_loss() ignores a value of type {type(loss).__name__}; pass a number or a tensor")

    def _is_loss_due(self, index: int, now: float) -> bool:
        if self._loss_schedule.is_due(index, now) or index == _FIRST_COMPARED_LOSS:
            self._last_due_loss = index, now
            return True
        steps, seconds = index - self._last_due_loss[0], now - self._last_due_loss[1]
        return steps <= _FOLLOWING_LOSSES and seconds > steps * _SLOW_STEP_S

    def finish_readings(self) -> None:
        """Put the readings whose values have arrived in the outbox."""
        self._transfers.deliver()
        self._losses.report_nonfinite(time.monotonic())


def _graph_nodes(torch: Any) -> int:
    """Return how many nodes autograd has made on this thread, or 0 if this torch does not tell."""
    return int(getattr(torch.autograd, "_get_sequence_nr", int)())


def _is_called_by(function: str) -> bool:
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), _MAX_CALLERS)
    return any(frame.f_code.co_name == function for frame, _ in callers)


def _without_autograd(call: Callable[[], Any]) -> Any:
    """Return the result of a call that is hidden from autograd, or None if it fails."""
    with contextlib.suppress(Exception), sys.modules["torch"].no_grad():
        return call()
    return None
