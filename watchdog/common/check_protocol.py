"""The terms that the hook and the daemon share for the checks that a job trains rightly.

A *check* is one thing that a group of ranks compare, such as the parameters of which they all hold copies. At some
steps each rank takes a *reading* for it. Readings with the same check and the same index can be compared.
"""

from typing import Final, TypeVar

T = TypeVar("T")
_KEPT_FIRST, _KEPT_LAST = 3, 8
MAX_CHECKS = 32  # For each rank. The one whose last reading is oldest is dropped.
MAX_NAMED_PARAMETERS = 8192  # In one check. Any others are compared, but cannot be named.
HASH_CHARS = 8  # Of each parameter's hash, in hexadecimal.


class CheckKind:
    """What a check reads, and what its index counts. They are strings, so that a later release can add more."""

    WEIGHTS: Final = "w"  # All copied parameters, before an optimizer step. The index counts the earlier steps.
    WEIGHTS_AT_BEAT: Final = "b"  # The same at a beat, while no optimizer is seen to step. The index counts beats.
    FEW_AT_BEAT: Final = "f"  # A few of them at a beat, to find ranks whose optimizer does not step.
    SHARDS: Final = "s"  # Sharded parameters, which should differ, before the first step.
    LOSSES: Final = "l"  # The last few losses, which should differ. The index counts calls of `log_loss`.


class Source:
    """How a rank knows which other ranks hold copies of its parameters."""

    DDP: Final = "ddp"
    DTENSOR: Final = "dtensor"
    GIVEN: Final = "given"  # The `group` argument of `watch`.
    GUESSED: Final = "guessed"  # They count as copies only once they have been seen to change together.
    MESH: Final = "mesh"  # Tensor parallelism left them out. They count as copies once they have been seen to be equal.
    UNSURE: Final = (GUESSED, MESH)


def keep(readings: list[T], reading: T) -> None:
    """Add a reading to a check's list, of which only the first few and the last few are kept."""
    readings.append(reading)
    del readings[_KEPT_FIRST:-_KEPT_LAST]
