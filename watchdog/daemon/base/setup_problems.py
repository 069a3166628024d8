"""Problems with this node's own setup, such as a wrong key or a blocked port."""

import logging
from collections.abc import Hashable

from watchdog.core.fmt import printable
from watchdog.daemon.base.tasks import clock

log = logging.getLogger(__name__)
_MAX_PROBLEMS = 32
_SHOWN_FOR_S = 30  # After a problem's last report. Callers repeat a lasting problem sooner (the mesh every 20 s).


class SetupProblems:
    """The open setup problems. Each is logged when it begins or its text changes, and is shown in `status`."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[str, float]] = {}  # By subject: the text, and when it was last reported.

    @property
    def current(self) -> list[str]:
        """The texts of the open problems. Reading this drops those that have expired."""
        now = clock()
        self._open = {subject: entry for subject, entry in self._open.items() if now - entry[1] < _SHOWN_FOR_S}
        return [text for text, _ in self._open.values()]

    def report(self, subject: Hashable, text: str) -> None:
        """Open or renew the problem with this subject. It expires unless this is called again while it lasts."""
        text = printable(text, 400)
        is_new = subject not in self._open or clock() - self._open[subject][1] >= _SHOWN_FOR_S
        if is_new and len(self.current) >= _MAX_PROBLEMS:
            return
        if is_new or self._open[subject][0] != text:
            log.warning("%s", text)
        self._open[subject] = (text, clock())

    def clear(self, subject: Hashable) -> None:
        self._open.pop(subject, None)
