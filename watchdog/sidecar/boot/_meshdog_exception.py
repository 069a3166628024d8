"""Tells the sidecar of the exception that is ending a process which is not a rank yet, such as a failed import.

Like `_meshdog_boot`, this runs in any Python from 3.8 on, even one without meshdog installed.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import traceback

_WAIT_S = 0.5  # For the sidecar's answer, so that it has the exception before it learns of the exit.
# These only pass on another process's failure, or somebody's request to stop.
_NOT_A_CAUSE = {"ChildFailedError", "SignalException", "CalledProcessError", "ProcessException"}
_CONNECTION_ERRORS = {"ConnectionError", "EOFError", "TimeoutError", "gaierror", "DistError", "RendezvousError"}


def report(socket_path: str, error: Exception) -> None:
    names, calls = {base.__name__ for base in type(error).__mro__}, sys.modules.get("watchdog.hook.calls")
    if names & _NOT_A_CAUSE or (calls is not None and calls.current_client() is not None):  # A rank's hook reports it.
        return
    origin = "connection" if names & _CONNECTION_ERRORS else "own"
    frames = [(frame.f_code, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)]
    stack = [(os.path.basename(code.co_filename)[:40], line, code.co_name[:30]) for code, line in frames[:-9:-1]]
    described = {"type": type(error).__name__[:60], "message": str(error)[:200], "stack": stack, "origin": origin}
    request = {"type": "command", "name": "exception", "target": os.environ.get("RANK"), "error": described}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_WAIT_S)
        connection.connect(socket_path)
        line = json.dumps(request, ensure_ascii=False).encode(errors="replace") + b"\n"
        connection.sendall(line, socket.MSG_NOSIGNAL)
        connection.recv(1)
