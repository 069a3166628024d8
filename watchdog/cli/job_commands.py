"""The commands for a running job: `stacks`, `pause`, `resume`, `kill`, `save` and `drain`."""

import click

from watchdog.cli.client import Failure, ask, parse_seconds
from watchdog.cli.options import LONGEST_PAUSE_S, json_option, print_result, socket_option

_job = click.argument("job", required=False)


@click.command()
@_job
@json_option
@socket_option
def stacks(job: str | None, as_json: bool, socket: str | None) -> None:
    """Show the stack of every rank of a running job.

    It does not disturb the job. JOB is a name or id from `meshdog status`. The default is all your jobs.
    """
    print_result(ask(socket, "stacks", target=job), as_json, "show_stacks")


@click.command()
@_job
@click.option("--for", "duration", metavar="TIME", default="1h", show_default=True, help="How long to pause.")
@socket_option
def pause(job: str | None, duration: str, socket: str | None) -> None:
    """Keep meshdog from ending a job for a while.

    The job keeps running, and only watchdog.abort() or `meshdog kill` makes meshdog end it. The pause applies on every
    node. TIME is a duration such as 90s, 30m or 2h.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    if not 0 < (seconds := parse_seconds("--for", duration)) <= LONGEST_PAUSE_S:
        raise Failure("--for: a pause must expire; give a time above 0 and up to 720h")
    click.echo(f"Job {ask(socket, 'pause', target=job, seconds=seconds)['job']} will not be ended for {duration}.")


@click.command()
@_job
@socket_option
def resume(job: str | None, socket: str | None) -> None:
    """End a pause, and restart the job's timeouts from zero.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    click.echo(f"Job {ask(socket, 'resume', target=job)['job']} is judged again.")


@click.command()
@_job
@click.option("--reason", default="", help="Text to print on the job's stderr and to store with the incident.")
@socket_option
def kill(job: str | None, reason: str, socket: str | None) -> None:
    """End a job on every node, with its torchrun launchers.

    This works in observe mode too.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    answer = ask(socket, "kill", target=job, reason=reason[:1000].encode(errors="replace").decode())
    click.echo(f"Ending job {answer['job']}. Details: meshdog explain {answer['id']}")


@click.command()
@_job
@click.option("--stop", is_flag=True, help="Stop the job once every rank has saved. It exits with 75.")
@json_option
@socket_option
def save(job: str | None, stop: bool, as_json: bool, socket: str | None) -> None:
    """Have every rank of a job save a checkpoint at the same step.

    The job must call watchdog.should_save(). This waits for the save, and prints its step. The exit status is 0 only if
    every rank has confirmed it.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    from watchdog.cli.save import save_job

    save_job(socket, job, stop, as_json)


@click.command()
@json_option
@socket_option
def drain(as_json: bool, socket: str | None) -> None:
    """Save and stop every job on this node.

    Each job is stopped on all of its nodes. One that cannot save is left running, and the exit status is then 1.
    """
    from watchdog.cli.save import drain_node

    drain_node(socket, as_json)
