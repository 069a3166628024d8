"""What is wrong with the node's own set-up: logged when it begins, and shown in `status` while it lasts."""

import logging
from collections.abc import Hashable

from watchdog.core.fmt import printable
from watchdog.daemon.base.tasks import clock

log = logging.getLogger(__name__)
_MAX_TROUBLES = 32
_SHOWN_FOR_S = 30


class SetupProblems:
    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[str, float]] = {}

    @property
    def current(self) -> list[str]:
        now = clock()
        self._open = {subject: entry for subject, entry in self._open.items() if now - entry[1] < _SHOWN_FOR_S}
        return [text for text, _ in self._open.values()]

    def note(self, subject: Hashable, text: str) -> None:
        """Call it again for as long as it holds."""
        text = printable(text, 400)
        if subject not in self._open or clock() - self._open[subject][1] >= _SHOWN_FOR_S:
            if len(self.current) >= _MAX_TROUBLES:
                return
        elif self._open[subject][0] == text:
            self._open[subject] = (text, clock())
            return
        log.warning("%s", text)
        self._open[subject] = (text, clock())

    def clear(self, subject: Hashable) -> None:
        self._open.pop(subject, None)
