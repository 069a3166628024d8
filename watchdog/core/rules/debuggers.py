"""The rule for ranks that are in a debugger or at a prompt."""

from watchdog.core import fmt
from watchdog.core.failures import FaultOf
from watchdog.core.limits import variable
from watchdog.core.rules.suspects import busy_or_longer_phase
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import Decision, Finding, Kind, blame
from watchdog.core.view import View


def judge_debugger(view: View) -> Decision | None:
    """Hold the timers while a rank is in a debugger, at a prompt, or reading from a terminal.

    If every such rank is in a debugger with neither a terminal nor a client, nobody can continue it. That is a `hang`
    after the `busy` timeout, or after a phase's timeout if that is longer.
    """
    debugged = [rank for rank in view.live if rank.debugger]
    if not debugged:
        return None
    summary = f"timers are held: a debugger or a prompt is open on {fmt.ranks(rank.rank for rank in debugged)}"
    if not all(rank.unattended for rank in debugged):
        return Decision(JobStatus.HELD, summary)
    first, quiet_s = debugged[0], min(rank.quiet_s for rank in debugged)
    budget = busy_or_longer_phase(view.live, view.limits.busy, quiet_s)
    headline = f"{fmt.who(first)} hung {fmt.at_step(first)}, in a debugger that has neither a terminal nor a client"
    notes = (f"rank {first.rank} stopped in {fmt.stack(first.stack)}",) if first.stack else ()
    advice = f"Remove the breakpoint, or set PYTHONBREAKPOINT=0. To wait longer, raise {variable('busy')}."
    finding = Finding(Kind.HANG, headline, blame(*debugged), notes=notes, advice=advice, fault_of=FaultOf.CODE)
    return Decision(JobStatus.HELD, f"{summary}, with neither a terminal nor a client", finding, budget)
