"""Takes the stacks of a condemned job's workers, other threads and frozen ranks, and uses them to refine the blame.

Some are taken by signal, which wakes a stopped rank and cuts a native sleep short. That could harm a healthy job, so it
is done only after the verdict. The kill waits for the stacks.
"""

import asyncio
import dataclasses
from functools import partial

from msgspec.structs import replace

from watchdog.core.judge import judge
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import Purpose
from watchdog.core.verdicts import PREEMPTED, Finding, Trait
from watchdog.core.view import NodeReport, View, by_rank
from watchdog.daemon.base.tasks import compute_for
from watchdog.daemon.job import roll_call
from watchdog.daemon.job.job import Job


def is_wanted(finding: Finding, view: View | None) -> bool:
    """Return whether the view lacks stacks that could explain this verdict."""
    if view is None or not finding.kind.has(Trait.DUMP_STACKS):
        return False
    return view.has_more_stacks or not all(rank.responsive for rank in view.live)


async def with_stacks(job: Job, attempt: LocalAttempt, view: View) -> View:
    """Take the stacks of workers, other threads and frozen ranks on every node, and return the view with them added.

    The rest of the new reports is dropped, because the signal may have woken a rank.
    """
    here, others = await asyncio.gather(
        roll_call.local_report(job, attempt, Purpose.STACKS_BY_SIGNAL),
        roll_call.call_others(job, attempt, Purpose.STACKS_BY_SIGNAL),
    )
    stacked = await compute_for(len(view.ranks), partial(_add_stacks, view, [here, *others.values()]))
    return roll_call.with_gradual_freeing(stacked)


def _add_stacks(view: View, reports: list[NodeReport]) -> View:
    ranks, later = dict(view.ranks), by_rank(reports)
    for number in ranks.keys() & later.keys():
        process, stack = ranks[number].process, later[number].stack
        process = replace(process, stack=stack) if process is not None else None
        workers, threads = later[number].workers, later[number].threads
        ranks[number] = replace(ranks[number], process=process, workers=workers, threads=threads)
    return dataclasses.replace(view, ranks=ranks)


def refined(finding: Finding, view: View, stacked: View) -> Finding:
    """Return the finding as judged again with the stacks, keeping notes and advice that did not come from the judge."""
    first, second = judge(view).verdict, judge(stacked).verdict
    if first is None or second is None or first.kind is not finding.kind or finding.new_kind == PREEMPTED:
        return finding
    added = [note for note in finding.notes if note not in first.notes]
    advice = finding.advice.removesuffix(first.advice) + second.advice
    second = replace(second, cancelled=finding.cancelled, last_save=finding.last_save)
    return replace(second, notes=(*added, *second.notes), advice=advice)
