"""Connects the checks to torch's optimizer steps, and to the construction of DDP models."""

import contextlib
import sys
from typing import Any

from watchdog.hook import calls
from watchdog.hook.checks.compiler import Compiler


class TorchHooks:
    """Global hooks, so that nothing is added to the script's own models and optimizers, which it may pickle."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._compiler, self._backward_pass_id = Compiler(torch), torch._C._current_graph_task_id
        self._has_compiled_steps = self._has_started_fingerprints = False

    def install(self) -> None:
        with contextlib.suppress(KeyError, AttributeError):
            optimizers = sys.modules["torch.optim.optimizer"]
            optimizers.register_optimizer_step_pre_hook(self._before_step)
            optimizers.register_optimizer_step_post_hook(self._after_step)
            self._torch.nn.modules.module.register_module_module_registration_hook(self._on_submodule)

    def _on_submodule(self, parent: Any, name: str, child: Any) -> None:
        if name == "module" and isinstance(parent, self._torch.nn.parallel.DistributedDataParallel):
            with contextlib.suppress(Exception):
                if (checks := calls.checks) is not None:
                    checks.models.add_ddp(parent, child)

    def _before_step(self, optimizer: Any, *arguments: object) -> None:
        if self._compiler.is_compiling():
            # Compiled steps cannot be counted. Any others would be numbered differently on ranks that compile fewer.
            self._has_compiled_steps = True
            return
        try:
            # In a backward pass, some parameters have been updated and others have not.
            is_countable = not self._has_compiled_steps and self._backward_pass_id() < 0
            if is_countable and (checks := calls.checks) is not None:
                self._compiler.call_uncompiled(checks.before_step, optimizer)
                self._has_started_fingerprints = bool(checks.in_step)
        except Exception:
            pass

    def _after_step(self, *arguments: object) -> None:
        if not self._has_started_fingerprints or self._compiler.is_compiling():
            return
        self._has_started_fingerprints = False
        try:
            if (checks := calls.checks) is not None:
                self._compiler.call_uncompiled(checks.after_step)
        except Exception:
            pass


_installed: list[TorchHooks] = []


def install(torch: Any) -> None:
    """Install the hooks, if this is the process's first call."""
    if not _installed:
        _installed.append(TorchHooks(torch))
        _installed[0].install()
