"""What both callbacks do to save on request: check their arguments, prepare the rank, and call `should_save()`."""

import signal
from datetime import timedelta
from typing import Literal

import watchdog
from watchdog.common import shm_layout
from watchdog.hook import calls
from watchdog.hook.saves import signals
from watchdog.hook.saves.requests import SaveRequest, parse_interval

Interval = float | str | timedelta | None
_MOST_SKIPPED = 2  # An evaluation may come one step before an epoch's end, and both steps are then skipped.


class SaveCalls:
    """Calls `should_save()` for a callback, between `begin` and `end`."""

    def __init__(self, save_every: Interval, save_on_request: bool) -> None:
        if not isinstance(save_on_request, bool):
            raise TypeError(f"save_on_request of MeshdogCallback: {save_on_request!r} is neither True nor False")
        self.is_on, self._every_s = save_on_request, _seconds(save_every)
        if self._every_s and not save_on_request:
            raise ValueError("save_every of MeshdogCallback needs save_on_request=True; remove one of the two")
        self._skipped = 0

    def begin(self) -> None:
        """Prepare the rank. Call it as training starts, once the framework has set its own signal handlers."""
        self._skipped = 0
        if self.is_on and (client := calls.current_client()) is not None:
            # A handler such as that of Lightning's requeueing on Slurm must still get its signal.
            client.cells[shm_layout.NEEDS_SIGUSR1] = signals.has_own_handler(signal.SIGUSR1)
            signals.hold_in_rank()
            if self._every_s:
                client.saves().set_interval(self._every_s)

    def end(self) -> None:
        """End the interval and the holding of signals, which must not apply to whatever the script does next."""
        if self.is_on and (client := calls.current_client()) is not None:
            client.cells[shm_layout.LAST_SAVE_CALL] = client.cells[shm_layout.SAVE_CALLS]
            if self._every_s:
                client.saves().set_interval("off")

    def after_step(self, resumes_exactly: bool) -> SaveRequest | Literal[False]:
        """Return a request to save after this optimizer step, or False. Every rank must pass the same value.

        A step from which the framework would not resume exactly is skipped, so that the next one is saved instead.
        If many such steps follow each other, an inexact save is better than none.
        """
        self._skipped = 0 if resumes_exactly else self._skipped + 1
        if not self.is_on or 0 < self._skipped <= _MOST_SKIPPED:
            return False
        return watchdog.should_save()


def _seconds(save_every: Interval) -> float | None:
    """Return the interval in seconds, or None if there is none."""
    if save_every is None:
        return None
    try:
        seconds = parse_interval(save_every)
    except ValueError as error:
        raise ValueError(f"save_every of MeshdogCallback: {error}") from None
    return None if seconds == float("inf") else seconds
