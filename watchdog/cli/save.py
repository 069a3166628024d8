"""`meshdog save` and `meshdog drain`: asking a daemon for a save, and waiting for the result."""

import json
import secrets
import sys
from typing import Any

import click

from watchdog.cli.client import Failure, ask, ask_daemons
from watchdog.common.stderr import print_line


def save_job(socket_path: str | None, target: str | None, stop: bool, as_json: bool) -> None:
    arguments = {"target": target, "stop": stop, "request_id": secrets.token_hex(8)}
    answer = ask(socket_path, "save", **arguments)
    [result] = _wait(answer, arguments)
    _finish(result, [result], as_json)


def drain_node(socket_path: str | None, as_json: bool) -> None:
    arguments = {"stop": True, "request_id": secrets.token_hex(8)}
    answers = list(ask_daemons(socket_path, "drain", **arguments))  # Every job starts to save before any is awaited.
    results = [result for answer in answers if not isinstance(answer, Failure) for result in _wait(answer, arguments)]
    errors = [answer.message for answer in answers if isinstance(answer, Failure)]
    if not (results or errors or as_json):
        click.echo("No job is running here.")
    for error in errors:
        print_line(error)
    _finish({"jobs": results}, results, as_json, has_failed=bool(errors))


def _wait(answer: dict[str, Any], arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Ask the daemon that gave this answer again, until none of its jobs is pending."""
    while any(job["pending"] for job in answer["jobs"]):
        try:
            answer |= ask(answer["socket"], "save-result", request_id=arguments["request_id"])
        except Failure as failure:
            lost = {"pending": False, "problem": f"lost contact while waiting: {failure.message}"}
            answer["jobs"] = [job | lost if job["pending"] else job for job in answer["jobs"]]
    return [{key: value for key, value in job.items() if key != "pending"} for job in answer["jobs"]]


def _finish(document: object, results: list[dict[str, Any]], as_json: bool, has_failed: bool = False) -> None:
    from watchdog.core import fmt

    if as_json:
        click.echo(json.dumps(document, indent=2))
    for result in results:
        if not result["saved"]:
            print_line(f"job {result['job']} confirmed no save: {result['problem']}")
        elif not as_json:
            stopped = ", and is stopping" if result["stopped"] else ""
            click.echo(f"Job {fmt.printable(result['job'])} {fmt.saved(result['step'])}{stopped}.")
        if result.get("caution"):
            print_line(f"job {result['job']}: {result['caution']}")
    sys.exit(int(has_failed or not all(result["saved"] for result in results)))
