"""Makes one try to post an alert to a webhook, or to run a command. This blocks, so the daemon uses a thread."""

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
from watchdog.daemon.config.alert_targets import AlertTarget, CommandTarget, Webhook
from watchdog.daemon.net.hosts import is_loopback
from watchdog.daemon.net.mesh_transport import SHORTAGE_ERRNOS

TIMEOUT_S = 15  # For an answer. Standard Webhooks recommends 15 to 30 s.
_CONNECT_S = 4  # Short, so that if a firewall blocks only this node, another node soon gets to send the alert.
_LONGEST_RETRY_AFTER_S = 3600  # So that one wrong Retry-After header cannot block a webhook for days.
_LOGGED_OUTPUT_BYTES = 500
_SECRET_VARIABLES = ("MESHDOG_KEY", "CREDENTIALS_DIRECTORY")
_running: "set[subprocess.Popen[bytes]]" = set()


@dataclass(frozen=True)
class Reply:
    """The result of one try.

    `refused` is a final failure. `gone` also means that the target wants no more alerts. After `unreachable`, another
    node should try, because the fault may be this node's and not the service's.
    """

    outcome: Literal["delivered", "retry", "unreachable", "refused", "gone"]
    why: str = ""  # It contains no URL or secret, so it may be shown to anybody.
    retry_after_s: float = 0
    output: str = ""  # The end of a command's output. It goes only to the log.


def send(alert: Alert, target: AlertTarget) -> Reply:
    """Post the alert or run the command. Raises OSError if the daemon lacks the resources to begin."""
    assert isinstance(target, CommandTarget | Webhook)
    return _run(alert, target) if isinstance(target, CommandTarget) else _post(alert, target)


def _url_and_credentials(webhook: Webhook) -> tuple[str, dict[str, str]]:
    """Return the URL to post to, and the Authorization header for any `user:password@` in the configured URL."""
    parts, headers = urlsplit(webhook.url), {}
    if parts.username is not None:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        parts = parts._replace(netloc=parts.netloc.rpartition("@")[2])
    if webhook.format == "alertmanager" and parts.path in ("", "/"):
        parts = parts._replace(path="/api/v2/alerts")
    if webhook.format == "discord" and "wait=" not in parts.query:  # Without it, Discord hides a failed post.
        parts = parts._replace(query="&".join(filter(None, (parts.query, "wait=true"))))
    return parts.geturl(), headers


def _handler(base: Any) -> Any:
    """Return a urllib handler whose timeout rises to TIMEOUT_S once it has connected. urllib has only one timeout."""

    class Handler(base):  # type: ignore[misc]
        """Opens a `Connection` in place of http.client's own class."""

        def do_open(self, connection: Any, request: Any, **options: Any) -> Any:
            class Connection(connection):  # type: ignore[misc]
                """Sets the longer timeout after connecting."""

                def connect(self) -> None:
                    super().connect()
                    self.sock.settimeout(TIMEOUT_S)

            return super().do_open(Connection, request, **options)

    return Handler()


def _post(alert: Alert, webhook: Webhook) -> Reply:
    import http.client  # Imported late: with ssl, these take megabytes that a daemon with no webhook does not need.
    import urllib.error
    import urllib.request

    (url, credentials), (body, headers) = _url_and_credentials(webhook), render(alert, webhook, time.time())
    opener = urllib.request.OpenerDirector()  # It gets no redirect handler, so it follows no redirect.
    opener.add_handler(urllib.request.ProxyHandler({} if is_loopback(urlsplit(url).hostname or "") else None))
    opener.add_handler(_handler(urllib.request.HTTPHandler))
    opener.add_handler(_handler(urllib.request.HTTPSHandler))
    opener.add_handler(urllib.request.UnknownHandler())
    try:
        with opener.open(urllib.request.Request(url, body, credentials | headers), timeout=_CONNECT_S) as response:
            return _reply_for(webhook, response)
    except urllib.error.URLError as error:
        return Reply("unreachable", _describe_error(error.reason))
    except (OSError, ValueError, http.client.HTTPException) as error:
        return Reply("retry", _describe_error(error))


def _describe_error(error: object) -> str:
    """Describe a failed request. The exception's own text is never used, because it may quote the URL."""
    import ssl

    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted; set SSL_CERT_FILE to its CA's certificate, or correct the host"
    if isinstance(error, ssl.SSLError):
        return "TLS failed; check that the server uses https"
    if isinstance(error, socket.gaierror):
        return "its host name does not resolve; check the url, or set https_proxy"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "no HTTP answer; check the url and any proxy"


def _reply_for(webhook: Webhook, response: Any) -> Reply:
    """Decide from an HTTP response whether the alert was delivered, should be retried, or has failed."""
    import http.client

    status, text = response.status, ""
    if 200 <= status < 300:
        return Reply("delivered")
    with contextlib.suppress(OSError, http.client.HTTPException):
        text = response.read(4096).decode(errors="replace").strip()
    # Quote only an error code such as Slack's `channel_not_found`. Any other body may contain the URL.
    code = f" {text}" if re.fullmatch(r"[a-z]+(_[a-z]+){1,5}", text) and text not in webhook.url else ""
    fix = "; redirects are not followed, so correct the url" if 300 <= status < 400 else ""
    why = f"HTTP status {status}{code}{fix}"
    if status == 410:
        return Reply("gone", why)
    # Standard Webhooks retries every failure. In the other formats, any other status is final.
    if webhook.format == "json" or status in (408, 429) or status >= 500:
        return Reply("retry", why, _retry_after_s(response.headers.get("Retry-After", ""), text))
    return Reply("refused", why)


def _retry_after_s(header: str, body: str) -> float:
    """Return how long the service asks us to wait, in its Retry-After header or its body, or else 0."""
    from email.utils import parsedate_to_datetime

    delays_s = [0.0]
    for read in (
        lambda: float(header),
        lambda: parsedate_to_datetime(header).timestamp() - time.time(),
        lambda: float(json.loads(body)["retry_after"]),  # Discord sends this.
    ):
        with contextlib.suppress(ValueError, TypeError, LookupError, OverflowError, RecursionError):
            delays_s.append(read())  # type: ignore[no-untyped-call]
    return min(max(filter(math.isfinite, delays_s)), _LONGEST_RETRY_AFTER_S)


def _run(alert: Alert, command: CommandTarget) -> Reply:
    """Run a command. Once it has started it is never retried, because it may have done half its work."""
    env = {name: value for name, value in os.environ.items() if name not in _SECRET_VARIABLES}
    # Not a pipe, because a child that the command leaves running would keep a pipe open.
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command.run, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env, start_new_session=True
            )
        except OSError as error:
            if error.errno in (*SHORTAGE_ERRNOS, errno.EAGAIN):
                raise
            return Reply("refused", f"cannot run it: {error.strerror}; correct `run`, or the program's mode")
        try:
            why = _wait_for_exit(process, msgspec.json.encode(alert) + b"\n", command.timeout)
            output.seek(max(0, os.fstat(output.fileno()).st_size - _LOGGED_OUTPUT_BYTES))
            last_output = fmt.printable(output.read(_LOGGED_OUTPUT_BYTES).decode(errors="replace").strip())
        except OSError as error:
            return Reply("refused", f"it was started, but its outcome is unknown: {error.strerror}")
    return Reply("refused" if why else "delivered", why, output=last_output)


def _wait_for_exit(process: "subprocess.Popen[bytes]", stdin: bytes, timeout_s: float) -> str:
    """Write the command's input and wait for it to exit. Return why it failed, or "" if it succeeded."""
    _running.add(process)
    try:
        process.communicate(stdin, timeout_s)
    except subprocess.TimeoutExpired:
        _kill(process)
        process.wait()
        return f"it was killed after {fmt.duration(timeout_s)}; raise its `timeout` if it needs longer"
    finally:
        _running.discard(process)
    return f"it {fmt.exit_text(Exit(process.returncode))}" if process.returncode else ""


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:  # Until the process is reaped, its pid cannot be reused.
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def kill_commands() -> None:
    """Kill all running commands, because nothing would enforce their timeouts after the daemon exits."""
    for process in list(_running):
        _kill(process)
