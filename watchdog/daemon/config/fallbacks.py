"""What is used in place of a wrong setting, where meshdog goes on in spite of it.

A mistake must not end a job that the intended setting would have left alone. So a mode that cannot be read observes,
and a timeout only ever gets longer.
"""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from watchdog.core import fmt
from watchdog.core.limits import TIMEOUTS
from watchdog.daemon.config.parsers import parse_skew, parse_timeout

# `grace` is never turned off by mistake: a hung rank that handles SIGTERM would then never be ended.
UNREADABLE_GRACE_S = 3600.0
_MAX_NAME, _MAX_PARTS = 64, 6
_SIMILAR, _VERY_SIMILAR = 0.7, 0.8


@dataclass(frozen=True)
class Fallback:
    """What one wrong setting changes."""

    observe: bool = False
    raised: tuple[str, ...] = ()  # The fields of `Limits` that become at least `least`.
    least: float = math.inf

    def least_of(self, name: str) -> float:
        return UNREADABLE_GRACE_S if name == "grace" and math.isinf(self.least) else self.least

    def describe(self) -> str:
        """Return the sentence that ends the warning."""
        if self.observe:
            return "Using the mode observe, which ends nothing."
        names = "every timeout" if self.raised == TIMEOUTS else " and ".join(self.raised)
        if math.isinf(least := max(map(self.least_of, self.raised))):
            return f"Treating {names} as off."
        return f"Using at least {f'{least} steps' if names == 'max_step_skew' else fmt.duration(least)} for {names}."


def for_wrong_value(setting: str) -> Fallback | None:
    """Return what replaces this setting's unreadable value, or None if its default does no harm."""
    if setting == "mode":
        return Fallback(observe=True)
    if setting.startswith("timeouts.") or setting == "max_step_skew":
        return Fallback(raised=(setting.removeprefix("timeouts."),))
    return None


def for_unknown_name(name: str, value: object) -> Fallback | None:
    """Return what an unknown key or variable changes, or None if it looks like neither a mode nor a limit."""
    parts = _parts(name)
    subject = [part for part in parts if not _similar(part, ["timeout"])]
    spellings, says_timeout = ["_".join(subject), *subject], subject != parts
    if any(map(_is_about_the_mode, spellings)) or _similar(str(value)[:_MAX_NAME].lower(), ["observe"]):
        return Fallback(observe=True)
    if any(_similar(spelling, ["max_step_skew", "skew"]) for spelling in spellings):
        raised: tuple[str, ...] = ("max_step_skew",)
    else:
        cutoff = _SIMILAR if says_timeout else _VERY_SIMILAR
        raised = tuple(timeout for timeout in TIMEOUTS if _similar(timeout, spellings, cutoff))
    if not raised and says_timeout and not _similar("collect", subject):
        raised = TIMEOUTS  # Any of them may be meant.
    if not raised:
        return None
    try:
        return Fallback(raised=raised, least=(parse_skew if raised == ("max_step_skew",) else parse_timeout)(value))
    except ValueError:
        return Fallback(raised=raised)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the advice for an unknown key or variable: the nearest known one, or to remove it."""
    by_subject = {_subject(setting): setting for setting in known}
    close = difflib.get_close_matches(_subject(name), by_subject, n=1)
    if not close:
        return "remove it"
    meant = by_subject[close[0]]
    return f"did you mean {meant}{', above [timeouts]' if name.startswith('timeouts.') and '.' not in meant else ''}?"


def _parts(name: str) -> list[str]:
    return [part for part in re.findall("[a-z0-9]+", name[:_MAX_NAME].lower()) if part != "meshdog"][:_MAX_PARTS]


def _subject(name: str) -> str:
    return "_".join(part for part in _parts(name) if not _similar(part, ["timeout"]))


def _similar(word: str, others: list[str], cutoff: float = _SIMILAR) -> list[str]:
    return difflib.get_close_matches(word, others, n=1, cutoff=cutoff)


def _is_about_the_mode(word: str) -> bool:
    return _similar(word, ["mode", "node", "observe", "enforce", "disable"]) not in ([], ["node"])
