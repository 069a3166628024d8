"""Decides from a rank's TCP connections whether it waits for a service outside the job."""

from collections.abc import Iterable

from watchdog.core.samples import TcpConnection

_LOWEST_EPHEMERAL_PORT = 32768  # Linux's default.
# A loader fetches ahead, so its last request may precede the rank's last progress by the longer of these two times.
_PREFETCHED_STEPS, _LEAST_WINDOW_S = 100, 5


def is_to_a_service(connection: TcpConnection) -> bool:
    """Return whether the connection is not one of gloo's or NCCL's.

    Those connect to ports that the kernel chose, and unlike Python and gRPC they do not set close-on-exec.
    """
    return connection.of_child or connection.close_on_exec or connection.remote_port < _LOWEST_EPHEMERAL_PORT


def awaits_a_reply(
    connections: Iterable[TcpConnection], quiet_s: float, step_s: float, stall_s: float, asleep_s: float
) -> bool:
    """Return whether a service was in use until about the time that the rank stopped, and has been silent since.

    A connection that still carries a trickle is a log or a keep-alive. A rank that is in one long `sleep` is not
    waiting for a reply. A loader worker may be in the middle of a reply, so for a child it does not matter which end
    sent last.
    """
    recent_s = min(quiet_s, stall_s) / 2
    if asleep_s >= recent_s:
        return False
    oldest_s = quiet_s + max(_PREFETCHED_STEPS * step_s, _LEAST_WINDOW_S)
    silent = (conn for conn in connections if recent_s <= conn.silent_s <= oldest_s and is_to_a_service(conn))
    return any(conn.sent_last or conn.of_child for conn in silent)
