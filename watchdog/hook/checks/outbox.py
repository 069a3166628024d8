"""The finished readings that a rank keeps for its daemon."""

import hashlib
from typing import Any

from watchdog.common import check_protocol
from watchdog.hook.introspection.stacks import clean

Json = dict[str, Any]
_MAX_MESSAGE_PARAMETERS = 2 * check_protocol.MAX_NAMED_PARAMETERS  # Keeps a message under the daemon's limit.
_MAX_NAME_CHARS = 120


def digest_of(data: bytes) -> int:
    """Return a 48-bit digest that is never 0, which stands for none."""
    return int.from_bytes(hashlib.sha256(data).digest()[:6], "big") or 1


def id_of(*parts: object) -> str:
    """Return the id of the check that these values describe. It is the same in every process."""
    return f"{digest_of(ascii(parts).encode()):012x}"


class Outbox:
    """Readings are kept after they have been sent, so that a restarted daemon can be sent them again."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Json]] = {}  # By check, in the order of their last readings.
        self._names: dict[str, list[str]] = {}
        self._sent_up_to: dict[str, int] = {}  # By check: the index of the last reading that was sent.
        self._nonfinite: Json | None = None
        self._is_nonfinite_sent = True

    def add(self, reading: Json, names: list[str]) -> None:
        check = reading["check"]
        self._kept[check], self._names[check] = self._kept.pop(check, []), names
        check_protocol.keep(self._kept[check], reading)
        if len(self._kept) > check_protocol.MAX_CHECKS:
            oldest = next(iter(self._kept))
            del self._kept[oldest], self._names[oldest]
            self._sent_up_to.pop(oldest, None)

    def set_nonfinite(self, nonfinite: Json) -> None:
        if nonfinite != self._nonfinite:
            self._nonfinite, self._is_nonfinite_sent = nonfinite, False

    def send_again(self) -> None:
        self._sent_up_to, self._is_nonfinite_sent = {}, self._nonfinite is None

    def take(self) -> Json | None:
        """Return what has not been sent, or as much as fits one message. Return None if there is nothing."""
        readings: list[Json] = []
        room = _MAX_MESSAGE_PARAMETERS
        for check, kept in self._kept.items():
            for reading in kept:
                if room > 0 and reading["index"] > self._sent_up_to.get(check, -1):
                    readings.append(reading if check in self._sent_up_to else self._with_names(reading))
                    self._sent_up_to[check] = reading["index"]
                    room -= len(self._names[check])
        if not readings and self._is_nonfinite_sent:
            return None
        self._is_nonfinite_sent = True
        return {"readings": readings, "nonfinite": self._nonfinite}

    def _with_names(self, reading: Json) -> Json:
        names = (clean(name, _MAX_NAME_CHARS) for name in self._names[reading["check"]])
        return reading | {"names": [name[:_MAX_NAME_CHARS] for name in names]}  # Escapes may have made it longer.
