"""`meshdog install`: the unit, the config and the key."""

from pathlib import Path
from typing import Any

import click

from watchdog.cli.client import Failure

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.option("--key-file", metavar="FILE", help="The first node's key, or - for standard input. Default: a new one.")
@click.option("--mode", type=click.Choice(["enforce", "observe"]), help="For a new config. observe sends no signals.")
@click.option("--start/--no-start", default=True, help="Enable the service, and start or restart it. Default: yes.")
@click.option("--replace-unit", is_flag=True, help="Replace a unit that was edited, and keep a copy of it.")
@click.option("--root", metavar="DIR", type=_FOLDER, help="Write under DIR, for an image. Nothing is started.")
@click.option("--program", metavar="PATH", help="The meshdog that the unit runs. Default: this one.")
@click.option("--copy-extras", metavar="DIR", type=_FOLDER, help="Only copy the dashboards and examples to DIR.")
def install(copy_extras: Path | None, **options: Any) -> None:
    """Install and start the systemd service. Run it again after an upgrade: the config and the key are kept."""
    from watchdog.daemon.base.errors import ConfigError
    from watchdog.service import installer, package_data

    if copy_extras is not None and not (options["start"] and sum(map(bool, options.values())) == 1):
        raise Failure("--copy-extras installs nothing, so it takes no other option; run the two apart")
    try:
        if copy_extras is None:
            installer.install(installer.InstallOptions(**options), click.echo)
        else:
            click.echo("\n".join(f"Copied {each}" for each in package_data.copy_extras(copy_extras)))
    except ConfigError as error:
        raise Failure(str(error)) from None
    except BrokenPipeError:
        raise  # Nobody reads the output, which click takes quietly.
    except OSError as error:
        where = error.filename2 or error.filename or "the files"
        raise Failure(f"cannot use {where}: {error.strerror}; mend that, and run this again") from None
