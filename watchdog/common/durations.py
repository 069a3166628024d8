"""Parses durations such as `90s`, `1h30m` or `00:30:00`, for `phase()` and for settings."""

import math
import re

_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "m min mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86400.0: "d day days",
    604800.0: "w week weeks",
}
_UNIT_S = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}  # Seconds in each unit.
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]+)(?:, |\s)*(?:and\s+)?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d)(?::([0-5]?\d(?:\.\d+)?))?")
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")


def unquote(text: str) -> str:
    """Return the text without the quotes around it, which `docker --env-file` and the like pass on."""
    bare = text.strip()
    if len(bare) > 1 and bare[0] + bare[-1] in _QUOTES and bare[-1] not in bare[1:-1]:
        return bare[1:-1]
    return text


def parse_duration(value: object) -> float:
    """Return the duration in seconds, or infinity for `off`. Raises a ValueError that shows the valid forms."""
    text = unquote(str(value)).strip().lower()
    if text == "off":
        return math.inf
    if clock := _CLOCK.fullmatch(text):
        if clock[1] is None and clock[4] is None:
            raise ValueError(f"{value!r} could be hours or minutes; write HH:MM:SS, or units as in 1h30m")
        days, hours, minutes, seconds = map(float, clock.groups("0"))
        seconds += ((days * 24 + hours) * 60 + minutes) * 60
    else:
        try:
            seconds = float(text)
        except ValueError:
            seconds = _sum_of_parts(text)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{value!r} is not a duration; write seconds, or 500ms, 90s, 2m, 1h30m, 1d, 00:30:00 or off")
    return seconds


def _sum_of_parts(text: str) -> float:
    """Return the seconds in a text such as `1h 30m`, or NaN if any of it is something else."""
    seconds, position = 0.0, 0
    while part := _PART.match(text, position):
        seconds += float(part[1]) * _UNIT_S.get(part[2], math.nan)
        position = part.end()
    return seconds if text and position == len(text) else math.nan
