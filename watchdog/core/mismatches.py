"""What the members of a group must agree on in one collective, and the advice for each way to disagree."""

from collections.abc import Collection, Hashable, Mapping

from watchdog.core import fmt
from watchdog.core.samples import Collective, RankReport

# Calls that differ in Python, and are one operation to the backend.
_ALIASES = {
    "_all_gather_base": "all_gather",
    "_broadcast_oop": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "_reduce_oop": "reduce_scatter",
}
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "allreduce_coalesced", "reduce_scatter_tensor_coalesced")
_GATHERS = ("all_gather", "all_gather_into_tensor_coalesced")
_BYTES = {
    name: size
    for size, names in {
        1: "Bool Byte Char Float8_e4m3fn Float8_e5m2",
        2: "BFloat16 Half Short",
        4: "Float Int",
        8: "ComplexFloat Double Long",
    }.items()
    for name in names.split()
}
_SAME_ORDER = "Every member of a group must issue the same collectives in the same order."
_JOIN = "If ranks may run out of batches at different times, train inside DDP's join()."
_UNUSED = "If a rank may leave some parameters out of a step, pass find_unused_parameters=True to DDP."


def operation(collective: Collective) -> str:
    return _ALIASES.get(collective.operation, collective.operation)


def signatures(issued: Mapping[int, Collective]) -> dict[int, Hashable]:
    """Return, by rank, what must be equal for the collective to be right."""
    typed = all(each.dtype in _BYTES for each in issued.values())  # An older hook gives no type and no output.
    return {number: (operation(each), _size(each, typed)) for number, each in issued.items()}


def _size(collective: Collective, typed: bool) -> Hashable:
    name = operation(collective)
    if not typed:
        return collective.elements if name in ("all_reduce", "broadcast") else None
    if name in _REDUCTIONS:
        return collective.elements, collective.dtype
    # The others only copy bytes. A gather's inputs may differ, so long as every rank expects the same total.
    if name in _GATHERS:
        return collective.output_elements * _BYTES[collective.dtype]
    return _own_elements(collective) * _BYTES[collective.dtype] if name in ("broadcast", "gather", "scatter") else None


def _own_elements(collective: Collective) -> int:
    """The root of a gather or a scatter also lists every rank's part, as input or as output by the backend."""
    if operation(collective) in ("gather", "scatter"):
        return min(filter(None, (collective.elements, collective.output_elements)), default=0)
    return collective.elements


def place(collective: Collective) -> Hashable:
    """Where it was called, without the folders, which may differ between nodes."""
    return tuple((file.rpartition("/")[2], line) for file, line, _ in collective.site), collective.in_backward


def describe(numbers: Collection[int], collective: Collective) -> str:
    text = f"{fmt.ranks(numbers)} called {operation(collective)}"
    if (elements := _own_elements(collective)) and "barrier" not in collective.operation:
        text += f" on {elements} elements"
        text += f" of {fmt.printable(collective.dtype, 40)}" if collective.dtype else ""
    if collective.site:
        return f"{text} in {fmt.place(collective.site)}"
    return f"{text} in the backward pass" if collective.in_backward else text


def is_in_ddp(collective: Collective) -> bool:
    return _reduces_gradients(collective) or any("torch/nn/parallel" in file for file, _, _ in collective.site)


def _reduces_gradients(collective: Collective) -> bool:
    return collective.in_backward and collective.operation == "all_reduce"


def advice(issued: Mapping[int, Collective], members: Collection[RankReport]) -> str:
    calls = list(issued.values())
    stacks = [each.site for each in calls] + [rank.stack for rank in members]
    if any("transformers/generation/" in file for stack in stacks for file, _, _ in stack):
        return "Ranks finish generating at different times; pass synced_gpus=True to generate()."
    if any(rank.in_flight for rank in members):
        return "A rank that handles an exception must not go on to other collectives than its peers'."
    in_ddp = [each for each in calls if is_in_ddp(each)]
    if in_ddp and any("barrier" in each.operation for each in calls):
        return f"A rank has left the training loop before the others. {_JOIN}"
    if any(map(_reduces_gradients, in_ddp)):
        return f"Ranks disagree on which gradients to exchange. {_UNUSED} {_JOIN}"
    if len({operation(each) for each in calls}) > 1:
        return f"{_SAME_ORDER} {_JOIN}"
    if len({place(each) for each in calls if each.site}) > 1:
        sizes_differ = len({_own_elements(each) for each in calls}) > 1
        return f"{_SAME_ORDER} {_padding(calls[0])}" if sizes_differ and not in_ddp else _SAME_ORDER
    if len({each.dtype for each in calls}) > 1:
        return "Cast the tensors to one type on every rank first."
    return _padding(calls[0])


def _padding(collective: Collective) -> str:
    if operation(collective) in (*_GATHERS, "gather"):
        return "Tensors must have one size: pad them to the longest first, or gather them as objects."
    return "Tensors must have one size on every rank: pad them first."
