"""What replaces an invalid setting when meshdog must keep running, as in a sidecar or for a job's own variables.

A mistake must not end a job that the intended setting would have left alone. So an invalid mode becomes `observe`,
an invalid `end_on` becomes empty, and a timeout only ever gets longer. For an unknown name, this module guesses which
setting was meant.
"""

import difflib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from watchdog.core import fmt
from watchdog.core.limits import TIMEOUTS, Limits
from watchdog.daemon.config.parsers import parse_skew, parse_timeout

# Long but not off, because with `grace` off, a hung rank that handles SIGTERM would never be killed.
_FALLBACK_GRACE_S = 3600.0
_MAX_NAME_CHARS, _MAX_NAME_WORDS = 64, 6  # Names come from any user's job, and fuzzy matching is slow.
_SIMILAR, _VERY_SIMILAR = 0.7, 0.8  # Cutoffs for difflib's ratio.


@dataclass(frozen=True)
class Fallback:
    """The change that is made because of one invalid setting: switch to `observe`, empty `end_on`, or raise limits."""

    observe: bool = False
    empties_end_on: bool = False
    extended: tuple[str, ...] = ()  # The fields of `Limits` that are raised to at least `minimum`.
    minimum: float = math.inf

    def _minimum_of(self, name: str) -> float:
        return _FALLBACK_GRACE_S if name == "grace" and math.isinf(self.minimum) else self.minimum

    def raise_limits(self, limits: Limits) -> Limits:
        for name in self.extended:
            if self._minimum_of(name) > getattr(limits, "external_s" if name == "external" else name):
                limits = replace(limits, **{name: self._minimum_of(name)})
        return limits

    def describe(self) -> str:
        """Return the last sentence of the warning, which says what is used instead."""
        if self.observe:
            return "Using the mode observe, which ends nothing."
        if self.empties_end_on:
            return "Treating end_on as off, so no warning ends the job."
        names = "every timeout" if self.extended == TIMEOUTS else " and ".join(self.extended)
        if math.isinf(least := max(map(self._minimum_of, self.extended))):
            return f"Treating {names} as off."
        return f"Using at least {f'{least} steps' if names == 'max_step_skew' else fmt.duration(least)} for {names}."


def for_wrong_value(setting: str) -> Fallback | None:
    """Return the fallback for a known setting whose value is invalid, or None if ignoring the value does no harm."""
    if setting == "mode":
        return Fallback(observe=True)
    if setting == "end_on":
        return Fallback(empties_end_on=True)
    if setting.startswith("timeouts.") or setting == "max_step_skew":
        return Fallback(extended=(setting.removeprefix("timeouts."),))
    return None


def for_unknown_name(name: str, value: object) -> Fallback | None:
    """Return the fallback for an unknown key or variable, or None if it looks like no setting that ends jobs."""
    subject = _subject(name)
    spellings, says_timeout = [subject, *subject.split("_")], subject != "_".join(_words(name))
    if any(map(_is_about_the_mode, spellings)) or _closest(str(value)[:_MAX_NAME_CHARS].lower(), ["observe"]):
        return Fallback(observe=True)
    if _closest(subject.replace("_", ""), ["endon"], _VERY_SIMILAR) or "_end_on_" in f"_{subject}_":
        return Fallback(empties_end_on=True)
    if any(_closest(spelling, ["max_step_skew", "skew"]) for spelling in spellings):
        extended: tuple[str, ...] = ("max_step_skew",)
    else:
        cutoff = _SIMILAR if says_timeout else _VERY_SIMILAR
        extended = tuple(timeout for timeout in TIMEOUTS if _closest(timeout, spellings, cutoff))
    if not extended and says_timeout and not _closest("collect", subject.split("_")):
        extended = TIMEOUTS  # Any of them may be meant.
    if not extended:
        return None
    parse = parse_skew if extended == ("max_step_skew",) else parse_timeout
    try:
        return Fallback(extended=extended, minimum=parse(value))
    except ValueError:
        return Fallback(extended=extended)


def describe_unknown(name: str, known: Collection[str], unknown_fix: str = "remove it") -> str:
    """Return the error for an unknown key or variable. It suggests the closest known name, or else `unknown_fix`."""
    simplify = str.lower if "timeout" in known else _subject  # In [[commands]], "timeout" is a whole name.
    by_spelling = {simplify(setting): setting for setting in known}
    if (closest := _closest(simplify(name), by_spelling, cutoff=0.6)) is None:
        return f"no such setting; {unknown_fix}"
    meant = by_spelling[closest]
    where = ", above [timeouts]" if name.startswith("timeouts.") and "." not in meant else ""
    return f"no such setting; did you mean {meant}{where}?"


def _words(name: str) -> list[str]:
    words = re.findall("[a-z0-9]+", name[:_MAX_NAME_CHARS].lower())
    return [word for word in words if word != "meshdog"][:_MAX_NAME_WORDS]


def _subject(name: str) -> str:
    """Return a name without the words that many settings share: MESHDOG_TIMEOUT_NODE_LOST gives `node_lost`."""
    return "_".join(word for word in _words(name) if not _closest(word, ["timeout"]))


def _closest(word: str, candidates: Collection[str], cutoff: float = _SIMILAR) -> str | None:
    """Return the candidate that is most like the word, or None if none is similar enough."""
    return next(iter(difflib.get_close_matches(word, candidates, n=1, cutoff=cutoff)), None)


def _is_about_the_mode(word: str) -> bool:
    # "node" is a candidate so that a name such as MESHDOG_NODES is not taken for a misspelt "mode".
    return _closest(word, ["mode", "node", "observe", "enforce", "disable"]) not in (None, "node")
