"""Telling systemd how the service is. Outside a unit of Type=notify, nothing is sent."""

import contextlib
import math
import os
import socket
from collections.abc import MutableMapping

_PINGS_PER_PERIOD = 4


class SystemdNotifier:
    def __init__(self, env: MutableMapping[str, str]) -> None:
        """The variables are removed, so that no child speaks for the daemon."""
        address, period_us, pid = (env.pop(each, "") for each in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_watched = period_us.isdecimal() and pid in ("", str(os.getpid()))
        self._ping_every_s = int(period_us) / 1e6 / _PINGS_PER_PERIOD if is_watched else math.inf
        self._pinged_at, self._jobs = 0.0, -1

    def tell(self, state: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)

    def ticked(self, jobs: int, now: float) -> None:
        if now - self._pinged_at >= self._ping_every_s:
            self._pinged_at = now
            self.tell("WATCHDOG=1")
        if jobs != self._jobs:
            self._jobs = jobs
            self.tell(f"STATUS=Watching {jobs} job{'s' * (jobs != 1)}")
