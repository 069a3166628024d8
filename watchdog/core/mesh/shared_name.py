"""The name on which a job's nodes agree. Ranks may run different scripts, so the lowest rank's name wins."""

import math
from weakref import WeakKeyDictionary

from watchdog.core import fmt
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import JobName

_SENT_FOR_S = 30  # Gossip needs a few seconds to reach every node. After that, a name adds nothing to the traffic.


class SharedName:
    """The best name that this node knows for each attempt. A later run at the same address may have another script."""

    def __init__(self) -> None:
        self._names: WeakKeyDictionary[LocalAttempt, JobName] = WeakKeyDictionary()
        self._send_until = -math.inf

    def of(self, attempt: LocalAttempt) -> str:
        return fmt.printable(self._names[attempt].text) if attempt in self._names else ""

    def merge(self, attempt: LocalAttempt, name: JobName, now: float) -> None:
        """Take a name from a rank here or from a peer. If it differs from ours, send the better one for a while."""
        if name != (known := self._names.get(attempt)):
            self._names[attempt] = min(name, known or name)
            self._send_until = now + _SENT_FOR_S

    def to_send(self, attempt: LocalAttempt, now: float) -> JobName | None:
        return self._names.get(attempt) if now < self._send_until else None
