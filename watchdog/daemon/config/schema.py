"""How a setting is declared and read, whether it is the daemon's or an alert target's.

A setting is a dataclass field such as `nvml: Annotated[bool, parse_switch] = True`. The field's name is its key in the
config file. A field that has no parser cannot be set by the user.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from watchdog.daemon.config.fallbacks import describe_unknown
from watchdog.daemon.config.parsers import Parser


def annotations_of(table: type) -> dict[str, tuple[Any, ...]]:
    """Return what follows the type in `Annotated[...]`, for each field of a dataclass that has it."""
    return {field.name: field.type.__metadata__ for field in fields(table) if hasattr(field.type, "__metadata__")}


def parsers_of(table: type, mark: str | None = None) -> dict[str, Parser]:
    """Return the parser of each setting that a dataclass declares, or of those that have `mark` after the parser."""
    annotated = annotations_of(table).items()
    return {name: parser for name, (parser, *marks) in annotated if callable(parser) and mark in (None, *marks)}


def parse_setting(parsers: Mapping[str, Parser], name: str, value: object, unknown_fix: str = "remove it") -> Any:
    """Return the parsed value. Raises ValueError, which says how to fix it, for an unknown name or an invalid value."""
    if name not in parsers:
        raise ValueError(describe_unknown(name, parsers, unknown_fix))
    return parsers[name](value)
