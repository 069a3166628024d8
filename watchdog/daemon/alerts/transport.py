"""One try at one target. These calls block, so the daemon makes them in a thread."""

import base64
import contextlib
import errno
import json
import math
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import msgspec

from watchdog.core import fmt
from watchdog.core.samples import Exit
from watchdog.daemon.alerts.alert import Alert
from watchdog.daemon.alerts.formats import render
from watchdog.daemon.config.alert_targets import AlertTarget, Command, Webhook
from watchdog.daemon.net.hosts import is_loopback
from watchdog.daemon.net.mesh_transport import SHORTAGES

TIMEOUT_S = 15
_CONNECT_S = 4  # Short, since a firewall may drop what this node sends and pass what the next one does.
_LONGEST_RETRY_AFTER_S = 3600
_OUTPUT_KEPT = 500
_SECRET_VARIABLES = ("MESHDOG_KEY", "CREDENTIALS_DIRECTORY")
_running: "set[subprocess.Popen[bytes]]" = set()


@dataclass(frozen=True)
class Reply:
    """`gone` asks for no more alerts at all. `unreachable` may be this node's fault, and not the service's."""

    outcome: Literal["delivered", "retry", "unreachable", "refused", "gone"]
    why: str = ""  # Free of URLs and secrets, so anybody may read it.
    retry_after_s: float = 0
    output: str = ""  # A command's, for the log alone.


def send(alert: Alert, target: AlertTarget) -> Reply:
    """Raises OSError if the daemon is too short of resources to begin."""
    if isinstance(target, Command):
        return _run(alert, target)
    assert isinstance(target, Webhook)
    return _post(alert, target)


def _address(hook: Webhook) -> tuple[str, dict[str, str]]:
    parts, headers = urlsplit(hook.url), {}
    if parts.username is not None:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        parts = parts._replace(netloc=parts.netloc.rpartition("@")[2])
    if hook.format == "alertmanager" and parts.path in ("", "/"):
        parts = parts._replace(path="/api/v2/alerts")
    if hook.format == "discord" and "wait=" not in parts.query:  # Or a message that it fails to save looks sent.
        parts = parts._replace(query="&".join(filter(None, (parts.query, "wait=true"))))
    return parts.geturl(), headers


def _handler(kind: Any) -> Any:
    """One that is patient once it has connected."""

    class Handler(kind):  # type: ignore[misc]
        def do_open(self, connection: Any, request: Any, **options: Any) -> Any:
            class Patient(connection):  # type: ignore[misc]
                def connect(self) -> None:
                    super().connect()
                    self.sock.settimeout(TIMEOUT_S)

            return super().do_open(Patient, request, **options)

    return Handler()


def _post(alert: Alert, hook: Webhook) -> Reply:
    import http.client  # With ssl, these are megabytes that a daemon with no webhook is spared.
    import urllib.error
    import urllib.request

    (url, credentials), (body, headers) = _address(hook), render(alert, hook, time.time())
    opener = urllib.request.OpenerDirector()  # With no handler for redirects, none is followed.
    opener.add_handler(urllib.request.ProxyHandler({} if is_loopback(urlsplit(url).hostname or "") else None))
    opener.add_handler(_handler(urllib.request.HTTPHandler))
    opener.add_handler(_handler(urllib.request.HTTPSHandler))
    opener.add_handler(urllib.request.UnknownHandler())
    try:
        with opener.open(urllib.request.Request(url, body, credentials | headers), timeout=_CONNECT_S) as response:
            return _judged(hook, response)
    except urllib.error.URLError as error:
        return Reply("unreachable", _reason(error.reason))
    except (OSError, ValueError, http.client.HTTPException) as error:
        return Reply("retry", _reason(error))


def _reason(error: object) -> str:
    """Never the exception's own text, which may quote the URL."""
    import ssl

    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted; name its authority in SSL_CERT_FILE, or correct the host"
    if isinstance(error, ssl.SSLError):
        return "TLS failed; check that it speaks https"
    if isinstance(error, socket.gaierror):
        return "its host has no address; check the url, or set https_proxy"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "no HTTP answer; check the url and any proxy"


def _judged(hook: Webhook, response: Any) -> Reply:
    import http.client

    status, text = response.status, ""
    if 200 <= status < 300:
        return Reply("delivered")
    with contextlib.suppress(OSError, http.client.HTTPException):
        text = response.read(4096).decode(errors="replace").strip()
    code = f" {text}" if re.fullmatch(r"[a-z]+(_[a-z]+){1,5}", text) and text not in hook.url else ""  # Slack's.
    why = f"HTTP status {status}{code}" + "; redirects are not followed, so correct the url" * (300 <= status < 400)
    if status == 410:
        return Reply("gone", why)
    # Standard Webhooks retries every failure. For the others, a refusal is final.
    if hook.format == "json" or status in (408, 429) or status >= 500:
        return Reply("retry", why, _retry_after_s(response.headers.get("Retry-After", ""), text))
    return Reply("refused", why)


def _retry_after_s(header: str, body: str) -> float:
    from email.utils import parsedate_to_datetime

    asked = [0.0]
    for read in (
        lambda: float(header),
        lambda: parsedate_to_datetime(header).timestamp() - time.time(),
        lambda: float(json.loads(body)["retry_after"]),  # Discord's.
    ):
        with contextlib.suppress(ValueError, TypeError, LookupError, OverflowError, RecursionError):
            asked.append(read())  # type: ignore[no-untyped-call]
    return min(max(filter(math.isfinite, asked)), _LONGEST_RETRY_AFTER_S)


def _run(alert: Alert, command: Command) -> Reply:
    """Once started it is never retried, since it may have done half its work."""
    env = {name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES}
    # A file, since a child that it leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command.run, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env, start_new_session=True
            )
        except OSError as error:
            if error.errno in (*SHORTAGES, errno.EAGAIN):
                raise
            return Reply("refused", f"cannot run it: {error.strerror}; correct `run`, or the program's mode")
        try:
            why = _outcome(process, msgspec.json.encode(alert) + b"\n", command.timeout)
            output.seek(max(0, os.fstat(output.fileno()).st_size - _OUTPUT_KEPT))
            last_statuses = fmt.printable(output.read(_OUTPUT_KEPT).decode(errors="replace").strip())
        except OSError as error:
            return Reply("refused", f"it was started, but its outcome is unknown: {error.strerror}")
    return Reply("refused" if why else "delivered", why, output=last_statuses)


def _outcome(process: "subprocess.Popen[bytes]", given: bytes, timeout_s: float) -> str:
    _running.add(process)
    try:
        process.communicate(given, timeout_s)
    except subprocess.TimeoutExpired:
        _kill(process)
        process.wait()
        return f"it was killed after {fmt.duration(timeout_s)}; raise its `timeout` if it needs longer"
    finally:
        _running.discard(process)
    return f"it {fmt.ending(Exit(process.returncode))}" if process.returncode else ""


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:  # Until it is reaped, its id is its own.
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def end_commands() -> None:
    """Once the daemon has gone, nothing would hold them to their limit."""
    for process in list(_running):
        _kill(process)
