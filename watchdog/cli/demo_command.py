"""The options of `meshdog demo`."""

import click

_FAULTS = click.Choice(["hang", "crash", "kill", "stop", "abort", "desync", "preempt", "none"])


@click.command()
@click.option("--fault", type=_FAULTS, default="hang", show_default=True, help="The fault to inject on the last rank.")
@click.option("--nodes", type=click.IntRange(1, 8), default=2, show_default=True, help="How many nodes to run.")
@click.option("--plain", is_flag=True, help="Run ranks that do not use torch. Default: only if torch is not installed.")
def demo(fault: str, nodes: int, plain: bool) -> None:
    """Break a small job on this machine, and watch meshdog end it.

    Each simulated node has a real daemon and two ranks. The last rank sleeps (hang), raises an exception (crash), gets
    SIGKILL (kill) or SIGSTOP (stop), calls watchdog.abort() (abort), or calls the wrong collective (desync).

    With preempt, the last node gets SIGTERM. Every rank then saves at the same step, and the job stops.
    """
    from watchdog.cli.demo import run_demo

    run_demo(fault, nodes, plain)
