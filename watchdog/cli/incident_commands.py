"""The commands that look back: `meshdog incidents` and `meshdog explain`."""

import math
import os
from typing import Any

import click

from watchdog.cli.client import Failure, fetch
from watchdog.cli.options import host_option, json_option, print_result, socket_option, state_dir_option
from watchdog.common.stderr import print_line
from watchdog.daemon.base.errors import RequestError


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
    from watchdog.cli.incident_sources import list_incidents
    from watchdog.cli.views import incident_views

    since = incident_views.parse_time("--since", filters["since"]) if filters["since"] is not None else -math.inf
    until = incident_views.parse_time("--until", filters["until"]) if filters["until"] is not None else math.inf
    if since > until:
        raise Failure("--since is later than --until; swap them")
    found = fetch(host, "incidents") if host else list_incidents(socket, state_dir)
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
@click.argument("incident", metavar="[ID | FILE]", required=False)
@click.option("--id", "id_in_file", metavar="ID", help="Which incident, if FILE has several. Default: the latest.")
@json_option
@socket_option
@state_dir_option
def explain(
    incident: str | None, id_in_file: str | None, as_json: bool, socket: str | None, state_dir: str | None
) -> None:
    """Show an incident's evidence, and what to do about it.

    ID is an id from `meshdog incidents`, or the start of one. The default is the latest incident.

    FILE is JSON from `meshdog explain --json`, `meshdog incidents --json`, a webhook or a state folder, or - for stdin.
    """
    from watchdog.cli import incident_file

    if incident is not None and incident_file.is_file_name(incident):
        _explain_file(incident, id_in_file, as_json)
    elif incident is not None and id_in_file is not None:
        raise click.UsageError("give the id once; --id chooses among the incidents of a FILE")
    else:
        print_result(_find_here(socket, state_dir, incident or id_in_file), as_json, "show_explanation")


def _explain_file(path: str, wanted: str | None, as_json: bool) -> None:
    import msgspec

    from watchdog.cli import incident_file
    from watchdog.daemon.incidents.incident_files import find

    if isinstance(in_file := incident_file.read(path), incident_file.Stacks):
        print_result(msgspec.to_builtins(in_file), as_json, "show_stacks")
        return
    name = incident_file.name_of(path)
    try:
        found = find(in_file, wanted)
    except RequestError:
        ids = ", ".join(incident.id for incident in in_file[-10:])
        raise Failure(f"{wanted!r} names no one incident in {name}; its latest are {ids}") from None
    if wanted is None and len(in_file) > 1:
        print_line(f"this is the latest of {len(in_file)} incidents in {name}; for another, add --id ID")
    if found.evidence is None and not found.is_warning:
        print_line(f"this copy has no stacks; `meshdog explain {found.id} --json` on {found.node} saves them too")
    print_result(found.to_dict(evidence=True), as_json, "show_explanation")


def _find_here(socket: str | None, state_dir: str | None, wanted: str | None) -> dict[str, Any]:
    """Return an incident of this node. If the latest is a warning, also point to the last job that was ended."""
    from watchdog.cli.incident_sources import find_incident, list_incidents

    found = find_incident(socket, state_dir, wanted)
    if wanted is None and found["action"] == "warned":
        own = (item for item in list_incidents(socket, state_dir) if os.geteuid() in (0, item["uid"]))
        for last in [item for item in own if item["action"] != "warned"][-1:]:
            print_line(f"the latest incident is a warning; for the last verdict, run `meshdog explain {last['id']}`")
    return found
