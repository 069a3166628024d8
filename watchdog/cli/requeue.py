"""The command `meshdog requeue`."""

import sys

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--config", metavar="FILE", help="The TOML config file of `meshdog run`. Default: MESHDOG_CONFIG.")
@click.option("--state-dir", metavar="DIR", help="Where `meshdog run` stores incidents, if it was given this flag.")
@click.option(
    "--max-requeues", metavar="N", type=click.IntRange(0), default=20, help="Requeue at most N times. Default: 20."
)
@click.option(
    "--max-without-progress",
    metavar="N",
    type=click.IntRange(1),
    default=3,
    help="Stop after N runs in a row that get no further than an earlier one. Default: 3.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def requeue(command: tuple[str, ...], max_requeues: int, max_without_progress: int, **flags: str | None) -> None:
    """Requeue this Slurm job, if its last verdict allows a retry.

    Use it in a batch script. It excludes the nodes that are at fault, and declines after a bug or scancel.

    \b
      exec meshdog requeue -- srun --kill-on-bad-exit=0 meshdog run -- python train.py

    With COMMAND, it runs that first, and does not wait for a dead node's tasks. Without, put it after srun.

    The exit status is 75 or 76 if a verdict ended the job, as for `meshdog run`. Otherwise it is COMMAND's, or 0.
    """
    from watchdog.cli.slurm.requeuing import Requeuing
    from watchdog.core.retries.requeue import RequeueLimits

    sys.exit(Requeuing(flags, RequeueLimits(max_requeues, max_without_progress)).run(command))
