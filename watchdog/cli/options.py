"""The options that several commands share, and the printing of a command's result."""

import json
from typing import Any

import click

LONGEST_PAUSE_S = 30 * 86400  # Limits `pause` and `release-gpus`, which must expire in case they are forgotten.
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
socket_option = click.option(
    "--socket", metavar="PATH", help="The daemon's socket. Default: the node's and your sidecars'."
)
host_option = click.option(
    "--host", metavar="HOST[:PORT]", help="Ask the daemon on HOST over HTTP. Default port: 9847."
)
state_dir_option = click.option(
    "--state-dir", metavar="DIR", help="Read the incidents stored in DIR, and ask no daemon."
)


def print_result(result: Any, as_json: bool, view: str) -> None:
    """Print a result as JSON, or with the function `view` of `text_views`, which is imported only if needed."""
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        from watchdog.cli.views import text_views

        getattr(text_views, view)(result)
