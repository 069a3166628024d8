"""Writes the reason for a job's end to torchrun's error file and to Kubernetes' termination log."""

import contextlib
import json
import os
import sys
import time

_TERMINATION_LOG = "/dev/termination-log"
_TERMINATION_BYTES = 4096
_OURS = "meshdog: "
_written: dict[str, str] = {}


def _termination_log() -> str | None:
    chosen = os.environ.get("MESHDOG_TERMINATION_LOG")
    return chosen or (_TERMINATION_LOG if os.path.isfile(_TERMINATION_LOG) else None)


def write(text: str, recoverable: bool = False) -> None:
    """Write the reason for torchrun and for Kubernetes. `recoverable` says whether the job should be retried."""
    with contextlib.suppress(OSError):
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            if recoverable and "flytekit" in sys.modules:  # Flyte retries the task if this file exists.
                open(os.path.join(os.path.dirname(path), "recoverable_error"), "w").close()
            if not os.path.exists(path):  # Keep an error file that the trainer wrote.
                _write_error_file(path, text)
    write_for_kubernetes(text)


def restore() -> None:
    """Write our error file again. torch's `@record` may have replaced it with an exception that our signal caused."""
    for path, text in list(_written.items()):
        with contextlib.suppress(OSError):
            _write_error_file(path, text)


def _write_error_file(path: str, text: str) -> None:
    """Write torchrun's error file atomically, because torchrun raises an exception on a malformed one."""
    extra = {"py_callstack": text, "timestamp": str(int(time.time()))}
    with open(draft := f"{path}.meshdog", "w") as file:
        json.dump({"message": {"message": text.partition("\n")[0], "extraInfo": extra}}, file)
    os.replace(draft, path)
    _written[path] = text


def write_for_kubernetes(text: str) -> None:
    if path := _termination_log():  # The file is a mount point, so it cannot be replaced by a rename.
        with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(text.encode(errors="replace")[:_TERMINATION_BYTES].decode(errors="ignore").encode())
            file.truncate()


def clear_earlier() -> None:
    """Empty the termination log if we wrote it: a new attempt has begun in this container, and may succeed."""
    if (path := _termination_log()) and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            if file.read(len(_OURS)) == _OURS.encode():
                file.truncate(0)
