"""`meshdog status --watch`: redraws the screen on a terminal, or prints one view after another into a pipe."""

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

from rich.console import Console
from rich.control import Control
from rich.text import Text

from watchdog.cli.client import Failure, parse_seconds, read_status
from watchdog.cli.views import Json
from watchdog.cli.views.live_frame import frame
from watchdog.cli.views.live_source import read_overview

_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.1, 3600  # For --interval. The minimum keeps a watch from flooding the daemon.
_REST_S_PER_RANK = 0.002  # The least wait after reading a full status, which costs the daemon 1 s for 16,384 ranks.
_OVERDUE_S = 4  # Warn if the daemon has not answered after this long, well before the request times out.
_PIPED_WIDTH = 120


def watch_status(socket: str | None, host: str | None, interval: str, as_json: bool) -> None:
    if not _MIN_INTERVAL_S <= (interval_s := parse_seconds("--interval", interval)) <= _MAX_INTERVAL_S:
        raise Failure(f"--interval: {interval!r} is out of range; give a time from 100ms to 1h")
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
    except BrokenPipeError:  # Discard further output, or Python would print an error when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _poll(read: Callable[[], Json], interval_s: float) -> Iterator[Json | Failure]:
    """Yield the result of `read`, or its Failure, at each interval until the reader of stdout has gone."""
    output = select.poll()
    output.register(sys.stdout.fileno(), 0)  # poll() reports errors and hang-ups even with an empty event mask.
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
        if output.poll(1000 * max(interval_s - took_s, rest_s, _MIN_INTERVAL_S / 2)):
            return


def _successes(read: Callable[[], Json], interval_s: float) -> Iterator[Json]:
    """Yield the results of `read` that succeed. Report each outage once, on stderr."""
    failing = False
    for answer in _poll(read, interval_s):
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
    """The full-screen view. A thread polls the daemon, so the screen still resizes and warns if the daemon freezes."""

    def __init__(self, read: Callable[[], Json], interval_s: float) -> None:
        self._read, self._interval_s = read, interval_s
        self._console = Console(highlight=False, force_terminal=True)
        # An event is an overview, an error, a signal's number, or None when the terminal has closed.
        self._events: queue.SimpleQueue[Json | Exception | int | None] = queue.SimpleQueue()
        self._asked_at = math.inf  # When the unanswered request was sent, if there is one.

    def run(self) -> None:
        """Redraw after each event, and at least once a second. Restore the terminal on Ctrl-Z and on exit."""
        for number in (signal.SIGWINCH, signal.SIGTSTP):
            signal.signal(number, lambda number, _: self._events.put(number))
        threading.Thread(target=self._poll_in_thread, daemon=True).start()
        overview, problem = None, ""
        try:
            self._use_alternate_screen(True)
            while True:
                overdue = time.monotonic() - self._asked_at > _OVERDUE_S
                self._draw(overview, problem or ("the daemon is not answering" if overdue else ""))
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
                        self._use_alternate_screen(False)
                        os.kill(os.getpid(), signal.SIGSTOP)
                        self._use_alternate_screen(True)
        finally:
            with contextlib.suppress(OSError):  # The terminal may be gone.
                self._use_alternate_screen(False)

    def _poll_in_thread(self) -> None:
        try:
            for answer in _poll(self._timed_read, self._interval_s):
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

    def _use_alternate_screen(self, on: bool) -> None:
        # Write directly, because a signal may have left partial output in the console's buffer.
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
