"""The command `meshdog nodes`."""

import click


@click.command()
def nodes() -> None:
    raise NotImplementedError
