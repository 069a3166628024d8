"""Words what the comparisons show as findings, each with its likely cause and the fix."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from watchdog.common.check_protocol import CheckKind, Source
from watchdog.core import fmt
from watchdog.core.checks.comparisons import Comparison, Divergence, SameData
from watchdog.core.checks.readings import Nonfinite
from watchdog.core.failures import Failure, FaultOf
from watchdog.core.rules.causes import signature_of
from watchdog.core.verdicts import DIVERGED, NONFINITE, SAME_DATA, Cause, Culprit, Finding, Kind

Nodes = Mapping[int, str]  # The node of each rank.
_MAX_LISTED_RANKS = 1024
_MAX_NAME_CHARS = 120
# Each likely cause of a divergence, with its fix.
_INITIAL_WEIGHTS = (
    "the ranks started from different weights",
    "Load or initialise the weights before DDP wraps the model, and leave its init_sync on. For DTensors, use one seed"
    " on the ranks that hold copies, or load the checkpoint on all of them.",
)
_STEP_COUNTS = (
    "an update was applied on some ranks only",
    "Call optimizer.step() on every rank, or skip it on all of them. Look for a condition on the rank or on its loss.",
)
_NO_EXCHANGE = (
    "no gradients are being exchanged",
    "Call the DDP wrapper itself, not model.module or a method of it, and run each step's last backward pass outside"
    " no_sync(). Change gradients in the same way on every rank.",
)
_UNREDUCED = (
    "the gradient of a replicated parameter is not being reduced over its ranks",
    "All-reduce that gradient, or give it the Partial placement. Check that dropout on replicated tensors has the same"
    " seed on these ranks, and that the kernels which compute the gradient are deterministic.",
)
_UPDATES = (
    "an update was applied on some ranks only, or was not the same on all",
    "Look for code that changes parameters on some ranks only, and for learning rates or optimizer states that differ,"
    " as after loading a checkpoint on one rank. If there is none, test the GPUs of the ranks that differ.",
)
_UNKNOWN = (
    "no gradients are being exchanged, or an update was applied on some ranks only",
    "Call the DDP wrapper itself, not model.module, and change the parameters in the same way on every rank.",
)


def _finding(kind: str, headline: str, culprits: Iterable[int], suspects: Iterable[int], nodes: Nodes) -> Finding:
    blamed = tuple(Culprit(rank, nodes.get(rank)) for rank in sorted(set(culprits))[:_MAX_LISTED_RANKS])
    unblamed = () if blamed else tuple(sorted(set(suspects))[:_MAX_LISTED_RANKS])
    return Finding(Kind.STEP_SKEW, headline, blamed, unblamed, cause=Cause.INFERRED, new_kind=kind)


def _failure(step: int | None, index: int, *place: object) -> Failure:
    return Failure(signature_of(*place), index if step is None else step, step is None, may_pass=False)


def _step_of(comparison: Comparison) -> int | None:
    """Return the step that the script gave, on a rank in the largest group."""
    return comparison.by_rank[comparison.alike[0][0]].scripts_step


def _point(comparison: Comparison) -> str:
    if (step := _step_of(comparison)) is not None:
        return f"step {step}"
    if comparison.series.kind != CheckKind.WEIGHTS:
        return f"beat {comparison.index}"
    return f"{fmt.count(comparison.index, 'optimizer step')} after launch" if comparison.index else "the start"


def _likely_cause(divergence: Divergence) -> tuple[str, str]:
    first, agreed = divergence.first, divergence.agreed
    if first.series.kind == CheckKind.WEIGHTS and first.index == 0:
        return _INITIAL_WEIGHTS
    was_in_step = agreed is not None and not agreed.differ_in("collectives")
    if first.differ_in("updates") or (was_in_step and first.differ_in("collectives")):
        return _STEP_COUNTS
    if first.minority and first.series.source == Source.DDP:  # The others agree, so they do exchange gradients.
        return _UPDATES
    if not all(reading.gradient for reading in first.by_rank.values()):
        return _UNKNOWN if first.series.source == Source.DDP else _UPDATES
    if not first.differ_in("gradient"):
        return _UPDATES
    if first.series.source == Source.DDP:
        return _NO_EXCHANGE
    # Copies that differ give different gradients, wherever each rank computes its own. That shows no cause.
    return _UPDATES if first.minority and not (agreed and agreed.differ_in("gradient")) else _UNREDUCED


def diverged(divergences: Sequence[Divergence], parameters: Sequence[str], nodes: Nodes) -> Finding:
    """Return the finding for these divergences. `parameters` are those that differ in the first, if they are known."""
    first, agreed = divergences[0].first, divergences[0].agreed
    culprits = {rank for divergence in divergences for rank in divergence.first.minority}
    involved = {rank for divergence in divergences for rank in divergence.first.by_rank}
    names = [fmt.printable(name, _MAX_NAME_CHARS) for name in parameters]
    what = f"parameter {names[0]}" if names else "a parameter"
    where = f"on {fmt.ranks(culprits)} from its other copies" if culprits else f"between {fmt.ranks(involved)}"
    cause, advice = _likely_cause(divergences[0])
    if cause == _INITIAL_WEIGHTS[0]:
        when = "it did so before the first step"
    elif first.index == 1 and (agreed is None or _step_of(agreed) is None):
        when = f"that began in the first step ({_point(first)})"
    else:
        when = f"that began between {_point(agreed) if agreed else 'the start'} and {_point(first)}"
    notes: list[str] = []
    if not culprits:
        notes = [f"no copy is in a majority: {fmt.ranks(first.by_rank)} hold {len(first.alike)} different ones"]
    if len(names) > 1:
        notes.append(f"other parameters that differ: {fmt.names(names[1:], 4)}")
    is_code = cause != _UPDATES[0] or not culprits
    return replace(
        _finding(DIVERGED, f"{what} differs {where}, and {when}; likely cause: {cause}", culprits, involved, nodes),
        notes=tuple(notes),
        advice=advice,
        fault_of=FaultOf.CODE if is_code else FaultOf.UNKNOWN,
        failure=_failure(_step_of(agreed or first), (agreed or first).index, cause, names[:1]),
    )


def same_data(found: Sequence[SameData], world_size: int, nodes: Nodes) -> Finding:
    """Return the finding for equal losses or shards. If the whole job has them, no rank stands out to be blamed."""
    first = found[0].comparison
    groups = [ranks for same in found if same.comparison.series.kind == first.series.kind for ranks in same.groups]
    ranks = {rank for group in groups for rank in group}
    notes = tuple(f"equal: {fmt.ranks(group)}" for group in sorted(groups)[:4]) if len(groups) > 1 else ()
    if first.series.kind == CheckKind.SHARDS:
        headline = f"{fmt.ranks(ranks)} start with equal shards of the parameters, which should differ"
        headline += "; likely cause: they were initialised with the same seed"
        advice = "Give each shard its own seed, or initialise or load the whole parameters and then shard them."
    else:
        up_to = f"loss number {first.index}" if (step := _step_of(first)) is None else f"step {step}"
        headline = f"{fmt.ranks(ranks)} had the very same loss as another rank for several steps, up to {up_to}"
        headline += "; likely cause: they have the same seed or sampler, and so train on the same data"
        advice = "Use DistributedSampler, or add the rank to the data's seed. Log the loss before it is averaged."
        advice += " If all ranks rightly compute one loss, do not log it: give the callbacks log_loss=False."
    return replace(
        _finding(SAME_DATA, headline, ranks if len(ranks) < world_size else (), ranks, nodes),
        notes=notes,
        advice=advice,
        fault_of=FaultOf.CODE,
        failure=_failure(_step_of(first), first.index, first.series.kind),
    )


def nonfinite(first: Sequence[Nonfinite], affected: Iterable[int], world_size: int, nodes: Nodes) -> Finding:
    """Return the finding for the losses that were the first to be nonfinite. `affected` are all ranks with one."""
    ranks, loss = {loss.rank for loss in first}, first[0]
    when = f"loss number {loss.index}" if loss.step is None else f"step {loss.step}"
    headline = f"the loss became {'NaN' if loss.is_nan else 'infinite'} at {when} on {fmt.ranks(ranks)}; likely cause: "
    if is_everywhere := 1 < world_size <= len(ranks):
        headline += "a gradient or a weight overflowed in the step before"
        advice = "Resume from an earlier save, with gradient clipping, a lower learning rate or higher precision."
    else:
        headline += "a bad batch, or an overflow in the forward pass"
        advice = "Look at that step's batch there, and resume from an earlier save. If it is sound, test the GPU."
    later = set(affected) - ranks
    return replace(
        _finding(NONFINITE, headline, () if is_everywhere else ranks, ranks, nodes),
        notes=(f"it then reached {fmt.ranks(later)}",) if later else (),
        advice=advice,
        fault_of=FaultOf.UNKNOWN,
        failure=_failure(loss.step, loss.index, NONFINITE),
    )


def as_verdict(warning: Finding) -> Finding:
    """Return a warning's finding as a verdict, which earlier releases take for an `abort`."""
    note = f"the job's end_on setting has {warning.new_kind}"
    return replace(warning, kind=Kind.ABORT, notes=(*warning.notes, note))
