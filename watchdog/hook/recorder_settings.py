"""The settings and versions of torch that decide whether its Flight Recorders can be read."""

import os
import sys
from collections.abc import MutableMapping

from watchdog.hook.groups import GLOO, distributed, is_on_gpu

# The first that is set wins. Every torch reads the second.
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_DEFAULT_SIZE = "2000"  # torch's own, where the recorder is on.
_ON_BY_DEFAULT_SINCE = (2, 11)


def turn_on(env: MutableMapping[str, str]) -> None:
    """Give the recorders a size, unless the user has chosen one."""
    if not any(env.get(name) for name in _SIZE_VARIABLES):
        env[_SIZE_VARIABLES[1]] = _DEFAULT_SIZE


def turn_on_here() -> None:
    """Turn the recorders on for this process, if its torch may need that. The first process group reads the size."""
    if distributed() is None and _torch_version() < _ON_BY_DEFAULT_SINCE:
        turn_on(os.environ)


def why_unreadable(backend: str) -> str | None:
    """Return why the settings or the version of torch hide this backend's collectives, and what helps."""
    if is_on_gpu(backend):
        name = next((name for name in _BLOCKING_WAIT_VARIABLES if name in os.environ), "")
        if name and os.environ[name].lower() in ("1", "y", "yes", "t", "true"):
            return f"under {name} torch does not note which have finished; unset it"
    version = _torch_version()
    if backend == GLOO and version < (2, 8):
        return "this torch does not record gloo's; use torch 2.8 or later"
    if version < (2, 5):
        return "this torch does not say which have finished; use torch 2.5 or later"
    name = next((name for name in _SIZE_VARIABLES if os.environ.get(name)), "")
    if name and os.environ[name].strip() == "0":
        return f"torch's Flight Recorder is off; set {name}={_DEFAULT_SIZE}"
    if not name and version < _ON_BY_DEFAULT_SINCE:
        return f"torch's Flight Recorder is off; set {_SIZE_VARIABLES[1]}={_DEFAULT_SIZE} before the job starts"
    return None


def _torch_version() -> tuple[int, ...]:
    """Return (0,) while torch is not imported."""
    try:
        return tuple(map(int, str(vars(sys.modules["torch"])["__version__"]).split(".")[:2]))
    except (KeyError, ValueError):
        return (0,)
