"""The options of `meshdog demo`."""

import importlib.util

import click

from watchdog.cli.client import Failure

_FAULTS = click.Choice(["hang", "crash", "kill", "stop", "abort", "desync", "preempt", "none"])


@click.command()
@click.option("--fault", type=_FAULTS, default="hang", show_default=True, help="The fault to inject on the last rank.")
@click.option("--nodes", type=click.IntRange(1, 8), default=2, show_default=True, help="How many nodes to run.")
@click.option("--plain", is_flag=True, help="Run ranks that do not use torch. Default: only if torch is not installed.")
@click.option("--restarts", metavar="N", type=click.IntRange(0, 10), default=0, help="Restart the job up to N times.")
@click.option("--repeat", is_flag=True, help="With --restarts, inject the fault in every attempt. Default: the first.")
def demo(fault: str, nodes: int, plain: bool, restarts: int, repeat: bool) -> None:
    """Break a small job on this machine, and watch meshdog end or restart it.

    Each simulated node has a real daemon and two ranks. The last rank sleeps (hang), raises an exception (crash), gets
    SIGKILL (kill) or SIGSTOP (stop), calls watchdog.abort() (abort), or calls the wrong collective (desync).

    With preempt, the last node gets SIGTERM. Every rank then saves at the same step, and the job stops.

    With --restarts, each node runs `meshdog run --restarts N`, and the job comes back and finishes. With --repeat too,
    meshdog stops a crash as a bug at the second attempt.
    """
    from watchdog.cli.demo import Demo, demo_folder
    from watchdog.cli.demo_sidecars import PreemptionDemo, RestartDemo
    from watchdog.cli.views.text_views import line

    if restarts and fault == "preempt":
        raise Failure("a preempted job is never restarted in place; leave out --restarts, or choose another fault")
    if repeat and not restarts:
        raise Failure("--repeat needs a second attempt; add --restarts 3")
    if repeat and fault == "none":
        raise Failure("--repeat needs a fault; leave it out, or choose one such as --fault crash")
    if not plain and importlib.util.find_spec("torch") is None:
        line("torch is not installed, so the ranks are plain Python processes.")
        plain = True
    if plain and fault == "desync":
        raise Failure("--fault desync needs torch; install it and leave out --plain, or choose another fault")
    with demo_folder() as folder:
        if restarts:
            RestartDemo(folder, fault, nodes, plain, restarts, repeat).run()
        else:
            (PreemptionDemo if fault == "preempt" else Demo)(folder, fault, nodes, plain).run()
