"""What is said about each cause of slow steps, and what to do about it."""

from collections.abc import Sequence

from watchdog.core import fmt
from watchdog.core.slowdowns.slowdown import MAX_RANKS, Cause, Slowdown

_OWN_INPUT = "Check that rank's storage, its loader's workers and the CPUs that they get, and what its shard holds."
_ALL_INPUT = "Load batches ahead: raise the DataLoader's num_workers, keep them with persistent_workers=True,"
_ALL_INPUT += " and move the data to faster storage."
_COLLECTOR = "Call gc.freeze() once the model and the data are loaded. Or call gc.disable(), and gc.collect() on every"
_COLLECTOR += " rank at the same step, such as every 1,000th."
_UNEVEN = "Give the ranks equal work in each step: pack sequences, or deal batches out by their length."
_STAGE = "Move layers from that stage to lighter ones. The embedding and the loss count as layers."


def _slowdown(cause: str, ranks: Sequence[int], share: float, advice: str, summary: str, place: str = "") -> Slowdown:
    return Slowdown(cause, tuple(ranks[:MAX_RANKS]), round(min(share, 1), 3), advice, summary, place, len(ranks))


def _which(ranks: Sequence[int], world_size: int) -> str:
    return "every rank" if len(ranks) == world_size > 1 else fmt.ranks(ranks)


def slow_input(ranks: Sequence[int], world_size: int, share: float, place: str) -> Slowdown:
    advice = f"{_OWN_INPUT} {_ALL_INPUT}" if 2 * len(ranks) <= world_size else _ALL_INPUT
    return _slowdown(Cause.INPUT, ranks, share, advice, f"steps wait for input on {_which(ranks, world_size)}", place)


def garbage_collection(ranks: Sequence[int], world_size: int, share: float) -> Slowdown:
    summary = f"steps wait for Python's garbage collector on {_which(ranks, world_size)}"
    return _slowdown(Cause.GARBAGE_COLLECTION, ranks, share, _COLLECTOR, summary)


def slow_rank(ranks: Sequence[int], share: float, place: str, lacks_a_cpu: bool, is_gpu: bool) -> Slowdown:
    summary = f"the work of a step takes longer on {fmt.ranks(ranks)} than on the others"
    if lacks_a_cpu:
        summary += ", for want of a free CPU"
        advice = "Give it more CPUs, or stop what else runs on its node. Check OMP_NUM_THREADS and the CPU binding."
    elif is_gpu:
        summary += ", on the GPU"
        advice = (
            "Check that GPU's clocks, cooling and power, and who else uses it. If it is slow in any job, replace it."
        )
    else:
        advice = "If it has extra work, such as logging, do that less often or in another thread. If it runs the same"
        advice += " code as the others, check its node, or move the job off it."
    return _slowdown(Cause.SLOW_RANK, ranks, share, advice, summary, place)


def uneven_work(share: float) -> Slowdown:
    summary = "a different rank is the slowest in each step, so no machine is to blame"
    return _slowdown(Cause.UNEVEN_WORK, (), share, _UNEVEN, summary)


def pipeline_stage(ranks: Sequence[int], share: float, place: str, is_pipelined: bool) -> Slowdown:
    summary = f"the pipeline stage on {fmt.ranks(ranks)} has more work than the others"
    advice = _STAGE if is_pipelined else f"Split each batch into micro-batches, so that stages overlap. {_STAGE}"
    return _slowdown(Cause.PIPELINE_STAGE, ranks, share, advice, summary, place)


def unknown(share: float, best_s: float, now_s: float) -> Slowdown:
    summary = f"steps went from {best_s:.3g} s to {now_s:.3g} s on all ranks alike"
    advice = "If the batches or the model did not grow, check the network and the GPUs' clocks, and profile a step."
    return _slowdown(Cause.UNKNOWN, (), share, advice, summary)


def no_waits(reason: str) -> str:
    return f"Slow ranks, uneven work and heavy stages were not looked for: {fmt.printable(reason)}." if reason else ""


def sampled(timed: int, world_size: int) -> str:
    return f"The steps of {timed} of the {world_size} ranks were timed."


def untimed(ranks: Sequence[int]) -> str:
    fix = "call watchdog.beat() there, unset MESHDOG_DISABLE_STEP_TIMING, or upgrade meshdog"
    return f"The steps of {fmt.ranks(ranks)} were not timed: {fix}."
