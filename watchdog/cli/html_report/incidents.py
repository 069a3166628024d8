"""Prepares a job's incidents for the page, with as much of their evidence as keeps the page small."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdog.cli.html_report import charts
from watchdog.cli.views import Json, evidence_views
from watchdog.core.runs.report import Report
from watchdog.core.states import Action
from watchdog.core.verdicts import PREEMPTED

_MAX_SECTION_CHARS = 20_000
_MAX_EVIDENCE_CHARS = 300_000  # Once the page has this much, it shows no further incident's evidence.
_MAX_PART_CHARS = 1000
_PIN_GAP = 8.0  # In percent of the timeline. An incident that is closer to another gets a line, but no number.

Line = list[tuple[str, str]]  # Texts, each with its style in a terminal.


class Section(NamedTuple):
    """One section of what `meshdog explain` prints."""

    title: str
    lines: list[Line]
    left_out: int  # How many lines did not fit.


@dataclass
class Entry:
    """An incident, and how the page shows it."""

    incident: Json
    number: int  # From 1, in order of time.
    x: float  # Its place on the timeline.
    has_pin: bool = False
    is_unfolded: bool = False
    sections: list[Section] | None = field(default_factory=list)  # None if the page has no room for its evidence.

    @property
    def is_verdict(self) -> bool:
        return bool(self.incident["action"] != Action.WARNED)

    @property
    def tone(self) -> str:
        return "bad" if self.is_verdict and self.incident["kind"] != PREEMPTED else "warn"


def entries(report: Report, incidents: Sequence[Json]) -> list[Entry]:
    """Return the verdicts and then the warnings, each with the latest first. Earlier entries get the room."""
    in_order = enumerate(sorted(incidents, key=lambda incident: incident["time"]), 1)
    found = [Entry(each, number, charts.position(report, each["time"] - report.started)) for number, each in in_order]
    found.sort(key=lambda entry: (not entry.is_verdict, -entry.number))
    room = _MAX_EVIDENCE_CHARS
    for entry in found:
        entry.has_pin = all(abs(other.x - entry.x) >= _PIN_GAP for other in found if other.has_pin)
        entry.is_unfolded = entry is found[0] and entry.is_verdict
        if entry.incident.get("evidence"):
            entry.sections = list(_sections(entry.incident)) if room > 0 else None
            room -= sum(_length(line) for section in entry.sections or () for line in section.lines)
    return found


def _length(line: Line) -> int:
    return 1 + sum(len(text) for text, _ in line)


def _sections(incident: Json) -> Iterator[Section]:
    """Yield the sections, each cut to size. Their most telling lines come first, so the cut loses least."""
    for title, lines in evidence_views.incident_sections(incident):
        kept, room = [], _MAX_SECTION_CHARS
        for parts in lines:
            styled = ((part, "") if isinstance(part, str) else part for part in parts)
            line = [(text[:_MAX_PART_CHARS] + "..." if text[_MAX_PART_CHARS:] else text, how) for text, how in styled]
            if (room := room - _length(line)) < 0:
                break
            kept.append(line)
        yield Section(title, kept, len(lines) - len(kept))
