"""GPU faults, and what GPUs and links add to a finding that another rule has made."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from watchdog.core import words
from watchdog.core.hardware import Concern, Severity
from watchdog.core.samples import RankReport
from watchdog.core.verdicts import Cause, Finding, Kind, blame
from watchdog.core.view import View

_GPU_WORDS = re.compile("cuda|nccl|cublas|cudnn|gpu|device", re.I)
_FATAL_SIGNALS = (-6, -7, -11)  # How native code gives up: SIGABRT, SIGBUS and SIGSEGV.
_COINCIDES_S = 30
_LATE_NEWS_S = 2  # A fault may be heard of this long after the death that it caused.
_MAX_NOTES = 3


def gpu_fault(ranks: Iterable[RankReport]) -> Finding | None:
    """A fault that is surely fatal, or a doubtful one after which the rank failed as a GPU makes it fail."""
    struck = [
        rank
        for rank in ranks
        if rank.gpu is not None
        and not rank.done
        and (rank.gpu.bearing == "fatal" or (rank.gpu.bearing == "suspect" and _failed_on_its_gpu(rank)))
        and not _had_left(rank)
    ]
    return _fault(struck, Cause.HARDWARE) if struck else None


def _had_left(rank: RankReport) -> bool:
    return rank.exit is not None and (rank.exit.status == 0 or rank.quiet_s > _concern(rank).age_s + _LATE_NEWS_S)


def _failed_on_its_gpu(rank: RankReport) -> bool:
    if rank.error is not None:
        return bool(_GPU_WORDS.search(rank.error.message)) and "out of memory" not in rank.error.message
    return rank.exit is not None and rank.exit.status in _FATAL_SIGNALS


def _concern(rank: RankReport) -> Concern:
    assert rank.gpu is not None and rank.gpu.concern is not None
    return rank.gpu.concern


def _fault(struck: list[RankReport], cause: Cause, notes: tuple[str, ...] = ()) -> Finding:
    # Ranks often hold a stray context on their node's first GPU, which does not make it theirs.
    owners = [rank for rank in struck if rank.gpu and _concern(rank).gpu in ("", rank.gpu.uuids[0])] or struck
    first = min(owners, key=lambda rank: rank.rank)
    concern = _concern(first)
    subject = words.who(first) if len(owners) == 1 else words.ranks(rank.rank for rank in owners)
    raised = (f"rank {first.rank} raised {words.exception(first.error)}",) if first.error else ()
    return Finding(
        Kind.GPU_FAULT,
        f"a GPU fault struck {subject} {words.at_step(first)}: on {first.node}, {concern.text}",
        blame(*owners),
        notes=(*raised, *notes),
        advice=concern.advice,
        cause=cause,
        restart=all(rank.abort is None or rank.abort.restart for rank in struck),
    )


def with_hardware(finding: Finding, view: View) -> Finding:
    """Hardware never shortens a wait. It only explains one that has run out, or a failure."""
    if finding.kind not in (Kind.HANG, Kind.CRASH, Kind.STARTUP):
        return finding
    blamed = view.among(culprit.rank for culprit in finding.culprits)
    transport = not finding.culprits and (not finding.suspects or finding.cause is Cause.COMMUNICATION)
    candidates = list(view.ranks.values()) if transport else blamed or view.among(finding.suspects)
    if finding.kind is not Kind.CRASH:
        if struck := _with_bearing(candidates, "suspect"):
            return _fault(struck, finding.cause, (finding.headline, *finding.notes))
        if silent := _with_bearing(candidates, "silent"):
            finding = _with_silent_gpus(finding, silent)
    notes = _gpu_notes(view, blamed or candidates)
    if transport or finding.cause is Cause.COMMUNICATION:
        links = _coinciding(view, view.hardware, "link", view.gap_s)
        notes += [note for note, _ in links]
        if links and transport:
            headline = f"{finding.headline}; {links[0][0]}"
            advice = f"{links[0][1].advice} {finding.advice}"
            finding = replace(finding, headline=headline, advice=advice, infrastructure=True)
            notes.remove(links[0][0])
    return replace(finding, notes=(*finding.notes, *notes)) if notes else finding


def _with_bearing(ranks: list[RankReport], bearing: str) -> list[RankReport]:
    return [rank for rank in ranks if rank.gpu is not None and rank.gpu.bearing == bearing]


def _with_silent_gpus(finding: Finding, silent: list[RankReport]) -> Finding:
    first = silent[0]
    finding = replace(finding, advice=f"{_concern(first).advice} {finding.advice}", infrastructure=True)
    if finding.culprits:
        return finding
    if len(silent) > 1:
        return replace(finding, suspects=tuple(rank.rank for rank in silent))
    headline = f"{words.who(first)} hung {words.at_step(first)}, and its GPU does not answer"
    notes = (finding.headline, *finding.notes)
    return replace(finding, headline=headline, culprits=blame(first), suspects=(), notes=notes, sure=False)


def _gpu_notes(view: View, ranks: list[RankReport]) -> list[str]:
    uuids = {uuid for rank in ranks if rank.gpu for uuid in rank.gpu.uuids}
    since_s = max((rank.beat_age_s for rank in ranks), default=0)
    found = _coinciding(view, {rank.node for rank in ranks}, "gpu", since_s, uuids)
    return [note for note, _ in found]


def _coinciding(
    view: View, nodes: Iterable[str], part: str, since_s: float, uuids: Iterable[str] = ()
) -> list[tuple[str, Concern]]:
    """Concerns that arose as the job stopped or later, and grave ones that are older and still hold."""
    ours = {"", *uuids}
    found = [
        (f"on {node}, {each.text}, {words.duration(each.age_s)} ago", each)
        for node in sorted(nodes)
        for each in (view.hardware[node].concerns if node in view.hardware else ())
        if each.part == part and each.gpu in ours and each.severity is not Severity.NOTE
        if each.age_s <= since_s + _COINCIDES_S or (each.open and each.severity is not Severity.WARNING)
    ]
    return found[:_MAX_NOTES]
