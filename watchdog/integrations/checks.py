"""What both callbacks do to check that a job trains rightly: pass on its model and its losses."""

import contextlib
from typing import Any

import watchdog
from watchdog.hook import calls


class CheckCalls:
    """Calls `watch()` and `log_loss()` for a callback. It keeps no model, because frameworks pickle their callbacks."""

    def __init__(self, log_loss: bool) -> None:
        if not isinstance(log_loss, bool):
            raise TypeError(f"log_loss of MeshdogCallback: {log_loss!r} is neither True nor False")
        self.logs_loss, self._is_watching = log_loss, False

    def begin(self, model: Any, world_size: int) -> None:
        """Watch the model. Call it as training starts, once the weights are loaded and the model is wrapped."""
        self._is_watching = world_size > 1
        if self._is_watching:
            watchdog.watch(model)

    def end(self, model: Any) -> None:
        """Stop watching the model, since the script may next load other weights on each rank."""
        was_watching, self._is_watching = self._is_watching, False
        if was_watching and (client := calls.current_client()) is not None and client.existing_checks is not None:
            with contextlib.suppress(Exception):
                client.existing_checks.models.remove(model)

    def log_loss(self, loss: Any, step: int) -> None:
        if self.logs_loss:
            watchdog.log_loss(loss, step)
