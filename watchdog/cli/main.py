"""The `meshdog` command line. Each command imports its own modules, so that `status` starts quickly."""

import logging
import os
import signal
import sys
from typing import Any

import click

from watchdog.cli.client import Failure, NoDaemon, ask_daemons, parse_seconds, read_status
from watchdog.cli.demo_command import demo
from watchdog.cli.incident_commands import explain, incidents
from watchdog.cli.install import install
from watchdog.cli.job_commands import drain, kill, pause, resume, save, stacks
from watchdog.cli.nodes import nodes
from watchdog.cli.options import LONGEST_PAUSE_S, host_option, json_option, print_result, socket_option
from watchdog.cli.preload import modules_to_preload
from watchdog.cli.report import report
from watchdog.cli.requeue import requeue
from watchdog.common.stderr import TIME_FORMAT
from watchdog.daemon.base.errors import ConfigError, RequestError
from watchdog.own_collectors import use_own_collectors

_RESTARTS = click.IntRange(0, 1_000_000)
_config = click.option("--config", metavar="FILE", help="The TOML config file. Default: MESHDOG_CONFIG.")
_store_in = click.option("--state-dir", metavar="DIR", help="Where to store incidents. Default: see above.")
_mode = click.option("--mode", metavar="enforce|observe", help="observe only reports verdicts. Default: enforce.")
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


for _command in (drain, explain, incidents, kill, pause, resume, save, stacks):
    main.add_command(_command)
main.add_command(demo)
main.add_command(install)
main.add_command(nodes)
main.add_command(report)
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

    if "JOURNAL_STREAM" not in os.environ:  # systemd's journal adds the time itself.
        logging.basicConfig(format="meshdog: %(message)s [%(asctime)s]", datefmt=TIME_FORMAT, force=True)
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
@click.option("--preload", metavar="MODULE,...", multiple=True, help="Import these ahead of each restart.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], auto: bool, time_limit: str | None, **flags: Any) -> None:
    """Run a training command, and watch it with its own daemon.

    COMMAND is one node's launcher, such as torchrun, or one rank. Run it this way on every node. Incidents are stored
    under ~/.local/state/meshdog, or /var/lib/meshdog for root.

    The exit status is COMMAND's. If meshdog ends the job, it is 75 (the job may be retried) or 76 (do not retry).

    With --restarts, every node runs COMMAND again if the failure may pass, with MESHDOG_RESTART_COUNT set.
    With --preload torch, that run has imported torch beforehand.

    If the ranks call watchdog.should_save(), SIGTERM makes them save and stop, and SIGUSR1 makes them save.
    """
    if time_limit is not None:
        flags["time_limit_s"] = parse_seconds("--time-limit", time_limit)
        if not flags["time_limit_s"]:
            raise Failure("--time-limit: 0 leaves no time to train; give a longer time, such as 4h, or off")
    flags["preload"] = modules_to_preload(flags["preload"], command)
    if flags["preload"] and not flags["restarts"]:
        raise Failure("--preload only makes restarts quicker; add --restarts N, or leave it out")
    if flags["preload"] and not auto:
        raise Failure("--preload does not work with --no-auto; leave one of them out")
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
@json_option
@click.option("--socket", metavar="PATH", help="The socket of the daemon to check. Default: the node's.")
def doctor(nodes: int | None, wait: str, as_json: bool, **flags: Any) -> None:
    """Check that nodes are ready to run a watched job.

    It checks this node, or all nodes if you start it with srun or mpirun. The exit status is 1 if it finds a problem.
    TIME is a duration such as 90s, 30m or 2h.
    """
    from watchdog.doctor.multi_node import examine

    checks = examine(flags, nodes, parse_seconds("--wait", wait))
    print_result(checks, as_json, "show_checks")
    sys.exit(not checks["ok"])


@main.command()
@json_option
@socket_option
@host_option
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
        return
    try:
        print_result(read_status(socket, host), as_json, "show_status")
    except NoDaemon as error:
        raise Failure(f"{error.message}. For jobs that have ended, run `meshdog incidents`") from None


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


@main.command("release-gpus")
@click.option("--for", "duration", metavar="TIME", default="10m", show_default=True, help="How long to release them.")
@socket_option
def release_gpus(duration: str, socket: str | None) -> None:
    """Make the daemon close this node's GPUs for a while.

    Use it before you reset a GPU, or change MIG or the driver. Only root and the daemon's user may run it.
    TIME is a duration such as 90s, 30m or 2h. `--for 0` ends a release.
    """
    if (seconds := parse_seconds("--for", duration)) > LONGEST_PAUSE_S:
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
