"""`meshdog status --watch`: a screen on a terminal, and one view after another into a pipe."""

import contextlib
import json
import math
import os
import queue
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rich.console import Console
from rich.control import Control
from rich.text import Text

from watchdog.cli.client import Failure, read_status
from watchdog.cli.views.live_frame import frame
from watchdog.cli.views.live_source import read_overview
from watchdog.common.durations import parse_duration

Json = dict[str, Any]
_SHORTEST_S, _LONGEST_S = 0.1, 3600
_REST_S_PER_RANK = 0.002  # After a whole status, which for a large job is hard work for the daemon.
_OVERDUE_S = 4
_PIPED_WIDTH = 120


def watch_status(socket: str | None, host: str | None, interval: str, as_json: bool) -> None:
    try:
        if not _SHORTEST_S <= (interval_s := parse_duration(interval)) <= _LONGEST_S:
            raise ValueError(f"{interval!r} is out of range; give a time from 100ms to 1h")
    except ValueError as error:
        raise Failure(f"--interval: {error}") from None
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if as_json:
            _print_json(partial(read_status, socket, host), interval_s)
        elif sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            _Screen(partial(read_overview, socket, host), interval_s).run()
        else:
            _print_views(partial(read_overview, socket, host), interval_s)
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:  # Or Python would complain as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _keep_asking(read: Callable[[], Json], interval_s: float) -> Iterator[Json | Failure]:
    """Until nobody reads our output."""
    output = select.poll()
    output.register(sys.stdout.fileno(), 0)  # Errors and hang-ups are reported without being asked for.
    while True:
        began = time.monotonic()
        try:
            answer: Json | Failure = read()
        except Failure as failure:
            answer = failure
        took_s = time.monotonic() - began
        yield answer
        jobs = [] if isinstance(answer, Failure) else answer["jobs"]
        rest_s = sum(job["ranks_seen"] for job in jobs if "ranks" in job) * _REST_S_PER_RANK
        if output.poll(1000 * max(interval_s - took_s, rest_s, _SHORTEST_S / 2)):
            return


def _successes(read: Callable[[], Json], interval_s: float) -> Iterator[Json]:
    """Each outage is told once, on stderr."""
    failing = False
    for answer in _keep_asking(read, interval_s):
        if not isinstance(answer, Failure):
            yield answer
        elif not failing:
            Failure(f"{answer.message}; trying again").show()
        failing = isinstance(answer, Failure)


def _print_json(read: Callable[[], Json], interval_s: float) -> None:
    for status in _successes(read, interval_s):
        print(json.dumps(status, separators=(",", ":")), flush=True)


def _print_views(read: Callable[[], Json], interval_s: float) -> None:
    for overview in _successes(read, interval_s):
        lines = frame(overview, _PIPED_WIDTH, None, sys.stdout.encoding)
        print("\n".join(line.plain.rstrip() for line in lines), end="\n\n", flush=True)


class _Screen:
    """The daemon is asked from a thread, so that a frozen one holds up neither a resize nor the news of itself."""

    def __init__(self, read: Callable[[], Json], interval_s: float) -> None:
        self._read, self._interval_s = read, interval_s
        self._console = Console(highlight=False, force_terminal=True)
        self._events: queue.SimpleQueue[Json | Exception | int | None] = queue.SimpleQueue()
        self._asked_at = math.inf

    def run(self) -> None:
        for number in (signal.SIGWINCH, signal.SIGTSTP):
            signal.signal(number, lambda number, _: self._events.put(number))
        threading.Thread(target=self._ask, daemon=True).start()
        overview, problem = None, ""
        try:
            self._occupy(True)
            while True:
                overdue = time.monotonic() - self._asked_at > _OVERDUE_S
                self._draw(overview, problem or "the daemon is not answering" * overdue)
                with contextlib.suppress(queue.Empty):
                    event = self._events.get(timeout=1)
                    if event is None:
                        return
                    if isinstance(event, dict):
                        overview, problem = event, ""
                    elif isinstance(event, Failure):
                        problem = event.message
                    elif isinstance(event, Exception):
                        raise event
                    elif event == signal.SIGTSTP:
                        self._occupy(False)
                        os.kill(os.getpid(), signal.SIGSTOP)
                        self._occupy(True)
        finally:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                self._occupy(False)

    def _ask(self) -> None:
        try:
            for answer in _keep_asking(self._timed_read, self._interval_s):
                self._events.put(answer)
            self._events.put(None)
        except Exception as error:
            self._events.put(error)

    def _timed_read(self) -> Json:
        self._asked_at = time.monotonic()
        try:
            return self._read()
        finally:
            self._asked_at = math.inf

    def _occupy(self, on: bool) -> None:
        # Not through the console, whose buffer a signal may have left half full.
        sys.stdout.write("\x1b[0m" + str(Control.alt_screen(on)) + str(Control.show_cursor(not on)))
        sys.stdout.flush()

    def _draw(self, overview: Json | None, problem: str) -> None:
        width, height = os.get_terminal_size(sys.stdout.fileno())
        width, height = self._console.size = (width or 80, height or 24)
        lines = frame(overview, width, height, sys.stdout.encoding, problem)
        lines += [Text() for _ in range(height - len(lines))]
        with self._console.capture() as picture:
            for row, line in enumerate(lines):
                line.truncate(width, pad=True)
                self._console.control(Control.move_to(0, row))
                self._console.print(line, end="", soft_wrap=True)
        sys.stdout.write(picture.get())
        sys.stdout.flush()
