"""The overview as lines that fit a terminal. Where they do not all fit, the least needed are left out."""

import math
import textwrap
import time
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from watchdog.cli.views.text_views import Part, badge, budget_text, ranks_text, safe_text
from watchdog.core import fmt
from watchdog.core.states import RankStatus

Json = dict[str, Any]
_LOOKS = {  # A glyph, its stand-in for terminals without Unicode, and a style.
    "marked": ("X", "X", "bold bright_white on red"),
    "dead": ("!", "!", "bold red"),
    "silent": ("/", "/", "bold magenta"),
    "unseen": ("?", "?", "bold"),
    "stopped": ("T", "T", "bold yellow"),
    "idle": ("o", "o", "bold yellow"),
    "phase": ("◆", "p", "magenta"),
    "working": ("▲", "^", "cyan"),
    "waiting": ("□", "-", "blue"),
    "starting": ("·", ".", ""),
    "running": ("■", "#", "green"),
    "done": ("✓", "v", "green"),
}
_MAX_GRID_ROWS = 16
_MAX_TILES = 16
_MAX_INCIDENTS = 5
_OLD_S = 6


class Need(IntEnum):
    ALARM = 0
    TITLE = 1
    GRID = 2
    FACT = 3
    DETAIL = 4
    MORE = 5
    SPACE = 7  # A list's first few rows go before it, and its later ones after.


Row = tuple[float, list[Part]]


def frame(overview: Json | None, width: int, height: int | None, encoding: str, problem: str = "") -> list[Text]:
    """With no height, nothing is left out."""
    rows: list[Row] = []
    if problem:
        stale = f" This view is from {_clock(overview['time'])}." if overview else ""
        text = _wrap(f"NO ANSWER: {problem}.{stale} Trying again...", width, 3)
        rows += [
            (Need.DETAIL if index else Need.ALARM, [(each, "bold reverse red")]) for index, each in enumerate(text)
        ]
    if overview is not None:
        rows += _rows(overview, width, height, encoding.lower().startswith("utf"))
    elif not problem:
        rows.append((Need.TITLE, ["Asking the daemon..."]))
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


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _name(text: str, width: int) -> str:
    """Short enough to leave room for what follows it."""
    return fmt.printable(text, max(8, width // 3))


def _rows(overview: Json, width: int, height: int | None, unicode: bool) -> Iterator[Row]:
    jobs = sorted(overview["jobs"], key=lambda job: (job["state"] == "ended", not job["marked"]))
    about = f" on {overview['node']}, {_count(len(jobs), 'job')}"
    yield Need.TITLE + 0.5, [("meshdog", "bold"), about, (f"  {_clock(overview['time'])}", "dim")]
    for index, trouble in enumerate(overview["troubles"]):
        yield Need.FACT + index, [badge("trouble"), f": {trouble}"]
    if not jobs:
        yield Need.SPACE, []
        yield Need.TITLE, ["No jobs. A job appears at its first watchdog.beat()."]
    grid_rows = _MAX_GRID_ROWS if height is None else min(_MAX_GRID_ROWS, max(1, height // 3 // max(1, len(jobs))))
    for index, job in enumerate(jobs):
        yield Need.SPACE, []
        for need, parts in _job(job, width, grid_rows, unicode):
            # Every job's title outlasts the calm jobs' grids.
            yield need + (1.5 if index and not job["marked"] and need > Need.TITLE else 0), parts
    yield from _machine(overview["node"], overview["machine"], width)
    yield from _incidents(overview["incidents"], overview["time"], width)


def _job(job: Json, width: int, grid_rows: int, unicode: bool) -> Iterator[Row]:
    world = _count(job["world_size"], "rank")
    facts = [
        world if job["ranks_seen"] == job["world_size"] else f"{job['ranks_seen']:,} of {world} seen",
        job["step"] is not None and f"step {job['step']}",
        job.get("age_s", 0) >= _OLD_S and f"read {fmt.duration(job['age_s'])} ago",
        job["mode"] == "observe" and "observe mode",
        job.get("scheduler_job") and f"scheduler job {job['scheduler_job']}",
        f"attempt {job['attempt']}",
    ]
    name = (_name(job["job"], width), "bold")
    yield Need.TITLE, [name, "  ", badge(job["state"]), ("  " + ", ".join(fact for fact in facts if fact), "dim")]
    if marked := set(fmt.numbers_in(job["marked"])):
        nodes = [node for node, ranges in job["placement"] if not marked.isdisjoint(fmt.numbers_in(ranges))]
        title = job["marked_as"].upper() + "S" * (len(marked) > 1)
        where = f" on {fmt.some(nodes, 2)}" * bool(nodes)
        yield Need.TITLE, ["  ", (f" {title} ", _LOOKS["marked"][2]), (f" {fmt.ranks(marked)}{where}", "bold")]
    for index, text in enumerate(_wrap(job["summary"], width - 2, 3)):
        yield Need.DETAIL if index else Need.FACT, [f"  {text}"]
    if (budget := job["budget"]) and job["state"] != "running":
        yield Need.FACT, [f"  {budget_text(budget)}  ", *_bar(budget["used_s"], budget["limit_s"], 20, unicode)]
    for index, warning in enumerate(job["warnings"][:4]):
        yield Need.MORE + index, ["  ", badge(warning["kind"]), f": {warning['summary']}"]
    yield from _grid(job, marked, width, grid_rows, unicode)
    yield from _nodes(job)


def _bar(used: float, limit: float | None, length: int, unicode: bool) -> list[Part]:
    if not limit:
        return []
    full = round(length * min(max(used / limit, 0), 1))
    return [(("━" if unicode else "=") * full, "yellow"), (("─" if unicode else ".") * (length - full), "dim")]


def _glyph(kind: str, unicode: bool) -> tuple[str, str]:
    return _LOOKS[kind][0 if unicode else 1], _LOOKS[kind][2]


def _grid(job: Json, marked: set[int], width: int, max_rows: int, unicode: bool) -> Iterator[Row]:
    size = job["world_size"]
    found = {kind: job["grid"][kind] for kind in map(str, RankStatus) if kind in job["grid"]}
    if size <= _MAX_TILES and size <= max_rows * (across := (width - 2) // 15):
        kinds = {number: kind for kind, ranges in found.items() for number in fmt.numbers_in(ranges)}
        tiles = [_tile(number, kinds.get(number, "unseen"), number in marked, unicode) for number in range(size)]
        for first in range(0, size, across):
            yield Need.GRID, ["  ", *(part for tile in tiles[first : first + across] for part in tile)]
        return
    label = len(str(size - 1))
    columns = 2 ** int(math.log2(max(1, width - label - 4)))  # Powers of two keep a node's ranks in one cell.
    fold = 2 ** max(0, math.ceil(math.log2(size / (columns * max_rows))))
    cells = ["unseen"] * math.ceil(size / fold)
    for kind, ranges in (*reversed(found.items()), ("marked", job["marked"])):  # The worst is written last.
        for span in fmt.spans_in(ranges):
            for cell in range(span[0] // fold, span[-1] // fold + 1):
                cells[cell] = kind
    for first in range(0, len(cells), columns):
        here = [number for number in marked if first <= number // fold < first + columns]
        note = f" < {fmt.ranks(here)}" if here else ""
        parts: list[Part] = [(f"  {first * fold:>{label}} ", "bold red" if here else "dim")]
        parts += [_glyph(kind, unicode) for kind in cells[first : first + columns]]
        yield Need.GRID, [*parts, (note if label + 3 + columns + len(note) <= width else note[:2], "bold red")]
    entries: list[list[Part]] = [[_glyph("marked", unicode), f" {job['marked_as']} "]] if marked else []
    for kind, ranges in found.items():
        many = sum(map(len, fmt.spans_in(ranges)))
        which = ranks_text(ranges) if len(ranges) < 12 and many < size / 2 else f"{many:,}"
        entries.append([_glyph(kind, unicode), f" {kind}", (f": {which} ", "dim")])
    if fold > 1:
        entries.append([(f"(a cell is the worst of {fold} ranks)", "dim")])
    yield from ((Need.FACT, parts) for parts in _flow(entries, width))


def _tile(number: int, kind: str, marked: bool, unicode: bool) -> list[Part]:
    glyph, style = _glyph("marked" if marked else kind, unicode)
    text = f" {number} {glyph} {kind} "
    return [(text, style), " " * (15 - len(text))]


def _flow(entries: list[list[Part]], width: int) -> Iterator[list[Part]]:
    """Side by side, on as many lines as they need."""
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
    silent = (f", {job['silent_nodes']:,} silent" * bool(job["silent_nodes"]), "bold magenta")
    yield Need.DETAIL, ["  ", (_count(len(job["placement"]), "node"), "bold"), silent, *_health(job["hardware"])]
    table = [
        (_name(node["node"], 90), ranks_text(node["ranks"]), ", ".join(f"{n} {k}" for k, n in node["states"].items()))
        for node in job["nodes"]
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for index, (node, cells) in enumerate(zip(job["nodes"], table, strict=True)):
        name, *rest = (text.ljust(width) for text, width in zip(cells, widths, strict=True))
        parts: list[Part] = ["    ", (name, "bold red" if node["marked"] else ""), "  " + "  ".join(rest)]
        parts += [(f"  {node['problems'][0]}", "yellow")] if node["problems"] else _health(node)
        yield Need.DETAIL + index, parts


def _machine(node: str, machine: Json, width: int) -> Iterator[Row]:
    if not machine["gpus"] and not machine["problems"]:
        return
    yield Need.SPACE, []
    yield Need.MORE - 0.5, [(f"Hardware of {node}", "bold")]
    for index, problem in enumerate(machine["problems"]):
        yield Need.MORE + index, [(f"  {problem}", "yellow")]
    for index, parts in enumerate(_flow([_gpu(gpu) for gpu in machine["gpus"]], width)):
        yield Need.MORE - 0.5 + index, parts


def _gpu(gpu: Json) -> list[Part]:
    readings = [f"{gpu['utilization_ratio']:4.0%}"] if gpu.get("utilization_ratio") is not None else []
    if gpu.get("memory_used_bytes") is not None:
        readings.append(f"{gpu['memory_used_bytes'] / 2**30:2.0f}/{gpu['memory_total_bytes'] / 2**30:.0f} GiB")
    if gpu.get("temperature_celsius") is not None:
        readings.append(f"{gpu['temperature_celsius']:.0f} C")
    flag = " unhealthy" if not gpu["healthy"] else " stale" if gpu.get("stale") else ""
    return [(f"GPU {gpu['index']}", "dim"), (flag, "bold red"), f" {' '.join(readings)} "]


def _incidents(incidents: list[Json], now: float, width: int) -> Iterator[Row]:
    yield Need.SPACE, []
    yield Need.DETAIL, [("Incidents", "bold"), ("  none so far" * (not incidents), "dim")]
    for index, each in enumerate(reversed(incidents[-_MAX_INCIDENTS:])):
        recent = now - each["time"] < 86400
        when = _clock(each["time"]) if recent else time.strftime("%b %d  ", time.localtime(each["time"]))
        action = ("resolved", "green") if each["resolved"] else badge(each["action"])
        subject = (_name(each["job"] or each["node"], width), "bold")
        parts: list[Part] = [(f"  {when} {each['id']} ", "dim"), action, f" {each['kind']} ", subject]
        yield Need.DETAIL + 1.5 * index, [*parts, f": {each['summary']}"]
        if index == 0 and each["advice"] and not each["resolved"]:
            for text in _wrap(f"What to do: {each['advice']}", width - 4, 2):
                yield Need.MORE + 1, [(f"    {text}", "dim")]
