"""The `meshdog` command. Each command imports what it needs, so that `status` starts quickly."""

import json
import logging
import math
import os
import signal
import sys
from typing import Any

import click

from watchdog.cli.client import Failure, ask, ask_each, ask_or_read, fetch, read_status
from watchdog.cli.install import install
from watchdog.common.durations import parse_duration
from watchdog.own_collectors import use_own_collectors

_LONGEST_PAUSE_S = 30 * 86400
_config = click.option("--config", metavar="FILE", help="A TOML file of settings.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_socket = click.option("--socket", metavar="PATH", help="The daemon's socket.")
_host = click.option("--host", metavar="HOST[:PORT]", help="Ask that daemon over HTTP.")
_state_dir = click.option("--state-dir", metavar="DIR", help="Read this folder, with no daemon.")
_job = click.argument("job", required=False)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="meshdog")
def main() -> None:
    """End a broken training job on every node, and name the rank that broke it."""
    logging.basicConfig(format="meshdog: %(message)s")
    use_own_collectors()


main.add_command(install)


@main.command()
@_config
@click.option("--node", metavar="NAME", help="This node's name. Default: the host name.")
@click.option("--bind", metavar="HOST:PORT", help="The mesh's address, UDP and TCP. Default port: 7947.")
@click.option("--peer", "peers", metavar="HOST:PORT", multiple=True, help="Another daemon to try. Repeatable.")
@click.option("--http", metavar="HOST:PORT", help="For metrics and the status page, or off. Default: 127.0.0.1:9847.")
@click.option("--socket", metavar="PATH", help="Where ranks and commands connect.")
@click.option("--state-dir", metavar="DIR", help="Where incidents are kept.")
@click.option("--key-file", metavar="FILE", help="The mesh's key. Without one the mesh stays on loopback.")
@click.option("--mode", metavar="MODE", help="enforce, or observe: the same verdicts with no signals.")
@click.option("--check", is_flag=True, help="Only say whether the daemon would start with these settings.")
def daemon(check: bool, **flags: Any) -> None:
    """Watch the jobs on this node. SIGHUP reloads the settings."""
    from watchdog.daemon.base.errors import ConfigError
    from watchdog.daemon.config.settings import load_settings, unknown_variables

    try:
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
    except ConfigError as error:
        raise Failure(str(error)) from None


@main.command(context_settings={"allow_interspersed_args": False})
@_config
@click.option("--node", metavar="NAME", help="This node's name. Default: Slurm's, or the host name.")
@click.option(
    "--bind", metavar="HOST[:PORT]", help="The mesh's address. Default: every one, and a port in 21000-21511."
)
@click.option("--peer", "peers", metavar="HOST[:PORT]", multiple=True, help="Another node of the job. Repeatable.")
@click.option("--http", metavar="HOST:PORT", help="For metrics and the status page. Default: off.")
@click.option("--socket", metavar="PATH", help="Where ranks and commands connect. Default: a private one.")
@click.option("--state-dir", metavar="DIR", help="Where incidents are kept.")
@click.option("--key-file", metavar="FILE", help="Default: MESHDOG_KEY, else ~/.config/meshdog/mesh.key.")
@click.option("--mode", metavar="enforce|observe", help="observe sends no signals.")
@click.option("--auto/--no-auto", default=True, help="Watch torch scripts that never call watchdog.beat().")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], auto: bool, **flags: Any) -> None:
    """Run COMMAND, one node's launcher or one rank, with a daemon beside it.

    Exits with its status, or after a verdict with 75 (a retry is allowed) or 76 (it is not).
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # click would turn an early Ctrl-C into status 1.
    from watchdog.sidecar.supervisor import Supervisor

    sys.exit(Supervisor(command, flags, auto).run())


@main.command()
@click.option("--nodes", type=click.IntRange(1), help="How many run it together. Default: the launcher's tasks.")
@click.option("--peer", "peers", metavar="HOST[:PORT]", multiple=True, help="The first node, if no launcher says.")
@click.option("--wait", metavar="TIME", default="1m", show_default=True, help="For the other nodes.")
@click.option("--node", metavar="NAME", help="This node's name.")
@click.option("--bind", metavar="HOST[:PORT]", help="As for `meshdog run`.")
@click.option("--key-file", metavar="FILE", help="As for `meshdog run`.")
@_config
@_json
@_socket
def doctor(nodes: int | None, wait: str, as_json: bool, **flags: Any) -> None:
    """Check this node, or under srun or mpirun all of them, before a job starts. Exits with 1 if it finds a problem."""
    from watchdog.doctor.multi_node import examine

    try:
        wait_s = parse_duration(wait)
    except ValueError as error:
        raise Failure(f"--wait: {error}") from None
    report = examine(flags, nodes, wait_s)
    _print(report, as_json, "show_checks")
    sys.exit(not report["ok"])


def _print(result: Any, as_json: bool, view: str) -> None:
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        from watchdog.cli.views import text_views

        getattr(text_views, view)(result)


@main.command()
@_json
@_socket
@_host
@click.option("--watch", is_flag=True, help="Keep the view up to date, until Ctrl-C.")
@click.option("--interval", metavar="TIME", default="2s", show_default=True, help="Between updates of --watch.")
def status(as_json: bool, socket: str | None, host: str | None, watch: bool, interval: str) -> None:
    """Show each job that has ranks on this node, across all its nodes."""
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
@click.option(
    "--job", metavar="NAME", help="Only this job's: a name, a pattern such as 'llama-*', or a scheduler's id."
)
@click.option("--node", metavar="NAME", help="Only those that blame this node: a name or a pattern.")
@click.option("--since", metavar="TIME", help="How long ago, as 90m or 7d, or a date, as 2025-03-01T14:00.")
@click.option("--until", metavar="TIME", help="Likewise.")
@click.option("--blamed", is_flag=True, help="List only the nodes that were blamed more than once.")
def incidents(as_json: bool, socket: str | None, host: str | None, state_dir: str | None, **only: Any) -> None:
    """List verdicts and warnings, oldest first, and the nodes that are blamed again and again."""
    from watchdog.cli.views import incident_views

    since = incident_views.parse_time("--since", only["since"]) if only["since"] is not None else -math.inf
    until = incident_views.parse_time("--until", only["until"]) if only["until"] is not None else math.inf
    if since > until:
        raise Failure("--since is later than --until; swap them")
    found = fetch(host, "incidents") if host else ask_or_read(socket, state_dir, "incidents")
    found = incident_views.chosen(found, only["job"], only["node"], since, until)
    blamed = incident_views.blamed_repeatedly(found)
    if only["blamed"] and not as_json:
        incident_views.show_blamed(blamed, None)
        return
    _print(blamed if only["blamed"] else found, as_json, "show_incidents")
    if blamed and not as_json:
        click.echo()
        incident_views.show_blamed(blamed)


@main.command("alert-test")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--config", metavar="FILE", help="The TOML file with the webhooks. Default: the daemon's.")
@click.option("--severity", type=click.Choice(["critical", "warning", "info"]), default="info", show_default=True)
def alert_test(names: tuple[str, ...], config: str | None, severity: str) -> None:
    """Send a sample alert to every webhook, or to the webhooks and commands that are named, whatever their filters."""
    from watchdog.cli.send_test_alert import send_samples

    sys.exit(not send_samples(config, names, severity))


@main.command()
@click.argument("incident", metavar="[ID]", required=False)
@_json
@_socket
@_state_dir
def explain(incident: str | None, as_json: bool, socket: str | None, state_dir: str | None) -> None:
    """Show an incident's evidence, and what to do. Default: the latest verdict."""
    _print(ask_or_read(socket, state_dir, "explain", incident), as_json, "show_explanation")


@main.command()
@_job
@_json
@_socket
def stacks(job: str | None, as_json: bool, socket: str | None) -> None:
    """Show where every rank of a live job is, without disturbing it."""
    _print(ask(socket, "stacks", target=job), as_json, "show_stacks")


@main.command()
@_job
@click.option("--for", "duration", metavar="TIME", default="1h", show_default=True, help="When the pause expires.")
@_socket
def pause(job: str | None, duration: str, socket: str | None) -> None:
    """Keep meshdog from ending a job, on every node, for a while."""
    try:
        if not 0 < (seconds := parse_duration(duration)) <= _LONGEST_PAUSE_S:
            raise ValueError("a pause must expire; give a time above 0 and up to 720h")
    except ValueError as error:
        raise Failure(f"--for: {error}") from None
    click.echo(f"Job {ask(socket, 'pause', target=job, seconds=seconds)['job']} will not be ended for {duration}.")


@main.command()
@_job
@_socket
def resume(job: str | None, socket: str | None) -> None:
    """End a pause. The job's timers start afresh."""
    click.echo(f"Job {ask(socket, 'resume', target=job)['job']} is judged again.")


@main.command()
@_job
@click.option("--reason", default="", help="Shown on the job's stderr, and kept with the incident.")
@_socket
def kill(job: str | None, reason: str, socket: str | None) -> None:
    """End a job on every node, with its torchrun launchers."""
    answer = ask(socket, "kill", target=job, reason=reason[:1000].encode(errors="replace").decode())
    click.echo(f"Ending job {answer['job']}. Details: meshdog explain {answer['id']}")


@main.command("release-gpus")
@click.option("--for", "duration", metavar="TIME", default="10m", show_default=True, help="0 ends a release.")
@_socket
def release_gpus(duration: str, socket: str | None) -> None:
    """Close this node's GPUs for a while, so that one can be reset, or MIG or the driver changed."""
    try:
        if (seconds := parse_duration(duration)) > _LONGEST_PAUSE_S:
            raise ValueError("a release must expire; give a time up to 720h")
    except ValueError as error:
        raise Failure(f"--for: {error}") from None
    if isinstance(answer := next(ask_each(socket, "release-gpus", seconds=seconds)), Failure):
        raise answer
    state = f"released for {duration}" if seconds else "read again"
    click.echo(f"The GPUs of {answer['node']} are {state}.")


@main.command()
@click.argument("file")
def keygen(file: str) -> None:
    """Write a new mesh key to FILE, readable only by you."""
    from watchdog.daemon.config.keys import write_key

    try:
        write_key(file)
    except FileExistsError:
        raise Failure(f"{file} exists, and a key is never overwritten; remove it or name another file") from None
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}; name a file in a folder that you can write") from None
    click.echo(f"Wrote {file}. Copy it to every node, and start each daemon with --key-file.")


@main.command()
@click.option(
    "--fault",
    type=click.Choice(["hang", "crash", "kill", "stop", "abort", "desync", "none"]),
    default="hang",
    show_default=True,
    help="What happens to the last rank.",
)
@click.option("--nodes", type=click.IntRange(1, 8), default=2, show_default=True, help="Nodes of two ranks each.")
@click.option("--plain", is_flag=True, help="Use plain Python ranks, as when torch is not installed.")
def demo(fault: str, nodes: int, plain: bool) -> None:
    """Watch a fault being caught, with real daemons and launchers on this machine."""
    from watchdog.cli.demo import run_demo

    run_demo(fault, nodes, plain)
