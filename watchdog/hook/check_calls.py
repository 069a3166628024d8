"""The calls of the trainer API that check whether a job trains rightly: `watch` and `log_loss`.

Importing this module must stay cheap, as with `calls`.
"""

from __future__ import annotations

import sys

from watchdog.hook import calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from watchdog.hook.checks.checks import Checks


def watch(model: object, group: object = None) -> None:
    """Warn if copies of the model's parameters that should be equal come to differ. Optional.

    Call it once, on every rank, when the weights have been loaded. DDP's process group and DTensor placements say
    which ranks hold copies. It never raises, adds no collective, and never waits for the GPU.

    Args:
        model: A `torch.nn.Module`, or a list of them. If DDP wraps it, pass the wrapper or the module.
        group: A process group whose ranks hold copies of the parameters that neither DDP nor DTensor describes.
    """
    try:
        if not _is_compiling() and (checks := start_checks()) is not None:
            if (torch := sys.modules.get("torch")) is not None:
                from watchdog.hook.checks import torch_hooks

                torch_hooks.install(torch)
            _call_uncompiled(checks.watch, model, group)
    except Exception:
        pass


def log_loss(loss: object, step: object = None) -> None:
    """Warn if the loss is NaN or infinite, or is the very same as another data-parallel rank's. Optional.

    It never raises, and never waits for the GPU. In compiled code and in a graph capture it does nothing.

    Args:
        loss: This rank's own loss, before it is averaged over ranks or scaled by a gradient scaler: a number or a
            tensor. Of several values, the mean is used. None is ignored.
        step: The step to name in a warning. By default it is that of the beat in the same pass of the loop.
    """
    if loss is None or _is_compiling():
        return
    try:
        if (checks := calls.checks or start_checks()) is not None:
            _call_uncompiled(checks.log_loss, loss, None if step is None else _label_of(step))
    except Exception:
        pass


def _label_of(step: object) -> int | None:
    return label if abs(label := calls.label_of(step)) < 2**63 else None


def _is_compiling() -> bool:
    return bool(getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)())


def _call_plainly(call: Callable[..., None], *arguments: object) -> None:
    """Serve as `_call_uncompiled` until the script has imported torch's compiler."""
    global _call_uncompiled
    if "torch._dynamo" not in sys.modules:
        call(*arguments)
        return
    from watchdog.hook.checks.compiler import Compiler

    _call_uncompiled = Compiler(sys.modules["torch"]).call_uncompiled
    _call_uncompiled(call, *arguments)


_call_uncompiled: Callable[..., None] = _call_plainly


def start_checks() -> Checks | None:
    """Connect the rank's checks to its beats and steps, and return them, unless the hook or the checks are off."""
    client = calls.started_client()
    checks = None if client is None else client.checks()
    if checks is not None:
        calls.checks, calls.after_beat = checks, after_beat
    return checks


def after_beat() -> None:
    """Take the readings that are due at a beat. This never raises."""
    if _is_compiling():
        return
    try:
        if (checks := calls.checks) is not None:
            _call_uncompiled(checks.after_beat)
    except Exception:
        pass
