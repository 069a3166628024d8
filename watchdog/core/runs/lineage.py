"""Decides which records are attempts of one job. A name is not enough, since unrelated runs often share one."""

from collections.abc import Iterable
from typing import Final

from msgspec.structs import replace

from watchdog.core.grouping import group_by
from watchdog.core.runs.record import RunRecord
from watchdog.core.runs.report import Outcome

_CLOCKS_DIFFER_S = 5
_REQUEUED_WITHIN_S = 30 * 86400  # A scheduler reuses its ids in the end.
_RESUMED_WITHIN_S = 7 * 86400
_RELAUNCHED_WITHIN_S = 3600


class Link:
    """The evidence that one attempt continues another."""

    LAUNCHER: Final = "launcher"  # The same launcher started both.
    SCHEDULER: Final = "scheduler"  # They are runs of one scheduler job.
    RESUMED: Final = "resumed"  # The second began at a step that the first had reached.
    NAME: Final = "name"  # There are no steps to compare, but they have the name that the user chose and one command.


def link(earlier: RunRecord, later: RunRecord) -> str | None:
    """Return the evidence that `later` is the next attempt after `earlier`, or None if it is not."""
    if (earlier.uid, earlier.job) != (later.uid, later.job) or not _comes_after(earlier, later):
        return None
    waited_s, is_cut_short = later.started - earlier.ended, earlier.outcome != Outcome.FINISHED
    is_same_scheduler_job = bool(later.scheduler_job) and later.scheduler_job == earlier.scheduler_job
    if is_cut_short and shares_a_launcher(earlier, later):  # One script may also run several jobs, as a sweep does.
        is_a_restart = later.launch > earlier.launch or not _is_another_job(earlier, later)
        return Link.LAUNCHER if is_a_restart else None
    if is_same_scheduler_job and waited_s < _REQUEUED_WITHIN_S and later.requeues > earlier.requeues:
        return Link.SCHEDULER
    if earlier.labels is not None and later.labels is not None:
        resumes = waited_s < _RESUMED_WITHIN_S and _resumes(earlier, later)
        return Link.RESUMED if resumes and not _is_another_job(earlier, later) else None
    if is_cut_short and waited_s < _RELAUNCHED_WITHIN_S and later.command == earlier.command:
        return Link.SCHEDULER if is_same_scheduler_job else Link.NAME if later.is_named else None
    return None


def _differences(earlier: RunRecord, later: RunRecord) -> tuple[bool, bool]:
    """Return whether two runs are known to differ in their commands, and in their folders."""
    if earlier.plain_command and later.plain_command:
        commands_differ = earlier.plain_command != later.plain_command
    else:
        commands_differ = "" != earlier.command != later.command != ""
    return commands_differ, "" != earlier.folder != later.folder != ""


def _is_another_job(earlier: RunRecord, later: RunRecord) -> bool:
    """Return whether two runs only share a default name. Each sign alone is also seen in a job that resumes."""
    if earlier.is_named and later.is_named:
        return False
    begin_alike = earlier.labels is not None and later.labels is not None and earlier.labels[0] == later.labels[0]
    return sum((*_differences(earlier, later), begin_alike)) > 1


def shares_a_launcher(earlier: RunRecord, later: RunRecord) -> bool:
    return not set(earlier.launchers).isdisjoint(later.launchers)


def _comes_after(earlier: RunRecord, later: RunRecord) -> bool:
    """Return whether `earlier` had stopped training before `later` began to. Its ranks may still have been exiting."""
    began = later.started + (later.meter.startup_s if later.meter.steps else later.meter.last.at_s)
    margin_s = 0 if earlier.node == later.node else _CLOCKS_DIFFER_S
    is_over = earlier.outcome != Outcome.RUNNING or later.requeues > earlier.requeues  # A lost node says nothing.
    return is_over and earlier.started < later.started and earlier.training_ended <= began + margin_s


def _resumes(earlier: RunRecord, later: RunRecord) -> bool:
    assert earlier.labels is not None and later.labels is not None
    (first, last), resumed, step = earlier.labels, later.labels[0], max(earlier.stride, 1)
    if earlier.outcome == Outcome.UNKNOWN and earlier.meter.step_s:  # It may have trained on without its daemon.
        last += round((later.started - earlier.ended) / earlier.meter.step_s * earlier.stride)
    lowest = last if earlier.outcome == Outcome.FINISHED else first - step
    return resumed > step and lowest <= resumed <= last + 2 * step


def one_for_each_attempt(records: Iterable[RunRecord]) -> list[RunRecord]:
    """Return the best of the nodes' records of each attempt, oldest first.

    That is one which saw its end and its steps, and has the lowest rank, because a script often saves on rank 0 alone.
    """
    records = list(records)
    same_ids: dict[tuple[int, str], set[str]] = {}  # A copy may have been written before the nodes agreed on the id.
    for record in records:
        ids = {other for name in (record.id, *record.aliases) for other in same_ids.get((record.uid, name), {name})}
        same_ids |= {(record.uid, name): ids for name in ids}
    copies = group_by(records, lambda record: (record.uid, min(same_ids[_key(record)])))

    def merit(record: RunRecord) -> tuple[bool, bool, bool, int, float]:
        saw_the_end, last = record.outcome != Outcome.UNKNOWN, record.meter.last
        return bool(record.kind), saw_the_end, not last.is_rough, -record.first_rank, last.at_s

    best = (_with_other_nodes(max(group, key=merit), group) for group in copies.values())
    return sorted(best, key=lambda record: record.started)


def own_and_earlier(own: list[RunRecord], stored: list[RunRecord]) -> list[RunRecord]:
    """Return one record for each attempt. A daemon's own comes first, since a copy from the disk is out of date."""
    known = {name for record in own for name in (record.id, *record.aliases)}
    return one_for_each_attempt([*own, *(each for each in stored if known.isdisjoint((each.id, *each.aliases)))])


def _with_other_nodes(best: RunRecord, copies: list[RunRecord]) -> RunRecord:
    """Return `best` with the pauses of the other nodes, since a timeout must allow for those too."""
    if len(copies) == 1:
        return best
    found = [each for copy in copies for each in ((copy.first_rank, copy.pauses), *copy.other_nodes.items())]
    found.sort(key=lambda each: (each[1].saw_the_end, each[1].idle_s))  # A node's latest copy comes last.
    return replace(best, other_nodes={rank: pauses for rank, pauses in found if rank != best.first_rank})


def attempts_up_to(last: RunRecord, records: list[RunRecord]) -> list[RunRecord]:
    """Return `last` and the attempts that led to it, oldest first. `records` are in the order of their starts."""
    found, waiting = [last], [record for record in records if (record.uid, record.job) == (last.uid, last.job)]
    while (index := _index_before(found[-1], waiting)) is not None:
        found.append(waiting[index])
        del waiting[index:]
    return found[::-1]


def _index_before(later: RunRecord, records: list[RunRecord]) -> int | None:
    """Return the index of the attempt before `later`: the latest of those that are most like it."""
    found: int | None = None
    fewest, is_proven = (True, True), False
    for index in reversed(range(len(records))):
        differences = _differences(records[index], later)
        if (found is not None and differences >= fewest) or not (kind := link(records[index], later)):
            continue
        is_proof = kind in (Link.LAUNCHER, Link.SCHEDULER)
        if is_proof or not is_proven:
            found, fewest, is_proven = index, differences, is_proof
        if not any(fewest):
            break
    return found


def find_job(records: Iterable[RunRecord], name: str | None) -> list[RunRecord]:
    """Return the attempts of the latest job that answers to `name`, or of the latest of all. The list may be empty."""
    attempts = one_for_each_attempt(records := list(records))
    named = {_key(record) for record in records if name is None or record.answers_to(name)}
    matches = [record for record in attempts if _key(record) in named]
    if not matches:
        return []
    last = max(matches, key=_recency)
    alike = [record for record in attempts if (record.uid, record.job) == (last.uid, last.job)]
    for later in alike:
        if link(last, later) and (index := _index_before(later, alike)) is not None and alike[index] is last:
            last = later
    return attempts_up_to(last, alike)


def _key(record: RunRecord) -> tuple[int, str]:
    return record.uid, record.id


def _recency(record: RunRecord) -> tuple[bool, float]:
    """Return a sort key that puts last the running job that began last, or else the job that ended last."""
    return (True, record.started) if record.outcome == Outcome.RUNNING else (False, record.ended)
