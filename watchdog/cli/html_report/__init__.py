"""Makes the page that `meshdog report --html` writes: one file, with no script, that loads nothing."""

import base64
import hashlib
import re
import statistics
import time
from collections.abc import Sequence
from functools import partial
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from watchdog.cli.html_report import charts
from watchdog.cli.html_report.figures import figures
from watchdog.cli.html_report.incidents import entries
from watchdog.cli.views import Json, text_views
from watchdog.core import fmt
from watchdog.core.runs import wording
from watchdog.core.runs.report import PART_MEANINGS, Outcome, Report

_TONES = {Outcome.FINISHED: "good", Outcome.RUNNING: "good", Outcome.FAILED: "bad"}
_MAX_TEXT_CHARS = 2000


def render(report: Report, incidents: Sequence[Json]) -> str:
    """Return the page for a report. `incidents` are the job's, as `meshdog explain --json` prints them."""
    folder = files(__package__)
    style = (folder / "style.css").read_text(encoding="utf-8")
    jinja = jinja2.Environment(
        autoescape=True, finalize=_shown, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters.update(
        cause=lambda cause: wording.CAUSES.get(cause, cause),
        clock=partial(charts.clock_text, report),
        cost=partial(wording.cost, report),
        count=fmt.count,
        date=_date,
        duration=fmt.duration,
        of_wall=partial(wording.share_of_wall, report),
        percent=wording.percent,
        ranks=wording.slow_ranks,
        sentence=_sentence,
        step_time=charts.step_time_text,
        tone=lambda outcome: _TONES.get(outcome, "warn"),
        with_code=_with_code,
    )
    found = entries(report, incidents)
    return jinja.from_string((folder / "page.html").read_text(encoding="utf-8")).render(
        report=report,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        headline=wording.headline(report),
        figures=figures(report),
        has_cost=wording.has_cost(report),
        meanings=PART_MEANINGS,
        median_step_s=statistics.median([point.step_s for point in report.step_times] or [0]),
        entries=found,
        entry_by_id={name: entry for entry in found for name in (entry.incident["id"], *entry.incident["aliases"])},
        charts=charts,
        fmt=fmt,
        text_views=text_views,
    )


def _shown(value: object) -> object:
    """Prepare every value that the template prints. Jinja then escapes its HTML.

    Control characters are spelled out, as in a terminal, because some reverse the text and others cannot be encoded.
    """
    if isinstance(value, float):
        return f"{round(value, 3):g}"
    if isinstance(value, str) and not isinstance(value, Markup):
        return fmt.printable(value, _MAX_TEXT_CHARS)
    return value


def _with_code(text: str) -> Markup:
    """Return a text in which what stands between backticks is marked as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(fmt.printable(text, _MAX_TEXT_CHARS)))))


def _sentence(text: str) -> str:
    """Return the text with a capital and a full stop."""
    return text[:1].upper() + text[1:].removesuffix(".") + "."


def _date(unix_time: float) -> str:
    """Return a date and time with its zone, because the reader may be in another."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time))
