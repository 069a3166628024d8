"""The command `meshdog nodes`, which lists the suspect nodes, and forgives them."""

import json
import time
from typing import TYPE_CHECKING

import click

from watchdog.cli.client import Failure, usual_state_dirs
from watchdog.cli.options import host_option, json_option, socket_option, state_dir_option
from watchdog.common.stderr import print_line

if TYPE_CHECKING:
    from watchdog.cli.node_incidents import Gathered
    from watchdog.core.retries.suspects import Suspect


@click.command()
@json_option
@socket_option
@host_option
@state_dir_option
@click.option("--exclude", is_flag=True, help="Print only the names, with commas, or nothing if there is none.")
@click.option("--forgive", metavar="NODE", help="Clear the evidence against NODE so far, as after a repair.")
def nodes(
    as_json: bool, socket: str | None, host: str | None, state_dir: str | None, exclude: bool, forgive: str | None
) -> None:
    """List the suspect nodes, with their evidence.

    A node is a suspect for 7 days after a hardware fault, for 3 days if failures follow it, and for 1 day after a job
    lost it. A failure of the code, the network or the scheduler never counts.

    To avoid the suspects, run `sbatch --exclude=$(meshdog nodes --exclude) ...`.
    """
    from watchdog.cli.node_incidents import gather

    if as_json + exclude + (forgive is not None) > 1:
        raise click.UsageError("--json, --exclude and --forgive do not go together; give one of them")
    if exclude:
        if names := suspect_names(socket, state_dir, host):
            click.echo(",".join(names))
    elif forgive is not None:
        _forgive(forgive, gather(socket, host, state_dir), state_dir)
    else:
        from watchdog.cli.views import node_views

        suspects = _suspects(gather(socket, host, state_dir), state_dir)
        if as_json:
            click.echo(json.dumps([node_views.as_json(suspect) for suspect in suspects], indent=2))
        else:
            node_views.show_suspects(suspects)


def suspect_names(socket_path: str | None, state_dir: str | None, host: str | None = None) -> list[str]:
    """Return the nodes that a job should leave out, the most suspect first.

    What cannot be read gives only a warning on stderr, so that it keeps no job from being submitted.
    """
    from watchdog.cli.node_incidents import gather
    from watchdog.core import fmt

    try:
        suspects = _suspects(gather(socket_path, host, state_dir), state_dir)
    except Failure as failure:
        failure.show()
        return []
    if others := [suspect.node for suspect in suspects if not suspect.excluded]:
        print_line(f"suspect, but not excluded: {fmt.names(others, 4)}; `meshdog nodes` says why")
    return [suspect.node for suspect in suspects if suspect.excluded]


def _own_state_dir(state_dir: str | None) -> str:
    """Return the state folder that holds what this user has forgiven, even if the incidents come from a daemon."""
    return state_dir or usual_state_dirs()[0]


def _suspects(gathered: "Gathered", state_dir: str | None) -> list["Suspect"]:
    from watchdog.cli.forgiveness import read_forgiven
    from watchdog.core import fmt
    from watchdog.core.retries.suspects import find_suspects, is_in_the_future

    now = time.time()
    if ahead := sorted({incident.node for incident in gathered.incidents if is_in_the_future(incident, now)}):
        print_line(f"skipped incidents with a date in the future; check the clocks here and on {fmt.names(ahead, 4)}")
    return find_suspects(gathered.incidents, now, read_forgiven(_own_state_dir(state_dir)), gathered.nodes)


def _forgive(node: str, gathered: "Gathered", state_dir: str | None) -> None:
    from watchdog.cli.forgiveness import write_forgiven
    from watchdog.core import fmt

    suspects = {suspect.node: suspect for suspect in _suspects(gathered, state_dir)}
    if node not in suspects:
        others = f"the suspects are {fmt.names(list(suspects), 8)}" if suspects else "no node is one"
        raise Failure(f"--forgive: {node!r} is not a suspect, so nothing was changed; {others}")
    # Include the incidents that do not count yet, or the next failure could add up with them.
    blaming = {incident.id for incident in gathered.incidents if node in incident.blamed_nodes}
    write_forgiven(_own_state_dir(state_dir), node, blaming)
    cleared = fmt.count(len(suspects[node].evidence), "incident")
    click.echo(f"Forgave {fmt.printable(node)} for {cleared}. Later incidents count against it again.")
