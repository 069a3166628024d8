"""Formats the daemon's answers for a terminal."""

from typing import Any

Json = dict[str, Any]
