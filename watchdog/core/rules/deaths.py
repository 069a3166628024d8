"""The rules for ranks that called `abort()`, raised an exception, were killed or exited.

A *hard exit* is a fatal signal, or a non-zero status without a Python shutdown. It ends the job at once. Any other exit
is *soft*, and may be part of a preemption, so the other ranks get time to save. A *victim* is a rank that failed in
communication, which another rank has probably caused.
"""

from msgspec.structs import replace

from watchdog.core import fmt, nccl_errors
from watchdog.core.failures import FaultOf
from watchdog.core.rules import absences, causes, deadlocks, savers
from watchdog.core.rules.advice import for_a_hang, how_to_allow
from watchdog.core.rules.hardware import gpu_fault
from watchdog.core.rules.rank_notes import describe_rank, rest_of_group, thread_errors, unfinished_exception
from watchdog.core.rules.suspects import without_spinners
from watchdog.core.samples import Exit, RankReport
from watchdog.core.saves.time_limits import ALLOW_LONGER
from watchdog.core.states import JobStatus
from watchdog.core.verdicts import PREEMPTED, Budget, Cause, Decision, Finding, Kind, blame
from watchdog.core.view import View
from watchdog.core.wait_graph import Graph, quiet_s

_SIGABRT, _SIGKILL = 6, 9
CANCEL_STATUSES = (-15, 143, -2, 130, -1, 129)  # SIGTERM, SIGINT and SIGHUP, directly or through a shell.
_TERMINATED = (-15, 143)  # SIGTERM is how a scheduler ends a job.
_SAME_BATCHES = "Give every rank the same number of batches and the same reasons to stop."
_BRIEF_WAIT_S = 2  # A shorter wait is ordinary training, so it cannot explain a SIGABRT.
_TIMED_OUT_SHARE = 0.75  # torch times a collective from its issue, which may be well before the rank's last progress.


def first_cause(ranks: list[RankReport]) -> Finding | None:
    """Return the failure that ends the job at once, because it needs no report from any other rank.

    That is a GPU fault, `abort()`, a hard exit or an uncaught exception. If there are several, the lowest `Cause` wins.
    """
    if (fault := gpu_fault(ranks)) is not None:
        return fault
    findings = [finding for rank in ranks if (finding := _own_failure(rank))]
    return min(findings, key=lambda finding: (finding.cause, finding.culprits[0].rank), default=None)


def needs_roll_call(rank: RankReport) -> bool:
    """Return whether this rank's failure can be judged only after a roll call.

    Another rank's failure may have caused it, or all ranks may have finished training.
    """
    return is_victim(rank) or (rank.groups_destroyed and rank.abort is None and _own_failure(rank) is not None)


def failure_without_roll_call(rank: RankReport) -> Finding | None:
    """Return the finding for a rank's failure, even if it is a communication error.

    Use it if no roll call is possible.
    """
    return _raised(rank, Cause.COMMUNICATION) if rank.error and is_victim(rank) else _own_failure(rank)


def _own_failure(rank: RankReport) -> Finding | None:
    """Return the finding for the rank's `abort()`, exception or hard exit. Only `abort()` counts after `done()`."""
    if (abort := rank.abort) is not None:
        headline = f"{fmt.who(rank)} called abort() {fmt.at_step(rank)}"
        reason = fmt.printable(abort.reason, 240)
        return Finding(Kind.ABORT, headline, blame(rank), detail=reason, cause=Cause.REQUEST, restart=abort.restart)
    if rank.done or is_victim(rank):
        return None
    if rank.error is not None:
        return _raised(rank, Cause.EXCEPTION)
    if rank.exit is not None and _is_hard(rank.exit):
        signalled = rank.exit.status is not None and rank.exit.status < 0
        return _died(rank, rank.exit, Cause.SIGNAL if signalled else Cause.STATUS)
    return None


def _is_hard(exit: Exit) -> bool:
    return not exit.orderly and exit.status not in (None, 0, *CANCEL_STATUSES)


def is_bad_exit(exit: Exit) -> bool:
    """Return whether the exit was not clean.

    The hook records every exit through Python. So a rank with no status and no shutdown is taken to have been killed.
    """
    return exit.status != 0 and (exit.status is not None or not exit.orderly)


def is_victim(rank: RankReport) -> bool:
    """Return whether the rank failed in a way that another rank's failure would explain."""
    if rank.error is not None:
        return rank.error.origin != "own" and not rank.done
    # torch's NCCL watchdog aborts a waiter if its collective times out, or if the rank at the other end has gone.
    if (exit := rank.exit) is None or exit.waited_s <= _BRIEF_WAIT_S:
        return False
    # If the status is lost, only the length of the wait points to that.
    has_vanished = exit.status is None and not exit.orderly
    return exit.status == -_SIGABRT or (has_vanished and exit.timeout_s > 0 and _has_timed_out(exit))


def _raised(rank: RankReport, cause: Cause) -> Finding:
    """Return the `crash` finding for the rank's exception. With `INFERRED`, use the one that it is still handling."""
    error = rank.error if cause is not Cause.INFERRED else rank.in_flight
    assert error is not None
    where = (f"raised in {fmt.stack(error.stack)}",) if error.stack else ()
    finding = Finding(
        Kind.CRASH,
        f"{fmt.who(rank)} crashed {fmt.at_step(rank)}",
        blame(rank),
        detail=fmt.exception(error),
        notes=(*where, *rest_of_group(error), *thread_errors(rank)),
        advice="Its whole traceback is in that rank's own output, and in the details.",
        cause=cause,
    )
    return _with_nccl_notes(causes.with_exception(finding, rank, error), nccl_errors.explain(rank, {}))


def _with_nccl_notes(finding: Finding, explained: nccl_errors.Explanation | None) -> Finding:
    if explained is None:
        return finding
    finding = replace(finding, notes=(*explained.notes, *finding.notes), advice=explained.advice)
    return causes.with_nccl_error(replace(finding, infrastructure=explained.infrastructure), explained)


def _died(rank: RankReport, exit: Exit, cause: Cause) -> Finding:
    """Return the `crash` finding for the rank's exit."""
    if exit.out_of_memory:
        advice = "Give the job more host memory, or use less: fewer loader workers, smaller caches."
    elif exit.status == -_SIGKILL and rank.phase is not None and rank.phase.protected:
        advice = f"That cut its save short. Look on that node for what sent it. {ALLOW_LONGER}"
    elif exit.status == -_SIGKILL:
        advice = "Look on that node for what sent it: the scheduler, a launcher or a person."
    elif exit.status == -_SIGABRT:
        advice = "Look at the end of that rank's own output: torch aborts a process after an error in CUDA or NCCL."
    else:
        advice = "Look at the end of that rank's own output."
    headline = f"{fmt.who(rank)} {fmt.exit_text(exit)} {fmt.at_step(rank)}"
    finding = Finding(Kind.CRASH, headline, blame(rank), notes=tuple(thread_errors(rank)), advice=advice, cause=cause)
    return _marked_if_signalled(causes.with_exit(finding, rank, exit), exit)


def _marked_if_signalled(finding: Finding, exit: Exit) -> Finding:
    """Mark the finding if the rank was asked to end. `preemption.instead_of` rewrites one that is `preempted`."""
    if exit.status in _TERMINATED:
        finding = replace(finding, new_kind=PREEMPTED, fault_of=FaultOf.SCHEDULER)
    return replace(finding, cancelled=exit.status in CANCEL_STATUSES)


def terminated(ranks: list[RankReport]) -> Finding | None:
    """Return the finding for ranks that have all exited, if SIGTERM ended the first that did not exit cleanly."""
    bad = bad_exits(View(len(ranks), {rank.rank: rank for rank in ranks}))
    if not bad or bad[0].exit is None or bad[0].exit.status not in _TERMINATED or any(rank.alive for rank in ranks):
        return None
    return _died(bad[0], bad[0].exit, Cause.SIGNAL)


def exited(view: View) -> list[RankReport]:
    """Return the ranks that have exited, except victims, the earliest first."""
    gone = [rank for rank in view.ranks.values() if rank.exit is not None and not is_victim(rank)]
    return sorted(gone, key=lambda rank: -rank.quiet_s)


def _since_the_latest_exit_s(view: View) -> float:
    """Return the time since the latest exit, from which the time to save is counted.

    Each exit may wake a rank from a collective, and only then can that rank's signal handler save.
    """
    return exited(view)[-1].quiet_s


def _decision_after(view: View, budget: Budget, state: JobStatus, finding: Finding) -> Decision:
    """Return the decision to act on `finding` once `budget` has run out, with advice on how to wait longer."""
    advice = f"{finding.advice} {how_to_allow(budget, view)}"
    return Decision(state, finding.headline, replace(finding, advice=advice), budget)


def left_early(ranks: list[RankReport], notes: tuple[str, ...], advice: str, cause: Cause) -> Finding:
    """Return the finding for ranks that exited too soon. It is a `crash` if the first one's training thread raised."""
    first = ranks[0]
    assert first.exit is not None
    others = f", as did {fmt.ranks(rank.rank for rank in ranks[1:])}" if ranks[1:] else ""
    kind, when = Kind.LEFT_EARLY, "before the rest had finished"
    fix = _SAME_BATCHES
    if first.thread_error:
        kind, when = Kind.CRASH, "after an exception had ended its training thread"
        fix = "Its whole traceback is in that rank's own output."
    finding = Finding(
        kind,
        f"{fmt.who(first)} {fmt.exit_text(first.exit)} {fmt.at_step(first)}{others}, {when}",
        blame(*ranks),
        notes=(*(unfinished_exception(first) if first.thread_error else thread_errors(first)), *notes),
        advice=f"{fix} {advice}".strip(),
        cause=cause,
    )
    if first.thread_error:
        return _marked_if_signalled(causes.with_exception(finding, first, first.thread_error), first.exit)
    return _marked_if_signalled(causes.with_exit(finding, first, first.exit), first.exit)


def left_before_jax(leaving: list[RankReport], view: View, advice: str) -> Finding:
    """Return the finding for ranks that began to exit too soon. JAX keeps them alive until all its processes exit."""
    first, waiting = leaving[0], [rank for rank in view.live if not rank.finished]
    others = f", as did {fmt.ranks(rank.rank for rank in leaving[1:])}" if leaving[1:] else ""
    return Finding(
        Kind.LEFT_EARLY,
        f"{fmt.who(first)} stopped training {fmt.at_step(first)}{others}, before the rest had finished",
        blame(*leaving),
        notes=(*describe_rank(waiting[0]), "JAX's collectives are not visible, so this blame is less sure"),
        advice=f"{_SAME_BATCHES} {advice}",
        sure=False,
    )


def bad_exits(view: View) -> list[RankReport]:
    """Return the ranks whose exit was not clean and that had not called `done()`, except victims."""
    return [rank for rank in exited(view) if rank.exit is not None and is_bad_exit(rank.exit) and not rank.done]


def judge_victims(view: View, graph: Graph) -> Decision | None:
    """Detect a rank that failed on a broken connection or a collective's timeout, and blame whatever caused that.

    The job is ended at once, unless a rank has exited and others may be saving. In that case the timed rules apply. If
    it is too soon to tell whether any rank is saving, or the awaited rank is exiting, the `deadlock` timeout applies.
    """
    victims = [rank for rank in view.ranks.values() if is_victim(rank)]
    if not victims or (exited(view) and savers.after_a_failure(view, graph)):
        return None
    finding = _explain_victims(view, graph, victims)
    running = (rank for rank in view.live if rank.rank not in graph.waiting)
    if exited(view) and any(savers.is_too_soon_to_tell(view, rank) for rank in running):
        budget = savers.budget(view, [], _since_the_latest_exit_s(view))
        return _decision_after(view, budget, JobStatus.FAILING, finding)
    # A rank closes its connections before it has exited. Its status will explain more than a `hang` would.
    if finding.kind is Kind.HANG and (awaited := view.ranks[finding.culprits[0].rank]).shutting_down:
        budget = Budget("deadlock", view.limits.deadlock, awaited.quiet_s)
        return _decision_after(view, budget, JobStatus.FAILING, finding)
    return Decision(JobStatus.FAILED, finding.headline, finding)


def _explain_victims(view: View, graph: Graph, victims: list[RankReport]) -> Finding:
    """Return the finding that best explains the victims' errors. The explanations are tried strongest first."""
    first = max(victims, key=lambda rank: rank.quiet_s)
    note = f"rank {first.rank} failed in communication: {_failure_of(first)}"
    explained = [(rank, found) for rank in victims if (found := nccl_errors.explain(rank, view.hardware))]
    if local := [(rank, found) for rank, found in explained if found.whole_node]:
        return _failed_nodes(view, local)
    if own := [rank for rank, found in explained if found.blames == "rank"]:
        return _raised(own[0], Cause.EXCEPTION)
    if handling := [rank for rank in view.live if rank.in_flight is not None and rank.rank not in graph.waiting]:
        return _raised(handling[0], Cause.INFERRED)
    if lost := absences.silent_since_the_failure(view, first.quiet_s):
        return absences.node_lost(view, lost, (note,), Cause.INFERRED)
    network = [(rank, found) for rank, found in explained if found.blames == "network"]
    if network and all(rank.quiet_s < network[0][0].quiet_s for rank in exited(view)):
        return _with_nccl_notes(_unexplained(network[0][0], (), ()), network[0][1])
    if (bad := bad_exits(view)) and bad[0].exit is not None:
        return _died(bad[0], bad[0].exit, Cause.INFERRED)
    if gone := exited(view):
        return left_early(gone, (note,), "", Cause.INFERRED)
    if first.error is not None and first.error.origin == "connection":
        return _raised(first, Cause.COMMUNICATION)
    # No other rank exited first, so a SIGABRT before the timeout has a cause in this rank, such as a CUDA error.
    if first.exit is not None and first.error is None and not _has_timed_out(first.exit):
        return replace(_died(first, first.exit, Cause.SIGNAL), sure=False)
    if (deadlock := deadlocks.find_deadlock(view, graph)) is not None:
        return replace(deadlock[1], notes=(*deadlock[1].notes, note))
    if mismatched := [(rank, found) for rank, found in explained if found.blames == "mismatch"]:
        rank, found = mismatched[0]
        headline = f"{fmt.who(rank)} and a peer passed tensors of different sizes {fmt.at_step(rank)}"
        finding = Finding(Kind.DESYNC, headline, notes=(note,), cause=Cause.INFERRED)
        return _with_nccl_notes(causes.with_mismatch(finding, [rank]), found)
    roots = without_spinners([rank for rank in view.live if rank.rank in graph.roots], graph)
    if len(roots) == 1 and not graph.roots & view.unwatched:
        awaited, nccl_notes = roots[0], explained[0][1].notes if explained else ()
        headline = f"{fmt.who(awaited)} hung {fmt.at_step(awaited)}, until a rank that waited for it gave up"
        is_working = awaited.activity_age_s < awaited.quiet_s
        notes = (*describe_rank(awaited, is_working), note, *nccl_notes)
        allow = "If this wait is expected, raise timeout= of init_process_group() and new_group()."
        advice = for_a_hang(allow, [awaited], is_working)
        finding = causes.with_hang(Finding(Kind.HANG, headline, blame(awaited), notes=notes, advice=advice), [awaited])
        return causes.with_nccl_error(finding, explained[0][1]) if explained else finding
    suspects = tuple(sorted(graph.roots - {rank.rank for rank in victims}))
    finding = _unexplained(first, suspects, (note,))
    if any(wait.missing for wait in graph.waits):  # No network fault explains a collective that was never issued.
        finding = replace(finding, advice="Compare where the ranks were: some had not reached the failed collective.")
    return _with_nccl_notes(finding, explained[0][1] if explained else None)


def _failure_of(victim: RankReport) -> str:
    if victim.error is not None:
        return fmt.exception(victim.error)
    if victim.exit is not None and victim.exit.status is None:
        return "it vanished after waiting for most of its timeout, at the end of which torch aborts a rank"
    return "torch aborted it while it waited"


def _has_timed_out(exit: Exit) -> bool:
    """Return whether the rank had waited long enough for torch's collective timeout to explain its SIGABRT."""
    return exit.waited_s >= _TIMED_OUT_SHARE * exit.timeout_s


def _failed_nodes(view: View, failures: list[tuple[RankReport, nccl_errors.Explanation]]) -> Finding:
    """Return the `crash` for NCCL errors that affect whole nodes.

    It blames all the ranks on those nodes, not just those that raised.
    """
    (first, found), nodes = failures[0], sorted({rank.node for rank, _ in failures})
    assert first.error is not None
    culprits = blame(*(rank for rank in view.ranks.values() if rank.node in nodes))
    where = f"{fmt.names(nodes, 3)} ({fmt.ranks(culprit.rank for culprit in culprits)})"
    headline = f"NCCL failed on {where} {fmt.at_step(first)}, for a reason of that node's own"
    finding = Finding(Kind.CRASH, headline, culprits, detail=fmt.exception(first.error), cause=Cause.EXCEPTION)
    return _with_nccl_notes(causes.with_exception(finding, first, first.error), found)


def _unexplained(first: RankReport, suspects: tuple[int, ...], notes: tuple[str, ...]) -> Finding:
    """Return the `crash` finding, with no culprit, for a communication error whose cause was not found."""
    headline = f"{fmt.who(first)} failed in communication {fmt.at_step(first)}, and no rank is seen to be the cause"
    advice = "Check the network between the nodes, and any ranks that no daemon watches."
    return Finding(Kind.CRASH, headline, suspects=suspects, notes=notes, advice=advice, cause=Cause.COMMUNICATION)


def judge_exited(view: View) -> Decision:
    """Decide for a job with no live rank left. It has finished, unless a lost node explains a bad exit.

    torchrun ends its workers when the node that hosts its store is lost, before any of them has noticed the loss.
    """
    if bad_exits(view) and (lost := absences.silent_since_the_stop(view)):
        finding = absences.node_lost(view, lost, ("the ranks that were left have exited since",), Cause.INFERRED)
        return Decision(JobStatus.FAILED, finding.headline, finding)
    return Decision(JobStatus.FINISHED, "every rank has exited")


def judge_bad_exit(view: View, graph: Graph) -> Decision | None:
    """Detect a soft exit that was not clean, such as SIGTERM or `sys.exit(1)`, while other ranks have not finished.

    That is a `crash` after the `deadlock` timeout. It may be a preemption, so ranks that are saving get longer: see
    `savers.budget`.
    """
    bad = bad_exits(view)
    if not bad or bad[0].exit is None or all(rank.finished for rank in view.live):
        return None
    budget = savers.budget(view, savers.after_a_failure(view, graph), _since_the_latest_exit_s(view))
    return _decision_after(view, budget, JobStatus.FAILING, _died(bad[0], bad[0].exit, Cause.TIMEOUT))


def judge_abandoned(view: View, graph: Graph) -> Decision | None:
    """Detect ranks that wait in a collective or a transfer for nobody but ranks that have exited.

    The operation must be confirmed as pending, and no data may be moving. That is `left_early`, or a `crash` if the
    exit was not clean. The `deadlock` timeout applies, but ranks that are saving get longer: see `savers.budget`.
    """
    exits = {rank.rank for rank in exited(view)}
    for wait in graph.waits if exits else ():
        gone = sorted((rank for rank in view.among(wait.gone) if rank.rank in exits), key=lambda rank: -rank.quiet_s)
        # A receive may be posted and never needed, so it counts only if its rank is known to wait for it.
        is_proved = wait.confirmed and (bool(wait.issued) or graph.probable.isdisjoint(wait.waiters))
        if gone and is_proved and wait.awaited == wait.gone and not _transfer_goes_on(view, wait.waiters):
            waited_s = quiet_s(view, wait.waiters | wait.gone)
            bad = [rank for rank in bad_exits(view) if rank in gone]
            if bad and bad[0].exit is not None:
                finding, saving = _died(bad[0], bad[0].exit, Cause.TIMEOUT), savers.after_a_failure(view, graph)
            else:
                finding = left_early(gone, (graph.describe(view),), "", Cause.TIMEOUT)
                saving = savers.after_a_clean_exit(view, graph, waited_s)
            return _decision_after(view, savers.budget(view, saving, waited_s), JobStatus.DEADLOCKED, finding)
    return None


def _transfer_goes_on(view: View, waiters: frozenset[int]) -> bool:
    return any(rank.traffic_age_s < view.limits.deadlock / 2 for rank in view.among(waiters))
