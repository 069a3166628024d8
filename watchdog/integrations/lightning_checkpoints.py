"""Writes the checkpoint for a save request with Lightning's trainer, without putting the previous one at risk.

Lightning writes a file in the temporary folder and copies it over the old one, and writes a sharded checkpoint in
place. SIGKILL may cut either short, so the checkpoint gets its name only once it is complete.
"""

import os
from typing import Any

from watchdog.common.stderr import print_notice
from watchdog.hook.saves.requests import SaveRequest

_PARTIAL = "meshdog.partial"  # `ckpt_path="last"` does not find this name.


class _NotSaved(Exception):
    """The save has failed at a point where no rank waits for another, so training can go on."""


def save(trainer: Any, request: SaveRequest) -> None:
    """Serve the request. Every rank must call this."""
    try:
        with request:
            _save(trainer, is_quiet=request.reason == "interval")
    except _NotSaved as error:
        if trainer.is_global_zero:
            print_notice(f"the checkpoint was not saved: {error}")


def _save(trainer: Any, is_quiet: bool) -> None:
    path = _path(trainer)
    partial = os.path.join(os.path.dirname(path), _PARTIAL)
    problem = _prepare(partial) if trainer.is_global_zero else ""
    path, partial, problem = trainer.strategy.broadcast((path, partial, problem))
    if problem:
        raise _NotSaved(problem)
    trainer.save_checkpoint(partial)
    try:
        _wait_until_written(trainer.strategy.checkpoint_io)
        if trainer.is_global_zero:
            _replace(partial, path)
    except Exception as error:
        raise _NotSaved(error) from error
    if trainer.is_global_zero and not is_quiet:
        print_notice(f"the checkpoint of step {trainer.global_step} is in {path}")


def _path(trainer: Any) -> str:
    """Return a path at which `ckpt_path="last"` looks, or with no `ModelCheckpoint` one in `default_root_dir`."""
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "CHECKPOINT_NAME_LAST") and callback.dirpath:
            return os.path.join(callback.dirpath, f"{callback.CHECKPOINT_NAME_LAST}-meshdog{callback.FILE_EXTENSION}")
    return os.path.join(trainer.default_root_dir, "last-meshdog.ckpt")


def _file_system(path: str) -> Any:
    import fsspec  # type: ignore[import-untyped, import-not-found, unused-ignore]

    return fsspec.core.url_to_fs(path)[0]


def _prepare(partial: str) -> str:
    """Remove what a save that was cut short has left, and try the folder. Return the problem, if there is one."""
    try:
        files = _file_system(partial)
        files.makedirs(os.path.dirname(partial), exist_ok=True)
        if not files.exists(partial):
            files.touch(partial)
        files.rm(partial, recursive=True)
    except Exception as error:
        return f"cannot write in {os.path.dirname(partial)}: {error}; set dirpath of ModelCheckpoint to a writable one"
    return ""


def _wait_until_written(plugin: Any) -> None:
    """Wait for an `AsyncCheckpointIO`, and raise its error. It has one thread, so a new task ends after the others."""
    while plugin is not None:
        if (executor := getattr(plugin, "_executor", None)) is not None:
            executor.submit(lambda: None).result()
        if isinstance(error := getattr(plugin, "_error", None), BaseException):
            raise error
        plugin = getattr(plugin, "checkpoint_io", None)


def _replace(partial: str, path: str) -> None:
    """Rename a checkpoint. A folder cannot replace another at once, so the old one first gets another "last" name."""
    files = _file_system(path)
    if not files.exists(partial):
        raise FileNotFoundError(f"the CheckpointIO plugin has not written {partial}; call should_save() yourself")
    previous = "-previous".join(os.path.splitext(path))
    if files.exists(path) and (files.isdir(path) or files.isdir(partial)):
        if files.exists(previous):
            files.rm(previous, recursive=True)
        files.mv(path, previous, recursive=True)
    files.mv(partial, path, recursive=files.isdir(partial))
    if files.exists(previous):
        files.rm(previous, recursive=True)
