"""Formats the daemon's answers for a terminal."""

from typing import Any

Json = dict[str, Any]
Part = str | tuple[str, str]  # A text, or a text and its style.


def ranks_text(numbers: str) -> str:
    """Return "rank 3" or "ranks 0-2,7" for a list of ranks from the JSON, cut short if it is long."""
    return f"{'rank' if numbers.isdigit() else 'ranks'} {numbers if len(numbers) < 60 else numbers[:57] + '...'}"
