"""Sending the daemon's state to systemd, as sd_notify(3) does. Outside a unit of Type=notify, nothing is sent."""

import contextlib
import math
import os
import socket
from collections.abc import MutableMapping

_PINGS_PER_PERIOD = 4  # Several in each WatchdogSec, so that one late ping does not get the daemon restarted.


class SystemdNotifier:
    """Sends readiness, a status line and watchdog pings to systemd."""

    def __init__(self, env: MutableMapping[str, str]) -> None:
        """Remove systemd's variables from `env`, so that no child process can send notifications for the daemon."""
        address, period_us, pid = (env.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_watched = period_us.isdecimal() and pid in ("", str(os.getpid()))
        self._ping_every_s = int(period_us) / 1e6 / _PINGS_PER_PERIOD if is_watched else math.inf
        self._pinged_at, self._jobs = 0.0, -1

    def send(self, state: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)

    def on_tick(self, jobs: int, now: float) -> None:
        """Ping the watchdog if a ping is due, and update the status line if the number of jobs has changed."""
        if now - self._pinged_at >= self._ping_every_s:
            self._pinged_at = now
            self.send("WATCHDOG=1")
        if jobs != self._jobs:
            self._jobs = jobs
            self.send(f"STATUS=Watching {jobs} job{'' if jobs == 1 else 's'}")
