"""The command `meshdog requeue`."""

import click


@click.command()
def requeue() -> None:
    raise NotImplementedError
