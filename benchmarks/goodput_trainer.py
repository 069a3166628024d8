"""The trainer of goodput.py: `goodput_trainer.py TOOL BACKEND`, in a folder that has `schedule.json`.

A fault happens once. A pause comes again in every attempt until it has run to its end, as an evaluation would.
"""

import contextlib
import gc
import hashlib
import json
import os
import queue
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Every optimizer imports this. Later, the import could count towards a tool's timeout.
import torch.distributed as dist
from goodput_events import log_event
from goodput_schedule import DECLARED_S, DECLARED_TIMEOUT_S, PAUSES, SAVE_EVERY, SAVE_S, STEP_S, STEPS, UNDECLARED_S
from goodput_tools import TOOLS, Tool
from torch.nn.utils import parameters_to_vector

_EVENTS, _CHECKPOINT = Path("events"), Path("checkpoint")
_POLL_S = 0.05  # Of the hang that polls for something which never comes.


class Attempt:
    """Training from the latest checkpoint on. The model is on the CPU, because the stand-in GPU computes nothing."""

    def __init__(self, tool: Tool, backend: str) -> None:
        self._tool, self._rank, self._step = tool, int(os.environ["RANK"]), 0
        self._log("entered")
        self._schedule = {int(step): entry for step, entry in json.loads(Path("schedule.json").read_text()).items()}
        self._device = torch.device("cuda:0" if backend == "nccl" else "cpu")
        dist.init_process_group(backend)
        torch.manual_seed(0)
        self._model = torch.nn.Linear(32, 32)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01, momentum=0.9)
        self._patient_group = dist.new_group(timeout=timedelta(seconds=DECLARED_TIMEOUT_S))
        self._step = tool.resume(self._model, self._optimizer, self._load)
        self._meet(self._patient_group)  # The ranks may start further apart than the short timeout allows.
        self._group = dist.new_group(timeout=tool.timeout)
        self._meet(self._group)

    def train(self) -> None:
        self._tool.start()
        self._log("resumed")
        while self._step < STEPS:
            self._follow_schedule()
            has_notice = self._take_step()
            self._step += 1
            self._log("stepped")
            self._tool.after_step(self._step, self._save)
            if has_notice or (self._step % SAVE_EVERY == 0 and self._step < STEPS):
                self._save()
            if has_notice:
                self._tool.stop()
        weights = parameters_to_vector(self._model.parameters()).detach().numpy()
        self._log("done", hashlib.sha256(weights.tobytes()).hexdigest())
        self._meet(self._group)

    def _log(self, name: str, detail: str = "") -> None:
        log_event(_EVENTS, name, self._rank, self._step, detail)

    def _sum(self, values: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        dist.all_reduce(values := values.to(self._device), group=group)
        return values.cpu()

    def _meet(self, group: dist.ProcessGroup) -> None:
        self._sum(torch.zeros(1), group)

    def _take_step(self) -> bool:
        """Train on this step's own batch, and return whether any rank has notice of a preemption."""
        time.sleep(STEP_S)
        generator = torch.Generator().manual_seed(self._step * dist.get_world_size() + self._rank)
        inputs, targets = torch.randn(2, 8, 32, generator=generator)
        self._optimizer.zero_grad()
        torch.nn.functional.mse_loss(self._model(inputs), targets).backward()
        gradients = [parameter.grad for parameter in self._model.parameters()]
        parts = [*(gradient.flatten() for gradient in gradients), torch.tensor([float(self._tool.has_notice)])]
        *sums, notices = self._sum(torch.cat(parts), self._group).split([len(part) for part in parts])
        for gradient, total in zip(gradients, sums, strict=True):
            gradient.copy_(total.view_as(gradient))
        self._optimizer.step()
        return bool(notices)

    def _save(self) -> None:
        time.sleep(SAVE_S)
        if self._rank == 0:
            torch.save((self._model.state_dict(), self._optimizer.state_dict(), self._step), f"{_CHECKPOINT}.part")
            os.replace(f"{_CHECKPOINT}.part", _CHECKPOINT)
        self._meet(self._group)
        self._log("saved")

    def _load(self) -> int:
        if not _CHECKPOINT.exists():
            return 0
        weights, momentum, step = torch.load(_CHECKPOINT)
        self._model.load_state_dict(weights)
        self._optimizer.load_state_dict(momentum)
        return step

    def _follow_schedule(self) -> None:
        kind, rank = self._schedule.get(self._step, ("", None))
        is_due = rank == self._rank and not (past := Path(f"past-{self._step}")).exists()
        if kind in PAUSES:
            is_declared = kind.startswith("declared")
            with self._tool.declared_pause() if is_declared else contextlib.nullcontext():
                if is_due:
                    self._log("pausing", kind)
                    _pause(DECLARED_S if is_declared else UNDECLARED_S, kind.endswith("computing"))
                    past.touch()
                    self._log("paused", kind)
                if is_declared:
                    self._meet(self._patient_group)
        elif is_due:
            past.touch()
            self._log("fault", kind)  # For a preemption, the benchmark reads this and sends the notice.
            _fail(kind)


def _pause(seconds: float, is_computing: bool) -> None:
    until = time.monotonic() + seconds
    while is_computing and time.monotonic() < until:
        sum(range(1000))
    time.sleep(max(0, until - time.monotonic()))


def _fail(kind: str) -> None:
    match kind:
        case "exception":
            raise RuntimeError("a failure that passes")
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "deadlock":
            queue.Queue().get()
        case "polling":
            while True:
                time.sleep(_POLL_S)


def main() -> None:
    gc.freeze()  # Otherwise collecting torch's objects adds a second to the exit of a rank, under any tool.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked rank inherits torchrun's handler.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    tool = TOOLS[sys.argv[1]]()
    tool.run(lambda: Attempt(tool, sys.argv[2]).train())


if __name__ == "__main__":
    main()
