"""The `meshdog` command line. Each command imports its own modules, so that `status` starts quickly."""

import json
import logging
import math
import os
import signal
import sys
from typing import Any

import click

from watchdog.cli.client import Failure, ask, ask_daemons, fetch, parse_seconds, read_incidents, read_status
from watchdog.cli.demo_command import demo
from watchdog.cli.install import install
from watchdog.cli.nodes import nodes
from watchdog.cli.requeue import requeue
from watchdog.daemon.base.errors import ConfigError, RequestError
from watchdog.own_collectors import use_own_collectors

_LONGEST_PAUSE_S = 30 * 86400  # Limits `pause` and `release-gpus`, which must expire in case they are forgotten.
_RESTARTS = click.IntRange(0, 1_000_000)
_config = click.option("--config", metavar="FILE", help="The TOML config file. Default: MESHDOG_CONFIG.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
_socket = click.option("--socket", metavar="PATH", help="The daemon's socket. Default: the node's and your sidecars'.")
_host = click.option("--host", metavar="HOST[:PORT]", help="Ask the daemon on HOST over HTTP. Default port: 9847.")
_state_dir = click.option("--state-dir", metavar="DIR", help="Read the incidents stored in DIR, and ask no daemon.")
_store_in = click.option("--state-dir", metavar="DIR", help="Where to store incidents. Default: see above.")
_mode = click.option("--mode", metavar="enforce|observe", help="observe only reports verdicts. Default: enforce.")
_job = click.argument("job", required=False)
# For `run` and `doctor`, which a launcher starts on each node of a job.
_job_node = click.option(
    "--node", metavar="NAME", help="This node's name. Default: its name in Slurm, or the host name."
)
_job_bind = click.option(
    "--bind", metavar="HOST[:PORT]", help="Where to listen for other nodes. Default: a port in 21000-21511."
)
_job_key_file = click.option(
    "--key-file", metavar="FILE", help="The shared key. Default: MESHDOG_KEY, or ~/.config/meshdog/mesh.key."
)


class _Commands(click.Group):
    """The group of all commands. It shows a ConfigError or a RequestError as a Failure, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ConfigError, RequestError) as error:
            raise Failure(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="meshdog")
def main() -> None:
    """End a broken training job on every node, and name the rank that broke it.

    To see how it works, run `meshdog demo`. To watch your own job, put `meshdog run --` before its launcher.
    """
    logging.basicConfig(format="meshdog: %(message)s")
    use_own_collectors()


main.add_command(demo)
main.add_command(install)
main.add_command(nodes)
main.add_command(requeue)


@main.command()
@_config
@click.option("--node", metavar="NAME", help="This node's name. Default: the host name.")
@click.option("--bind", metavar="HOST:PORT", help="Where to listen for other daemons (UDP, TCP). Default port: 7947.")
@click.option("--peer", "peers", metavar="HOST:PORT", multiple=True, help="Another daemon to contact. Repeatable.")
@click.option("--http", metavar="HOST:PORT", help="Serve metrics and the status page, or off. Default: 127.0.0.1:9847.")
@click.option("--socket", metavar="PATH", help="The Unix socket for ranks and commands. Default: see above.")
@_store_in
@click.option("--key-file", metavar="FILE", help="The key that all nodes share. Without a key, only loopback is used.")
@_mode
@click.option("--check", is_flag=True, help="Check whether the daemon would start with these settings, and exit.")
def daemon(check: bool, **flags: Any) -> None:
    """Run the daemon that watches this node's jobs.

    It runs in the foreground, and SIGHUP reloads its settings. A flag overrides a MESHDOG_* variable, which overrides
    the config file.

    For root, the defaults are /etc/meshdog/meshdog.toml, /run/meshdog/meshdog.sock and /var/lib/meshdog. For other
    users, they are no config file, /tmp/meshdog-UID/meshdog.sock and ~/.local/state/meshdog.
    """
    from watchdog.daemon.config.settings import load_settings, unknown_variables

    settings = load_settings(flags, os.environ)
    for warning in unknown_variables(os.environ):
        logging.warning("%s", warning)
    if check:
        from watchdog.daemon.config_check import check_settings

        check_settings(settings)
        click.echo("The settings are good.")
        return
    import asyncio

    from watchdog.daemon.main import serve

    logging.getLogger("watchdog").setLevel(logging.INFO)
    asyncio.run(serve(settings, lambda: load_settings(flags, os.environ)))


@main.command(context_settings={"allow_interspersed_args": False})
@_config
@_job_node
@_job_bind
@click.option("--peer", "peers", metavar="HOST[:PORT]", multiple=True, help="Another node of the job. Repeatable.")
@click.option("--http", metavar="HOST:PORT", help="Serve metrics and the status page. Default: off.")
@click.option("--socket", metavar="PATH", help="The Unix socket for ranks and commands. Default: a new private one.")
@_store_in
@_job_key_file
@_mode
@click.option("--auto/--no-auto", default=True, help="Also watch torch scripts that never call beat(). Default: yes.")
@click.option("--time-limit", metavar="TIME", help="Save and stop before this much time has passed. Default: Slurm's.")
@click.option("--restarts", metavar="N", type=_RESTARTS, default=0, help="Restart after a verdict up to N times.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], auto: bool, time_limit: str | None, **flags: Any) -> None:
    """Run a training command, and watch it with its own daemon.

    COMMAND is one node's launcher, such as torchrun, or one rank. Run it this way on every node. Incidents are stored
    under ~/.local/state/meshdog, or /var/lib/meshdog for root.

    The exit status is COMMAND's. If meshdog ends the job, it is 75 (the job may be retried) or 76 (do not retry).

    With --restarts, every node runs COMMAND again if the failure may pass, with MESHDOG_RESTART_COUNT set.

    If the ranks call watchdog.should_save(), SIGTERM makes them save and stop, and SIGUSR1 makes them save.
    """
    if time_limit is not None:
        flags["time_limit_s"] = parse_seconds("--time-limit", time_limit)
        if not flags["time_limit_s"]:
            raise Failure("--time-limit: 0 leaves no time to train; give a longer time, such as 4h, or off")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # click would turn an early Ctrl-C into status 1.
    from watchdog.sidecar.supervisor import Supervisor

    sys.exit(Supervisor(command, flags, auto).run())


@main.command()
@click.option("--nodes", type=click.IntRange(1), help="How many nodes run this check. Default: the launcher's tasks.")
@click.option("--peer", "peers", metavar="HOST[:PORT]", multiple=True, help="The first node, if no launcher names it.")
@click.option("--wait", metavar="TIME", default="1m", show_default=True, help="How long to wait for the other nodes.")
@_job_node
@_job_bind
@_job_key_file
@_config
@_json
@click.option("--socket", metavar="PATH", help="The socket of the daemon to check. Default: the node's.")
def doctor(nodes: int | None, wait: str, as_json: bool, **flags: Any) -> None:
    """Check that nodes are ready to run a watched job.

    It checks this node, or all nodes if you start it with srun or mpirun. The exit status is 1 if it finds a problem.
    TIME is a duration such as 90s, 30m or 2h.
    """
    from watchdog.doctor.multi_node import examine

    report = examine(flags, nodes, parse_seconds("--wait", wait))
    _print(report, as_json, "show_checks")
    sys.exit(not report["ok"])


def _print(result: Any, as_json: bool, view: str) -> None:
    """Print a result as JSON, or with the function `view` of `text_views`, which is imported only if needed."""
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        from watchdog.cli.views import text_views

        getattr(text_views, view)(result)


@main.command()
@_json
@_socket
@_host
@click.option("--watch", is_flag=True, help="Show a live view, until Ctrl-C.")
@click.option("--interval", metavar="TIME", default="2s", show_default=True, help="How often --watch refreshes.")
def status(as_json: bool, socket: str | None, host: str | None, watch: bool, interval: str) -> None:
    """Show the state of this node's jobs.

    It shows every job that has ranks on this node, including the job's ranks on other nodes. TIME is a duration from
    100ms to 1h.
    """
    if watch:
        from watchdog.cli.views.live import watch_status

        watch_status(socket, host, interval, as_json)
    else:
        _print(read_status(socket, host), as_json, "show_status")


@main.command()
@_json
@_socket
@_host
@_state_dir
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
    _print(blamed if filters["blamed"] else found, as_json, "show_incidents")
    if blamed and not as_json:
        click.echo()
        incident_views.show_blamed(blamed)


@main.command("alert-test")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--config", metavar="FILE", help="The TOML config file with the webhooks. Default: the daemon's.")
@click.option("--severity", type=click.Choice(["critical", "warning", "info"]), default="info", show_default=True)
def alert_test(names: tuple[str, ...], config: str | None, severity: str) -> None:
    """Send a test alert to the configured webhooks.

    Each NAME is a webhook or an incident command in the config file. With no NAME, use every webhook and no command.
    Filters are ignored, so --severity only sets the alert's severity. The exit status is 1 if any delivery fails.
    """
    from watchdog.cli.send_test_alert import send_samples

    sys.exit(not send_samples(config, names, severity))


@main.command()
@click.argument("incident", metavar="[ID]", required=False)
@_json
@_socket
@_state_dir
def explain(incident: str | None, as_json: bool, socket: str | None, state_dir: str | None) -> None:
    """Show an incident's evidence, and what to do about it.

    ID is an id from `meshdog incidents`, or the start of one. The default is the latest verdict.
    """
    _print(read_incidents(socket, state_dir, "explain", incident), as_json, "show_explanation")


@main.command()
@_job
@_json
@_socket
def stacks(job: str | None, as_json: bool, socket: str | None) -> None:
    """Show the stack of every rank of a running job.

    It does not disturb the job. JOB is a name or id from `meshdog status`. The default is all your jobs.
    """
    _print(ask(socket, "stacks", target=job), as_json, "show_stacks")


@main.command()
@_job
@click.option("--for", "duration", metavar="TIME", default="1h", show_default=True, help="How long to pause.")
@_socket
def pause(job: str | None, duration: str, socket: str | None) -> None:
    """Keep meshdog from ending a job for a while.

    The job keeps running, and only watchdog.abort() or `meshdog kill` makes meshdog end it. The pause applies on every
    node. TIME is a duration such as 90s, 30m or 2h.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    if not 0 < (seconds := parse_seconds("--for", duration)) <= _LONGEST_PAUSE_S:
        raise Failure("--for: a pause must expire; give a time above 0 and up to 720h")
    click.echo(f"Job {ask(socket, 'pause', target=job, seconds=seconds)['job']} will not be ended for {duration}.")


@main.command()
@_job
@_socket
def resume(job: str | None, socket: str | None) -> None:
    """End a pause, and restart the job's timeouts from zero.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    click.echo(f"Job {ask(socket, 'resume', target=job)['job']} is judged again.")


@main.command()
@_job
@click.option("--reason", default="", help="Text to print on the job's stderr and to store with the incident.")
@_socket
def kill(job: str | None, reason: str, socket: str | None) -> None:
    """End a job on every node, with its torchrun launchers.

    This works in observe mode too.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    answer = ask(socket, "kill", target=job, reason=reason[:1000].encode(errors="replace").decode())
    click.echo(f"Ending job {answer['job']}. Details: meshdog explain {answer['id']}")


@main.command()
@_job
@click.option("--stop", is_flag=True, help="Stop the job once every rank has saved. It exits with 75.")
@_json
@_socket
def save(job: str | None, stop: bool, as_json: bool, socket: str | None) -> None:
    """Have every rank of a job save a checkpoint at the same step.

    The job must call watchdog.should_save(). This waits for the save, and prints its step. The exit status is 0 only if
    every rank has confirmed it.

    JOB is a name or id from `meshdog status`. You can leave it out if you have only one job.
    """
    from watchdog.cli.save import save_job

    save_job(socket, job, stop, as_json)


@main.command()
@_json
@_socket
def drain(as_json: bool, socket: str | None) -> None:
    """Save and stop every job on this node.

    Each job is stopped on all of its nodes. One that cannot save is left running, and the exit status is then 1.
    """
    from watchdog.cli.save import drain_node

    drain_node(socket, as_json)


@main.command("release-gpus")
@click.option("--for", "duration", metavar="TIME", default="10m", show_default=True, help="How long to release them.")
@_socket
def release_gpus(duration: str, socket: str | None) -> None:
    """Make the daemon close this node's GPUs for a while.

    Use it before you reset a GPU, or change MIG or the driver. Only root and the daemon's user may run it.
    TIME is a duration such as 90s, 30m or 2h. `--for 0` ends a release.
    """
    if (seconds := parse_seconds("--for", duration)) > _LONGEST_PAUSE_S:
        raise Failure("--for: a release must expire; give a time up to 720h")
    if isinstance(answer := next(ask_daemons(socket, "release-gpus", seconds=seconds)), Failure):
        raise answer
    state = f"released for {duration}" if seconds else "read again"
    click.echo(f"The GPUs of {answer['node']} are {state}.")


@main.command()
@click.argument("file")
def keygen(file: str) -> None:
    """Write a new key for the daemons to FILE.

    Daemons sign their messages with the key, so every node needs the same one. Only you can read the file.
    """
    from watchdog.daemon.config.keys import write_key

    try:
        write_key(file)
    except FileExistsError:
        raise Failure(f"{file} exists, and a key is never overwritten; remove it or name another file") from None
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}; name a file in a folder that you can write") from None
    click.echo(f"Wrote {file}. Copy it to every node, and start each daemon with --key-file.")
