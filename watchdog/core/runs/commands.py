"""Reduces a rank's command line to what stays the same when its job is resumed."""

import posixpath
import re
from collections.abc import Sequence

from watchdog.core.processes.command_lines import program_of
from watchdog.core.processes.shown_commands import command_line

_VARYING = re.compile(r"resume|restore|(ckpt|checkpoint)[-_.]?path|local[-_]rank|^--load$", re.I)


def describe(arguments: Sequence[str], folder: str) -> tuple[str, str]:
    """Return the command without options such as `--resume PATH`, and where it ran. Either is "" if it is not known."""
    program, first = program_of(arguments)
    kept, may_be_a_value = [program], False
    for word in arguments[first:]:
        name, equals, _ = word.partition("=")
        is_option = word.startswith("-")
        varies = bool((is_option or equals) and _VARYING.search(name))
        if not varies and (is_option or not may_be_a_value):
            kept.append(word)
        may_be_a_value = varies and not equals
    if not program:
        return "", ""
    return command_line(kept), folder and f"{folder} {posixpath.normpath(posixpath.join(folder, program))}"
