"""Turns torch's Flight Recorders on, and checks whether this torch's version and settings let us read them."""

import os
import sys
from collections.abc import MutableMapping

from watchdog.hook.collectives.groups import GLOO, distributed, is_on_gpu

_SIZE = "TORCH_FR_BUFFER_SIZE"
_OLD_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"  # A torch that knows both names prefers _SIZE, and warns of this one.
_SET_BY_RUN = "_MESHDOG_SIZED_RECORDER"
_DEFAULT_SIZE = "2000"  # torch's own size, in the versions that turn the recorder on by default.
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_STATUS_SINCE = (2, 5)
_NEW_NAME_SINCE = _GLOO_SINCE = (2, 8)
_ON_BY_DEFAULT_SINCE = (2, 11)


def turn_on_for_command(env: MutableMapping[str, str]) -> None:
    """Set the recorders' size for the command of `meshdog run`, unless the user has set one.

    The command's version of torch is not known yet, so `turn_on_here` adjusts the variables later.
    """
    if not (env.get(_SIZE) or env.get(_OLD_SIZE)):
        env.update({_SIZE: _DEFAULT_SIZE, _SET_BY_RUN: "1"})


def turn_on_here() -> None:
    """Turn the recorders on if this torch leaves them off. It only works before the first process group exists."""
    env, version = os.environ, _torch_version()
    if version is None or distributed() is not None:
        return
    if env.get(_OLD_SIZE):
        if env.get(_SET_BY_RUN) and env.get(_SIZE) == _DEFAULT_SIZE:
            del env[_SIZE]  # The script has set the old variable, and the default from `meshdog run` would override it.
    elif version < _ON_BY_DEFAULT_SINCE:
        env[_size_variable(version)] = env.get(_SIZE) or _DEFAULT_SIZE


def why_unreadable(backend: str) -> str | None:
    """Return why this backend's collectives cannot be read and how to fix that, or None if they can be read."""
    env, version = os.environ, _torch_version() or _ON_BY_DEFAULT_SINCE
    blocking = next((name for name in _BLOCKING_WAIT if name in env), "")
    if is_on_gpu(backend) and env.get(blocking, "").lower() in ("1", "y", "yes", "t", "true"):
        return f"under {blocking} torch does not record which have finished; unset it"
    if backend == GLOO and version < _GLOO_SINCE:
        return "this torch does not record gloo's; use torch 2.8 or later"
    if version < _STATUS_SINCE:
        return "this torch does not say which have finished; use torch 2.5 or later"
    name = _size_variable(version)
    size = env.get(name) or env.get(_OLD_SIZE)
    if size.strip() == "0" if size else version < _ON_BY_DEFAULT_SINCE:
        return f"torch's Flight Recorder is off; set {name}={_DEFAULT_SIZE} before the job starts"
    return None


def _size_variable(version: tuple[int, ...]) -> str:
    return _SIZE if version >= _NEW_NAME_SINCE else _OLD_SIZE


def _torch_version() -> tuple[int, ...] | None:
    """Return the major and minor version without importing torch, or None if there is no torch."""
    try:
        if (text := vars(sys.modules.get("torch", sys)).get("__version__")) is None:
            from importlib.metadata import version

            text = version("torch")
        return tuple(map(int, str(text).split(".")[:2]))
    except Exception:
        return None
