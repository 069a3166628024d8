"""Turns a set of parameters into a reading: a hash for each, started on their device and finished later."""

import struct
from collections.abc import Callable
from typing import Any

from watchdog.common.check_protocol import MAX_NAMED_PARAMETERS, CheckKind
from watchdog.hook.checks import hashing
from watchdog.hook.checks.copies import ParameterSet
from watchdog.hook.checks.outbox import Json, Outbox, digest_of
from watchdog.hook.checks.transfers import Transfers, is_plain

_FEW = 4
_VARIETY_ELEMENTS = 4096  # A shard is taken for a constant one if this many of its first values are equal.


def few_of(parameters: ParameterSet) -> ParameterSet:
    """Return a few parameters, spread through the set, with the last one among them."""
    chosen = slice(None, None, -max(1, -(-len(parameters.names) // _FEW)))
    lists = (parameters.names[chosen], parameters.parameters[chosen], parameters.tensors[chosen])
    return ParameterSet(parameters.ranks, parameters.source, parameters.process_group, *lists)


class Fingerprint:
    """A reading whose hashes are being computed. `fields` has all of the reading that is known at once."""

    def __init__(self, torch: Any, parameters: ParameterSet, fields: Json) -> None:
        self._torch, self._fields, self._names = torch, fields, parameters.names
        self._few = few_of(parameters)
        read = hashing.sum_samples if fields["kind"] == CheckKind.FEW_AT_BEAT else hashing.hash_tensors
        self._order, self._hashes = read(torch, parameters.tensors)
        self._needs_variety = False

    def add_gradients(self) -> None:
        """Sample a few gradients too. If copies differ, these show whether gradients are being exchanged."""
        gradients = []
        for parameter in self._few.parameters:
            gradient = parameter.grad
            if getattr(gradient, "placements", None) == getattr(parameter, "placements", None):
                gradient = getattr(gradient, "_local_tensor", gradient)
                if gradient is not None and is_plain(self._torch, gradient) and gradient.device == self._hashes.device:
                    gradients.append(gradient)
        if gradients:
            self._hashes = self._torch.cat([self._hashes, hashing.sum_samples(self._torch, gradients)[1]])

    def require_variety(self, tensors: list[Any]) -> None:
        """Drop the reading unless one of these tensors has different values in it. Constant shards may be equal."""
        heads = [tensor.view(-1)[:_VARIETY_ELEMENTS] for tensor in tensors if tensor.is_contiguous()]
        counts = [(head != head[:1]).sum().reshape(1) for head in heads]
        self._hashes, self._needs_variety = self._torch.cat([self._hashes, *counts]), True

    def send(self, transfers: Transfers, outbox: Outbox) -> None:
        if is_plain(self._torch, self._hashes):  # Under `FakeTensorMode`, it has no memory to read.
            finish = _finisher(self._fields, self._names, self._order, self._needs_variety, outbox)
            transfers.add_tensor(self._torch, self._hashes, finish)


def _finisher(
    fields: Json, names: list[str], order: list[int], needs_variety: bool, outbox: Outbox
) -> Callable[[bytes], None]:
    """Return what completes the reading on the hook's thread. It refers to no tensor, so that thread frees none."""

    def finish(data: bytes) -> None:
        known, *values = struct.unpack(f"{len(data) // 8}q", data)
        hashes, extra = values[: len(order)], values[len(order) :]
        if known != hashing.KNOWN_VALUE or (needs_variety and not any(extra)):
            return
        end = 8 * (1 + len(order))
        by_name = [0] * len(order)
        for index, value in zip(order, hashes, strict=True):
            by_name[index] = (value ^ value >> 32) & 0xFFFFFFFF
        del by_name[MAX_NAMED_PARAMETERS:]
        reading = fields | {
            "digest": digest_of(data[:end]),
            "gradient": digest_of(data[end:]) if extra and not needs_variety else 0,
            "hashes": struct.pack(f">{len(by_name)}I", *by_name).hex(),
        }
        outbox.add(reading, names[:MAX_NAMED_PARAMETERS])

    return finish
