"""Turns a review of the whole job into new versions of its warnings: raised, corrected or resolved.

A review that lacks some ranks may blame the wrong ones. Its warning is *partial*, and has an even serial. The version
from a review of every rank has the next serial and the same id, so on every node it corrects the same incident.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from watchdog.core.checks.review import Review
from watchdog.core.checks.warnings import CheckWarning, CheckWarnings
from watchdog.core.rules.causes import signature_of

PARTIAL_NOTE = "some ranks could not be compared, because they or their daemons did not answer"


def is_partial(warning: CheckWarning) -> bool:
    return warning.serial % 2 == 0


def outcome(
    review: Review, known: CheckWarnings, attempt: str, world_size: int, parameters: Sequence[str], has_every_rank: bool
) -> list[CheckWarning]:
    """Return the warnings that a review changes. A rank that it lacks may still have a fault, so then none is resolved.

    `parameters` are those that differ in the review's first divergence.
    """
    found = []
    for kind in review.new_kinds(known.open):
        number = (known.next_serial(kind) + 1) // 2  # How many incidents of this kind the attempt has had.
        # The id depends on no reading, so that reviews on both sides of a partition agree on it.
        incident = signature_of(attempt, kind, number)
        warning = review.warning(kind, 2 * number + has_every_rank, incident, world_size, parameters)
        if not has_every_rank:
            warning = replace(warning, finding=replace(warning.finding, notes=(*warning.finding.notes, PARTIAL_NOTE)))
        found.append(warning)
    for kind, warning in known.open.items() if has_every_rank else ():
        serial = warning.serial + is_partial(warning)
        if review.shows_recovery_from(kind):
            found.append(replace(warning, serial=serial, is_resolved=True))
        elif is_partial(warning):
            is_shown = kind in review.new_kinds(())
            better = review.warning(kind, serial, warning.id, world_size, parameters) if is_shown else warning
            found.append(replace(better, serial=serial))
    return found
