"""Lays out the overview as lines for a terminal. If they do not all fit, the least important are left out."""

import math
import textwrap
import time
from collections.abc import Iterator
from enum import IntEnum

from rich.cells import cell_len
from rich.text import Text

from watchdog.cli.views import Json, Part, job_lines, ranks_text
from watchdog.cli.views.text_views import (
    action_badge,
    badge,
    budget_text,
    last_save_text,
    outcome_text,
    safe_text,
    state_badge,
    steps_since_save_text,
)
from watchdog.core import fmt
from watchdog.core.report.overview import urgency
from watchdog.core.states import Outcome, RankStatus

_MARKED = "marked"  # A culprit or suspect. In the grid, this replaces the rank's status.
_GLYPHS: dict[str, tuple[str, str, str]] = {  # A glyph, its replacement on terminals without Unicode, and a style.
    _MARKED: ("X", "X", "bold bright_white on red"),
    RankStatus.DEAD: ("!", "!", "bold red"),
    RankStatus.SILENT: ("/", "/", "bold magenta"),
    RankStatus.UNWATCHED: ("?", "?", "bold"),
    RankStatus.STOPPED: ("T", "T", "bold yellow"),
    RankStatus.IDLE: ("o", "o", "bold yellow"),
    RankStatus.PHASE: ("◆", "p", "magenta"),
    RankStatus.WORKING: ("▲", "^", "cyan"),
    RankStatus.WAITING: ("□", "-", "blue"),
    RankStatus.STARTING: ("·", ".", ""),
    RankStatus.RUNNING: ("■", "#", "green"),
    RankStatus.DONE: ("✓", "v", "green"),
}
_MAX_GRID_ROWS = 16
_MAX_TILES = 16
_TILE_WIDTH = 15
_MAX_INCIDENTS = 5
_OLD_S = 6  # Show the data's age once it is this old. A stalled job's overview is normally up to 5 s old.


class Priority(IntEnum):
    """How important a row is. Rows with lower numbers are kept first, and a row may fall between two levels."""

    ERROR = 0
    TITLE = 1
    GRID = 2
    FACT = 3
    DETAIL = 4
    MORE = 5
    SPACE = 7  # A blank line. It matters less than a list's first few rows, but more than its later ones.


Row = tuple[float, list[Part]]


def frame(overview: Json | None, width: int, height: int | None, encoding: str, problem: str = "") -> list[Text]:
    """Return the lines to show, under a banner if there is a `problem`. If `height` is None, leave nothing out."""
    rows: list[Row] = []
    if problem:
        stale = f" This view is from {_clock(overview['time'])}." if overview else ""
        for index, text in enumerate(_wrap(f"NO ANSWER: {problem}.{stale} Trying again...", width, 3)):
            rows.append((Priority.DETAIL if index else Priority.ERROR, [(text, "bold reverse red")]))
    if overview is not None:
        rows += _rows(overview, width, height, encoding.lower().startswith("utf"))
    elif not problem:
        rows.append((Priority.TITLE, ["Waiting for the daemon..."]))
    kept = sorted(sorted(range(len(rows)), key=lambda index: rows[index][0])[:height])
    return [_text(rows[index][1], width if height else None, encoding) for index in kept]


def _text(parts: list[Part], width: int | None, encoding: str) -> Text:
    text = safe_text(parts, encoding)
    if width is not None:
        text.truncate(width, overflow="ellipsis" if encoding.lower().startswith("utf") else "crop")
    return text


def _wrap(text: str, width: int, lines: int) -> list[str]:
    return textwrap.wrap(fmt.printable(text, 1000), max(width, 8), max_lines=lines, placeholder="...")


def _clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def _short_name(text: str, width: int) -> str:
    """Return a name, cut to a third of the width to leave room for what follows it."""
    return fmt.printable(text, max(8, width // 3))


def _rows(overview: Json, width: int, height: int | None, unicode: bool) -> Iterator[Row]:
    """Yield every row of the overview in screen order, each with its priority."""
    jobs = sorted(overview["jobs"], key=lambda job: (urgency(job), not job["marked"]))
    about = f" on {overview['node']}, {fmt.count(len(jobs), 'job')}"
    yield Priority.TITLE + 0.5, [("meshdog", "bold"), about, (f"  {_clock(overview['time'])}", "dim")]
    for index, problem in enumerate(overview["troubles"]):
        yield Priority.FACT + index, [badge("setup problem"), f": {problem}"]
    if not jobs:
        yield Priority.SPACE, []
        yield Priority.TITLE, ["No jobs. A job appears at its first watchdog.beat()."]
        yield Priority.TITLE, ["For jobs that have ended, run `meshdog incidents`."]
    grid_rows = _MAX_GRID_ROWS if height is None else min(_MAX_GRID_ROWS, max(1, height // 3 // max(1, len(jobs))))
    for index, job in enumerate(jobs):
        yield Priority.SPACE, []
        for priority, parts in _job(job, width, grid_rows, unicode):
            # If space is short, later jobs with no suspect lose their details first. Their titles stay.
            yield priority + (1.5 if index and not job["marked"] and priority > Priority.TITLE else 0), parts
    yield from _machine(overview["node"], overview["machine"], width)
    yield from _incidents(overview["incidents"], overview["time"], width)


def _job(job: Json, width: int, grid_rows: int, unicode: bool) -> Iterator[Row]:
    world = fmt.count(job["world_size"], "rank")
    facts = [
        world if job["ranks_seen"] == job["world_size"] else f"{job['ranks_seen']:,} of {world} seen",
        job["step"] is not None and job_lines.step_text(job),
        job.get("age_s", 0) >= _OLD_S and f"read {fmt.duration(job['age_s'])} ago",
        job["mode"] == "observe" and "observe mode",
        job.get("scheduler_job") and f"scheduler job {job['scheduler_job']}",
        f"attempt {job['attempt']}",
    ]
    name = (_short_name(job["job"], width), "bold")
    yield Priority.TITLE, [name, "  ", state_badge(job), ("  " + ", ".join(fact for fact in facts if fact), "dim")]
    if marked := set(fmt.numbers_in(job["marked"])):
        nodes = [node for node, ranges in job["placement"] if not marked.isdisjoint(fmt.numbers_in(ranges))]
        title = job["marked_as"].upper() + ("S" if len(marked) > 1 else "")
        where = f" on {fmt.names(nodes, 2)}" if nodes else ""
        where += f", waiting for {job['marked_waits_for']}" if job.get("marked_waits_for") else ""
        yield Priority.TITLE, ["  ", (f" {title} ", _GLYPHS[_MARKED][2]), (f" {fmt.ranks(marked)}{where}", "bold")]
    for index, text in enumerate(_wrap(job["summary"], width - 2, 3)):
        yield Priority.DETAIL if index else Priority.FACT, [f"  {text}"]
    if job_lines.shows_budget(job):
        budget = job_lines.budget_now(job)
        yield Priority.FACT, [f"  {budget_text(budget)}  ", *_bar(budget["used_s"], budget["limit_s"], 20, unicode)]
    if late := job_lines.late_text(job):
        yield Priority.FACT, ["  ", badge("late"), f": {late}"]
    if save := last_save_text(job):
        yield Priority.DETAIL, [f"  {save}"]
    if slowdowns := job_lines.slowdown_texts(job):
        yield Priority.MORE, [f"  training time that could be won back: {'; '.join(slowdowns)}"]
    for index, warning in enumerate(job["warnings"][:4]):
        yield Priority.MORE + index, ["  ", badge(warning["kind"]), f": {warning['summary']}"]
    yield from _grid(job, marked, width, grid_rows, unicode)
    yield from _nodes(job)


def _bar(used: float, limit: float | None, length: int, unicode: bool) -> list[Part]:
    """Return a progress bar for a budget, or nothing if it has no limit."""
    if not limit:
        return []
    full = round(length * min(max(used / limit, 0), 1))
    return [(("━" if unicode else "=") * full, "yellow"), (("─" if unicode else ".") * (length - full), "dim")]


def _glyph(status: str, unicode: bool) -> tuple[str, str]:
    return _GLYPHS[status][0 if unicode else 1], _GLYPHS[status][2]


def _grid(job: Json, marked: set[int], width: int, max_rows: int, unicode: bool) -> Iterator[Row]:
    """Yield a labelled tile for each rank of a small job, or else a grid of cells with a legend.

    If there are too many ranks for `max_rows`, each cell shows the worst status among several ranks.
    """
    size = job["world_size"]
    by_status = {status: job["grid"][status] for status in map(str, RankStatus) if status in job["grid"]}
    if size <= _MAX_TILES and size <= max_rows * (per_row := (width - 2) // _TILE_WIDTH):
        statuses = {number: status for status, ranges in by_status.items() for number in fmt.numbers_in(ranges)}
        tiles = [_tile(rank, statuses.get(rank, RankStatus.UNWATCHED), rank in marked, unicode) for rank in range(size)]
        for first in range(0, size, per_row):
            yield Priority.GRID, ["  ", *(part for tile in tiles[first : first + per_row] for part in tile)]
        return
    digits = len(str(size - 1))
    columns = 2 ** int(math.log2(max(1, width - digits - 4)))  # Powers of two line cells up with nodes.
    per_cell = 2 ** max(0, math.ceil(math.log2(size / (columns * max_rows))))
    cells: list[str] = [RankStatus.UNWATCHED] * math.ceil(size / per_cell)
    for status, ranges in (*reversed(by_status.items()), (_MARKED, job["marked"])):  # The worst overwrites the rest.
        for span in fmt.spans_in(ranges):
            for cell in range(span[0] // per_cell, span[-1] // per_cell + 1):
                cells[cell] = status
    for first in range(0, len(cells), columns):
        here = [number for number in marked if first <= number // per_cell < first + columns]
        note = f" < {fmt.ranks(here)}" if here else ""
        parts: list[Part] = [(f"  {first * per_cell:>{digits}} ", "bold red" if here else "dim")]
        parts += [_glyph(status, unicode) for status in cells[first : first + columns]]
        yield Priority.GRID, [*parts, (note if digits + 3 + columns + len(note) <= width else note[:2], "bold red")]
    entries: list[list[Part]] = [[_glyph(_MARKED, unicode), f" {job['marked_as']} "]] if marked else []
    for status, ranges in by_status.items():
        count = sum(map(len, fmt.spans_in(ranges)))
        which = ranks_text(ranges) if len(ranges) < 12 and count < size / 2 else f"{count:,}"
        entries.append([_glyph(status, unicode), f" {status}", (f": {which} ", "dim")])
    if per_cell > 1:
        entries.append([(f"(a cell is the worst of {per_cell} ranks)", "dim")])
    yield from ((Priority.FACT, parts) for parts in _flow(entries, width))


def _tile(number: int, status: str, marked: bool, unicode: bool) -> list[Part]:
    glyph, style = _glyph(_MARKED if marked else status, unicode)
    text = f" {number} {glyph} {status} "
    return [(text, style), " " * (_TILE_WIDTH - len(text))]


def _flow(entries: list[list[Part]], width: int) -> Iterator[list[Part]]:
    """Yield lines that hold the entries side by side, wrapping at `width`."""
    line: list[Part] = []
    used = 0
    for entry in entries:
        length = 2 + sum(cell_len(part if isinstance(part, str) else part[0]) for part in entry)
        if line and used + length > width:
            yield line
            line, used = [], 0
        line, used = [*line, "  ", *entry], used + length
    if line:
        yield line


def _health(hardware: Json) -> list[Part]:
    """Return the GPU and link counts of a job or a node."""
    parts: list[Part] = []
    if hardware["gpus"]:
        style = "bold red" if hardware["gpus_healthy"] < hardware["gpus"] else ""
        parts.append((f"  {hardware['gpus_healthy']:,}/{hardware['gpus']:,} GPUs healthy", style))
    if hardware.get("utilization_ratio") is not None:
        parts.append(f", {hardware['utilization_ratio']:.0%} busy")
    if hardware.get("links"):
        parts.append(f"  {hardware['links_up']:,}/{hardware['links']:,} links up")
    return parts


def _nodes(job: Json) -> Iterator[Row]:
    """Yield the totals for a job's nodes, and a table of the nodes with the worst problems."""
    silent = (f", {job['silent_nodes']:,} silent" if job["silent_nodes"] else "", "bold magenta")
    yield Priority.DETAIL, ["  ", (fmt.count(len(job["placement"]), "node"), "bold"), silent, *_health(job["hardware"])]
    table = [(_short_name(node["node"], 90), ranks_text(node["ranks"]), _status_counts(node)) for node in job["nodes"]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for index, (node, cells) in enumerate(zip(job["nodes"], table, strict=True)):
        name, *rest = (text.ljust(width) for text, width in zip(cells, widths, strict=True))
        parts: list[Part] = ["    ", (name, "bold red" if node["marked"] else ""), "  " + "  ".join(rest)]
        parts += [(f"  {node['problems'][0]}", "yellow")] if node["problems"] else _health(node)
        yield Priority.DETAIL + index, parts


def _status_counts(node: Json) -> str:
    return ", ".join(f"{count} {status}" for status, count in node["states"].items())


def _machine(node: str, machine: Json, width: int) -> Iterator[Row]:
    """Yield the rows about the hardware of the daemon's own node."""
    if not machine["gpus"] and not machine["problems"]:
        return
    yield Priority.SPACE, []
    yield Priority.MORE - 0.5, [(f"Hardware of {node}", "bold")]
    for index, problem in enumerate(machine["problems"]):
        yield Priority.MORE + index, [(f"  {problem}", "yellow")]
    for index, parts in enumerate(_flow([_gpu(gpu) for gpu in machine["gpus"]], width)):
        yield Priority.MORE - 0.5 + index, parts


def _gpu(gpu: Json) -> list[Part]:
    readings = [f"{gpu['utilization_ratio']:4.0%}"] if gpu.get("utilization_ratio") is not None else []
    if gpu.get("memory_used_bytes") is not None:
        readings.append(f"{gpu['memory_used_bytes'] / 2**30:2.0f}/{gpu['memory_total_bytes'] / 2**30:.0f} GiB")
    if gpu.get("temperature_celsius") is not None:
        readings.append(f"{gpu['temperature_celsius']:.0f} C")
    flag = " unhealthy" if not gpu["healthy"] else " stale" if gpu.get("stale") else ""
    return [(f"GPU {gpu['index']}", "dim"), (flag, "bold red"), f" {' '.join(readings)} "]


def _incidents(incidents: list[Json], now: float, width: int) -> Iterator[Row]:
    yield Priority.SPACE, []
    yield Priority.DETAIL, [("Incidents", "bold"), ("" if incidents else "  none so far", "dim")]
    for index, incident in enumerate(reversed(incidents[-_MAX_INCIDENTS:])):
        recent = now - incident["time"] < 86400
        when = _clock(incident["time"]) if recent else time.strftime("%b %d  ", time.localtime(incident["time"]))
        outcome = outcome_text(incident)
        style = "green" if outcome == Outcome.RESOLVED else "yellow"
        action = (outcome, style) if outcome else action_badge(incident)
        subject = (_short_name(incident["job"] or incident["node"], width), "bold")
        parts: list[Part] = [(f"  {when} {incident['id']} ", "dim"), action, f" {incident['kind']} ", subject]
        yield Priority.DETAIL + 1.5 * index, [*parts, f": {incident['summary']}", steps_since_save_text(incident)]
        if index == 0 and incident["advice"] and not outcome:
            for text in _wrap(f"What to do: {incident['advice']}", width - 4, 2):
                yield Priority.MORE + 1, [(f"    {text}", "dim")]
