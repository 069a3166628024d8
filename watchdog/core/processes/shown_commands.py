"""Turns a process's arguments into what the evidence shows: a program's name, or a command line without secrets."""

import re
import shlex
from collections.abc import Sequence

from watchdog.core.processes.command_lines import program_of

MASK = "***"
_MAX_READ, _MAX_SHOWN = 8000, 2000  # In characters.
# A setting is secret if its name has one of the first words anywhere, or one of the second at its end. So
# --hf-token is, and --tokenizer, --max-tokens and --token-file are not.
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret|credential|api[-_.]?key|access[-_.]?key|authorization|cookie|webhook"
    r"|connection[-_.]?string|(key|token|signature|(^|[-_.])(pass|pwd|pw|pat|auth|bearer|creds|dsn|sas|sig|jwt))$",
    re.I,
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80})"
_VALUE = r"""(?P<value>"[^"]*"?|'[^']*'?|[^\s&,;}"']+)"""
_SETTINGS = (  # Inside one argument: name=value, "name": value, and a shell's --name value.
    re.compile(rf"""{_NAME}["']?\s{{0,4}}[=:]\s{{0,4}}(?=(?:Bearer |Basic )?{_VALUE})"""),
    re.compile(rf"(?<!\S)(?=-){_NAME}\s+(?!--)(?={_VALUE})"),
)
_WHOLE_SETTING = re.compile(r"([+~]{0,2}[\w.-]+)=.", re.S)
_SECRET_VALUES = (
    re.compile(r"(?<=://)[^/\s:@]*:(?P<value>[^\s/]+)@"),
    re.compile(r"(?<=://)(?P<value>[\w-]{20,})@"),
    re.compile(r"\bBearer (?P<value>[^\s\"']+)"),
    re.compile(r"hooks\.slack\.com/(?P<value>[\w/]+)"),
    re.compile(r"(?<![\w/.-])(?P<value>(hf_|gh[opsur]_|AKIA|ASIA|AIza|eyJ)[A-Za-z0-9]{16}[\w.-]*)"),
    re.compile(r"(?<![\w/.-])(?P<value>(sk-|github_pat_|glpat-|xox[abps]-|wandb_v1_)[\w-]{16,})"),
)
_HELPERS = re.compile(r"from (\S+\.(?:resource_tracker|forkserver|spawn)) import")


def command_line(arguments: Sequence[str]) -> str:
    """Return the command as it would be typed, with whatever looks like a secret masked, and cut if it is long."""
    words, before, left = [], "", _MAX_READ
    for word in arguments:
        if left <= 0:
            words.append("...")
            break
        is_value = not word.startswith("--") and re.fullmatch(r"-[\w.-]+", before) and _is_secret(before)
        shown = MASK if is_value else _masked(word[:left]) + ("..." if len(word) > left else "")
        words.append(shown if shlex.quote(plain := shown.replace(MASK, "x")) == plain else shlex.quote(shown))
        before, left = word[:100], left - len(word) - 1
    text = " ".join(words)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _masked(word: str) -> str:
    if (whole := _WHOLE_SETTING.match(word)) and _is_secret(whole[1]):
        return f"{whole[1]}={MASK}"
    found = [match for pattern in _SETTINGS for match in pattern.finditer(word) if _is_secret(match["name"])]
    found += [match for pattern in _SECRET_VALUES for match in pattern.finditer(word)]
    shown, shown_to = "", 0
    for start, end in sorted(match.span("value") for match in found):
        if start >= shown_to:
            shown += word[shown_to:start] + MASK
        shown_to = max(shown_to, end)
    return shown + word[shown_to:]


def python_program(arguments: Sequence[str], of_parent: Sequence[str]) -> str:
    """Return the script or module that a child process runs, or "" if that would say no more than its kernel name."""
    program, first = program_of(arguments)
    if list(arguments) == list(of_parent) or not arguments or program == arguments[0]:
        return ""
    if program == "-c":
        return found[1][:100] if (found := _HELPERS.match(arguments[first - 1])) else ""
    return program.rpartition("/")[2][:100]
