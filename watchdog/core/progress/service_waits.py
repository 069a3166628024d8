"""Whether a rank's TCP connections show that it waits for a service outside the job."""

from collections.abc import Iterable

from watchdog.core.samples import TcpConnection

_LOWEST_EPHEMERAL_PORT = 32768
_PREFETCHED_STEPS, _LEAST_WINDOW_S = 100, 5


def is_to_a_service(connection: TcpConnection) -> bool:
    """Return whether it is not one of torch's own.

    gloo and NCCL connect to ports that the kernel chose, and unlike Python and gRPC they do not set close-on-exec.
    """
    return connection.of_child or connection.close_on_exec or connection.remote_port < _LOWEST_EPHEMERAL_PORT


def awaits_a_reply(
    connections: Iterable[TcpConnection], quiet_s: float, step_s: float, stall_s: float, asleep_s: float
) -> bool:
    """Return whether a service was in use until about the time that the rank stopped, and has been silent since.

    A connection that still carries a trickle is a log or a keep-alive. A rank that is in one long `sleep` waits for
    nothing. A loader worker may be in the middle of a reply, so there it does not matter who spoke last.
    """
    lately_s = min(quiet_s, stall_s) / 2
    if asleep_s >= lately_s:
        return False
    oldest_s = quiet_s + max(_PREFETCHED_STEPS * step_s, _LEAST_WINDOW_S)
    silent = (each for each in connections if lately_s <= each.silent_s <= oldest_s and is_to_a_service(each))
    return any(each.spoke_last or each.of_child for each in silent)
