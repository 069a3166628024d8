"""One node's part in a restart: its vote, and what it does with the leader's decision."""

from msgspec import Struct

from watchdog.core import fmt
from watchdog.core.failures import Next, NextStep
from watchdog.core.retries.decision import combine, exit_because
from watchdog.core.retries.votes import Vote, VoteState
from watchdog.core.verdicts import Cause, Finding, Kind

# A process with much pinned memory is slow to exit, even after SIGKILL. It gets this many times `grace` for that.
GRACES_TO_EXIT = 6


class NodeState(Struct, frozen=True):
    """What a node knows after a run of its command has failed."""

    node: str
    proposal: NextStep | None = None  # What the verdict calls for. None while no verdict applies to the command.
    is_decided_by_verdict: bool = False  # The verdict alone rules out a restart.
    has_gone_on: bool = False  # The command has trained again since the verdict, or has ended without one.
    was_signalled: bool = False
    is_orphaned: bool = False  # `meshdog run` has been killed, so nothing can start the command again.
    is_past_time_limit: bool = False
    departed: tuple[str, ...] = ()  # The nodes that the job needs, and whose meshdog has exited.
    without_restarts: str = ""  # A node that allows no restart, and so will not vote.
    obstacle: NextStep | None = None  # The exit that is needed because the node could not be cleared.
    is_clear: bool = False  # Nothing of the attempt is left, and any delay is over.


def why_leaving(state: NodeState) -> NextStep | None:
    """Return the node's next step if it cannot restart, whatever the others do."""
    if state.proposal is None:
        return None
    if state.is_decided_by_verdict:
        return state.proposal
    if state.was_signalled:
        obstacle = exit_because(f"it was told to stop on {state.node}")
    elif state.is_orphaned:
        obstacle = exit_because(f"`meshdog run` was killed on {state.node}")
    elif state.is_past_time_limit:
        obstacle = exit_because("its --time-limit has passed")
    elif state.obstacle is not None:
        obstacle = state.obstacle
    elif state.without_restarts:
        advice = "give every node the same --restarts and release of meshdog"
        obstacle = exit_because(f"{state.without_restarts} allows no restart; {advice}")
    elif state.departed:
        obstacle = exit_because(f"meshdog has exited on {fmt.names(state.departed, 4)}")
    else:
        return None
    return combine([state.proposal, obstacle])


def vote(state: NodeState) -> Vote:
    if state.proposal is None:
        return Vote(VoteState.TRAINING if state.has_gone_on else VoteState.ENDING)
    if (leaving := why_leaving(state)) is not None:
        return Vote(VoteState.LEAVING, leaving)
    return Vote(VoteState.READY, state.proposal) if state.is_clear else Vote(VoteState.ENDING)


def may_restart(state: NodeState, decision: NextStep | None) -> bool:
    """Return whether to run the command again. The node may have been told to stop since it voted."""
    return decision is not None and decision.action == Next.RESTART and vote(state).state == VoteState.READY


def last_step(state: NodeState, decision: NextStep | None) -> NextStep | None:
    """Return the step with which a node exits, or None if no verdict applies. `decision` is None without a vote."""
    if state.proposal is None:
        return None
    if decision is not None and decision.action != Next.RESTART:
        # A better verdict may have come since, and the others act on that too.
        return combine([decision, state.proposal]) if state.is_decided_by_verdict else decision
    if decision is None and state.proposal.action != Next.RESTART:
        return state.proposal
    return why_leaving(state) or exit_because("it was ended too late for a restart")


def outlived_sigkill(pid: int, node: str) -> NextStep:
    """Return the step for a node with a process that is stuck in the kernel. Its task may never exit."""
    return exit_because(f"pid {pid} on {node} outlived SIGKILL", [node], [node])


def may_hide_a_gpu_fault(finding: Finding) -> bool:
    """Return whether this failure may be a GPU's. A rank's error often arrives before the driver's report."""
    is_victim = finding.failure.may_pass and finding.cause != Cause.SIGNAL
    return finding.kind is Kind.CRASH and (finding.failure.may_be_hardware or is_victim)
