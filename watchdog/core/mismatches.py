"""Compares what the members of a group passed to one collective, and gives advice for each kind of mismatch."""

from collections.abc import Collection, Hashable, Mapping

from watchdog.core import fmt
from watchdog.core.samples import Collective, RankReport

# Operations that have different names in Python, but are the same to the backend.
_ALIASES = {
    "_all_gather_base": "all_gather",
    "_broadcast_oop": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "_reduce_oop": "reduce_scatter",
}
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "allreduce_coalesced", "reduce_scatter_tensor_coalesced")
_GATHERS = ("all_gather", "all_gather_into_tensor_coalesced")
# The size of one element, by torch's name for its type.
_BYTES = {
    **dict.fromkeys(("Bool", "Byte", "Char", "Float8_e4m3fn", "Float8_e5m2"), 1),
    **dict.fromkeys(("BFloat16", "Half", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("ComplexFloat", "Double", "Long"), 8),
}
_SAME_ORDER = "Every member of a group must issue the same collectives in the same order."
_JOIN = "If ranks may run out of batches at different times, train inside DDP's join()."
_UNUSED = "If a rank may leave some parameters out of a step, pass find_unused_parameters=True to DDP."


def operation(collective: Collective) -> str:
    """Return the name of the collective's operation, with aliases resolved."""
    return _ALIASES.get(collective.operation, collective.operation)


def signatures(issued: Mapping[int, Collective]) -> dict[int, Hashable]:
    """Return, for each rank, the operation and size that must be the same on all ranks."""
    has_types = all(call.dtype in _BYTES for call in issued.values())  # An older hook gives no type or output size.
    return {number: (operation(call), _size(call, has_types)) for number, call in issued.items()}


def _size(collective: Collective, has_types: bool) -> Hashable:
    """Return the part of the collective's size that must match on all ranks, or None if sizes may differ."""
    name = operation(collective)
    if not has_types:
        return collective.elements if name in ("all_reduce", "broadcast") else None
    if name in _REDUCTIONS:
        return collective.elements, collective.dtype
    # Other operations only copy bytes. A gather's inputs may differ, so long as every rank expects the same total.
    if name in _GATHERS:
        return collective.output_elements * _BYTES[collective.dtype]
    return _own_elements(collective) * _BYTES[collective.dtype] if name in ("broadcast", "gather", "scatter") else None


def _own_elements(collective: Collective) -> int:
    """Return the number of elements in this rank's own tensor.

    The root of a gather or a scatter also records the total of all ranks, as input or as output depending on the
    backend. So take the smaller count.
    """
    if operation(collective) in ("gather", "scatter"):
        return min(filter(None, (collective.elements, collective.output_elements)), default=0)
    return collective.elements


def call_site(collective: Collective) -> Hashable:
    """Return where the collective was called. Folders are left out, because they may differ between nodes."""
    return tuple((file.rpartition("/")[2], line) for file, line, _ in collective.site), collective.in_backward


def describe(numbers: Collection[int], collective: Collective) -> str:
    """Return a line that says which collective these ranks called, on what, and where."""
    text = f"{fmt.ranks(numbers)} called {operation(collective)}"
    if (elements := _own_elements(collective)) and "barrier" not in collective.operation:
        text += f" on {elements} elements"
        text += f" of {fmt.printable(collective.dtype, 40)}" if collective.dtype else ""
    if collective.site:
        return f"{text} in {fmt.stack(collective.site)}"
    return f"{text} in the backward pass" if collective.in_backward else text


def is_in_ddp(collective: Collective) -> bool:
    return _reduces_gradients(collective) or any("torch/nn/parallel" in file for file, _, _ in collective.site)


def _reduces_gradients(collective: Collective) -> bool:
    return collective.in_backward and collective.operation == "all_reduce"


def advice(issued: Mapping[int, Collective], members: Collection[RankReport]) -> str:
    """Return advice for the most likely reason that the ranks issued these different collectives."""
    calls = list(issued.values())
    stacks = [call.site for call in calls] + [rank.stack for rank in members]
    if any("transformers/generation/" in file for stack in stacks for file, _, _ in stack):
        return "Ranks finish generating at different times; pass synced_gpus=True to generate()."
    if any(rank.in_flight for rank in members):
        return "A rank that handles an exception must still issue the same collectives as its peers."
    in_ddp = [call for call in calls if is_in_ddp(call)]
    if in_ddp and any("barrier" in call.operation for call in calls):
        return f"A rank has left the training loop before the others, or calls a barrier that they do not. {_JOIN}"
    if any(map(_reduces_gradients, in_ddp)):
        return f"Ranks disagree on which gradients to exchange. {_UNUSED} {_JOIN}"
    if len({operation(call) for call in calls}) > 1:
        return f"{_SAME_ORDER} {_JOIN}"
    if len({call_site(call) for call in calls if call.site}) > 1:
        sizes_differ = len({_own_elements(call) for call in calls}) > 1
        return f"{_SAME_ORDER} {_padding_advice(calls[0])}" if sizes_differ and not in_ddp else _SAME_ORDER
    if len({call.dtype for call in calls}) > 1:
        return "Cast the tensors to one type on every rank first."
    return _padding_advice(calls[0])


def _padding_advice(collective: Collective) -> str:
    if operation(collective) in (*_GATHERS, "gather"):
        return "Tensors must have one size: pad them to the longest first, or gather them as objects."
    return "Tensors must have one size on every rank: pad them first."
