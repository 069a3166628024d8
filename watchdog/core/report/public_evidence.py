"""The part of an incident's evidence that anybody may see, and so that the status page shows.

It has no stack, exception text, command line or thread name. Those go only to the job's owner and root.
"""

from typing import Any

from msgspec import to_builtins

from watchdog.core import fmt, stack_reading
from watchdog.core.report.evidence import Evidence, RanksWithStack

_MAX_ROWS = 12


def public_evidence(evidence: Evidence) -> dict[str, Any]:
    """Return the ranks' states, what they and their children did, their last collectives, and what is left out."""
    findings = [_what_they_did(row) for row in evidence.stacks if _says_something(row)]
    findings += [
        (row.ranks, "a thread was writing a checkpoint")
        for row in evidence.threads
        if stack_reading.writes_a_checkpoint(row.stack)
    ]
    findings += [(row.ranks, "another thread had raised an exception") for row in evidence.exceptions if row.thread]
    private = {
        "stacks": any(row.stack for row in evidence.stacks),
        "exceptions": evidence.exceptions,
        "other threads": evidence.threads,
        "command lines": evidence.commands,
    }
    return {
        "states": to_builtins(evidence.states[:_MAX_ROWS]),
        "findings": [{"ranks": ranks, "text": text} for ranks, text in [*dict.fromkeys(findings)][:_MAX_ROWS]],
        "collectives": to_builtins(evidence.collectives[:_MAX_ROWS]),
        "private": [name for name, rows in private.items() if rows],
    }


def _says_something(row: RanksWithStack) -> bool:
    """Return whether these are ranks with a known wait, or child processes that may not be idle."""
    if not row.worker:
        return bool(row.waits_for)
    return row.state != "sleeping" or (bool(row.stack) and row.waits_for != stack_reading.WORK)


def _what_they_did(row: RanksWithStack) -> tuple[str, str]:
    """Return the ranks, and a text such as "waiting for its DataLoader" or "1 child process, stopped"."""
    awaited = f"waiting for {row.waits_for}" if row.waits_for else ""
    if not row.worker:
        return row.ranks, awaited
    if row.name == stack_reading.LOADER_WORKER:
        children = fmt.count(row.count, row.name)
    else:  # Its name comes from its command line.
        children = fmt.count(row.count, "child process", "child processes")
    return row.ranks, f"{children}, {awaited or row.state}"
