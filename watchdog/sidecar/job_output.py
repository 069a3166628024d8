"""Sends the sidecar's log to the job's output."""

import logging

from watchdog.common.stderr import print_message


class JobOutputHandler(logging.Handler):
    """Prints each record as meshdog's other messages are printed: on a fresh line, and with the time."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_message(self.format(record).encode(errors="backslashreplace").decode() + "\n")
        except Exception:
            self.handleError(record)
