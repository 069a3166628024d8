"""The commands that look back: `meshdog incidents` and `meshdog explain`."""

import math
from typing import Any

import click

from watchdog.cli.client import Failure, fetch, read_incidents
from watchdog.cli.options import host_option, json_option, print_result, socket_option, state_dir_option


@click.command()
@json_option
@socket_option
@host_option
@state_dir_option
@click.option("--job", metavar="NAME", help="Only this job: a name, a pattern such as 'llama-*', or a scheduler's id.")
@click.option("--node", metavar="NAME", help="Only incidents that blame this node: a name or a pattern.")
@click.option("--kind", metavar="KIND", multiple=True, help="Only this kind, such as hang or preempted. Repeatable.")
@click.option("--since", metavar="TIME", help="Only incidents after this: an age (90m, 7d) or date (2025-03-01T14:00).")
@click.option("--until", metavar="TIME", help="Only incidents before this: an age or a date, as for --since.")
@click.option("--blamed", is_flag=True, help="List only the nodes that were blamed more than once.")
def incidents(as_json: bool, socket: str | None, host: str | None, state_dir: str | None, **filters: Any) -> None:
    """List verdicts and warnings, oldest first.

    After them, it lists the nodes that were blamed more than once. For one incident's details, run `meshdog explain`.
    """
    from watchdog.cli.views import incident_views

    since = incident_views.parse_time("--since", filters["since"]) if filters["since"] is not None else -math.inf
    until = incident_views.parse_time("--until", filters["until"]) if filters["until"] is not None else math.inf
    if since > until:
        raise Failure("--since is later than --until; swap them")
    found = fetch(host, "incidents") if host else read_incidents(socket, state_dir, "incidents")
    found = incident_views.of_kinds(found, filters["kind"])
    found = incident_views.select(found, filters["job"], filters["node"], since, until)
    blamed = incident_views.blamed_repeatedly(found)
    if filters["blamed"] and not as_json:
        incident_views.show_blamed(blamed, None)
        return
    print_result(blamed if filters["blamed"] else found, as_json, "show_incidents")
    if blamed and not as_json:
        click.echo()
        incident_views.show_blamed(blamed)


@click.command()
@click.argument("incident", metavar="[ID]", required=False)
@json_option
@socket_option
@state_dir_option
def explain(incident: str | None, as_json: bool, socket: str | None, state_dir: str | None) -> None:
    """Show an incident's evidence, and what to do about it.

    ID is an id from `meshdog incidents`, or the start of one. The default is the latest verdict.
    """
    print_result(read_incidents(socket, state_dir, "explain", incident), as_json, "show_explanation")
