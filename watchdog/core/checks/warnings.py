"""The state of an attempt's `diverged`, `same_data` and `nonfinite` warnings, which all its nodes come to share."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from watchdog.core.samples import Sample
from watchdog.core.verdicts import CHECK_KINDS, Finding


class CheckWarning(Sample, frozen=True):
    """The latest warning of one kind."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]{10}$")]  # Its incident's.
    finding: Finding
    serial: Annotated[int, Meta(ge=0, lt=2**62)] = 0  # Rises with each incident of this kind. See `outcomes`.
    is_resolved: bool = False
    good_save_calls: int | None = None  # Saves at later calls of `should_save()` may hold bad weights.
    last_bad_save_call: int | None = None  # Once it is resolved: saves at later calls count again.

    @property
    def kind(self) -> str:
        return self.finding.new_kind

    @property
    def version(self) -> tuple[int, bool, int]:
        """The sort key. The highest wins, so nodes agree whatever order they learn them in."""
        return self.serial, self.is_resolved, -int(self.id, 16)


class CheckWarnings:
    """The latest warning of each kind."""

    def __init__(self) -> None:
        self.latest: dict[str, CheckWarning] = {}

    @property
    def open(self) -> dict[str, CheckWarning]:
        return {kind: warning for kind, warning in self.latest.items() if not warning.is_resolved}

    def next_serial(self, kind: str) -> int:
        return self.latest[kind].serial + 1 if kind in self.latest else 0

    def merge(self, warnings: Iterable[CheckWarning]) -> list[CheckWarning]:
        """Adopt the warnings that are newer than ours, and return those."""
        adopted = {}
        for warning in warnings:
            known = self.latest.get(warning.kind)
            if warning.kind in CHECK_KINDS and (known is None or warning.version > known.version):
                self.latest[warning.kind] = adopted[warning.kind] = warning
        return list(adopted.values())
