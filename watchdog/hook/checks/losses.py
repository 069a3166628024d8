"""Follows the losses that a rank logs: whether they are finite, and a digest of the last few to compare."""

import math
import struct
from collections import deque
from dataclasses import dataclass

from watchdog.common.check_protocol import CheckKind
from watchdog.hook.checks.instances import may_have_a_scaler
from watchdog.hook.checks.outbox import Outbox, digest_of, id_of
from watchdog.hook.checks.rank_groups import RankGroup

_SHORT_WINDOW, _LONG_WINDOW = 3, 5  # How many losses a digest covers.
_LONG_WINDOW_EVERY = 8  # Ranks must choose the same window, so it depends on the index alone.
_HALF_PRECISION_BITS = 11
# With a gradient scaler, losses count as nonfinite only after this many in a row, over this long. So many finite ones
# in a row, over this long, also show that a rank has recovered.
_RUN_LOSSES, _RUN_S = 3, 10.0
_LABEL_WAIT_S = 2.0
_SCALER_SEARCH_S = 60.0


@dataclass(slots=True)
class LoggedLoss:
    """One call of `log_loss`."""

    index: int  # The first call is 1.
    at: float
    save_calls: int
    step: int | None
    awaits_step: bool = False  # Its step is that of the next beat, which has yet to come.
    groups: list[RankGroup] | None = None  # If a reading is due: the groups in which to compare it.


def is_precise(value: float) -> bool:
    """Return whether a loss has too many digits to be equal on two ranks by chance, unlike 0 or a bfloat16."""
    return not (math.frexp(value)[0] * 2**_HALF_PRECISION_BITS).is_integer()


class Losses:
    """Takes each loss once its value is known, on the hook's thread."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._recent: deque[float] = deque(maxlen=_LONG_WINDOW)
        self._is_finite = True  # The last loss was.
        self._run_start: tuple[LoggedLoss, float, int] | None = None  # The first of the losses that are alike in that.
        self._good_save_calls = 0  # Calls of should_save() before the last finite loss.
        self._nonfinite: tuple[LoggedLoss, float, int] | None = None
        self._has_recovered = False
        self._has_scaler, self._searched_at = False, -math.inf

    def add(self, logged: LoggedLoss, value: float) -> None:
        if self._run_start is None or math.isfinite(value) != self._is_finite:
            self._is_finite, self._run_start = math.isfinite(value), (logged, value, self._good_save_calls)
        first = self._run_start[0]
        is_long_run = logged.index - first.index + 1 >= _RUN_LOSSES and logged.at - first.at >= _RUN_S
        if self._is_finite:
            self._good_save_calls = logged.save_calls
            self._has_recovered |= is_long_run
        elif (self._nonfinite is None or self._has_recovered) and (is_long_run or not self._uses_scaler(logged.at)):
            self._nonfinite, self._has_recovered = self._run_start, False
        self._recent.append(value)
        if logged.groups:
            self._add_readings(logged, logged.groups)

    def record_scaler(self) -> None:
        """Record that the script uses a gradient scaler, which a later search may miss. Any thread may call this."""
        self._has_scaler = True

    def _uses_scaler(self, now: float) -> bool:
        if not self._has_scaler and now - self._searched_at > _SCALER_SEARCH_S:
            self._searched_at = now
            if may_have_a_scaler():
                self.record_scaler()
        return self._has_scaler

    def _add_readings(self, logged: LoggedLoss, groups: list[RankGroup]) -> None:
        window = list(self._recent)[-(_SHORT_WINDOW if logged.index % _LONG_WINDOW_EVERY else _LONG_WINDOW) :]
        if not all(map(math.isfinite, window)) or (precise := len(set(filter(is_precise, window)))) < _SHORT_WINDOW:
            return
        fields = {"kind": CheckKind.LOSSES, "index": logged.index, "step": logged.step, "losses": precise}
        fields["digest"] = digest_of(struct.pack(f"{len(window)}d", *window))
        for group in groups:
            place = {"rank": group.rank, "size": group.size, "next_rank": group.next_rank}
            self._outbox.add(fields | place | {"check": id_of(CheckKind.LOSSES, group.id)}, [])

    def report_nonfinite(self, now: float) -> None:
        """Put the rank's first nonfinite loss in the outbox, once its step is known."""
        if self._nonfinite is not None:
            logged, value, good_save_calls = self._nonfinite
            if not logged.awaits_step or now - logged.at > _LABEL_WAIT_S:
                fields = {"index": logged.index, "step": logged.step, "is_nan": math.isnan(value)}
                self._outbox.set_nonfinite(fields | {"save_calls": good_save_calls, "is_over": self._has_recovered})
