"""Hashes tensors on their own device, with no random numbers and without waiting for the device.

A hash is a sum of the tensor's bits, read as integers, each times a fixed number for its position. So it changes with
the order and the scale of the values. Integer sums are exact, so it does not depend on the GPU or the thread count.
"""

import math
from collections import defaultdict
from typing import Any

# The first value that `hash_tensors` returns. A device that gives another has not run the kernels.
KNOWN_VALUE = 774087489640879285
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_MAX_READ_BYTES = {"cpu": 64 << 20, "cuda": 2 << 30}  # A few milliseconds' worth. Of more, an even spread is read.
_SAMPLED_VALUES = 251
_UNFOLDED_WORDS = 1024
_STACKED_WORDS = 1 << 13  # Tensors up to this size are copied into batches, because each call costs more than a copy.
_BATCH_WORDS = {"cpu": 1 << 16, "cuda": 1 << 18}  # This bounds the temporary memory, which on a CPU is slow to get.


def hash_tensors(torch: Any, tensors: list[Any]) -> tuple[list[int], Any]:
    """Hash dense tensors that are on one device. Call it under `torch.no_grad()`.

    Return the order in which they were hashed, as indexes, and an int64 tensor of `KNOWN_VALUE` and then their hashes.
    """
    alike: defaultdict[tuple[Any, Any], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.shape, tensor.dtype].append(index)
    batches, device = [[tensors[index] for index in indexes] for indexes in alike.values()], tensors[0].device
    total_bytes = sum(batch[0].nbytes * len(batch) for batch in batches)
    thinning = math.ceil(total_bytes / _MAX_READ_BYTES[device.type])
    multipliers = _multipliers(torch, max(_fold_shape(_words(batch[0]), thinning)[2] for batch in batches), device)
    hashes = [multipliers[:1]]
    with torch._C._DisableAutocast():  # On a CPU, autocast refuses to stack the other 16-bit type.
        for batch in batches:
            hashes += _hash_alike(torch, batch, thinning, multipliers)
    return [index for indexes in alike.values() for index in indexes], torch.cat(hashes)


def sum_samples(torch: Any, tensors: list[Any]) -> tuple[list[int], Any]:
    """Do as `hash_tensors` does, but only add up a spread of each tensor's values. This takes far fewer calls.

    It shows a change to most values, such as a step that was not made, and nothing finer.
    """
    sums = [torch.arange(KNOWN_VALUE, KNOWN_VALUE + 1, device=tensors[0].device)]
    for tensor in tensors:
        count = min(tensor.numel(), _SAMPLED_VALUES)
        samples = tensor.as_strided((1, count), (0, tensor.numel() // count))
        samples = samples.real if samples.is_complex() else samples
        sums.append(samples.sum(1, dtype=torch.float64).view(torch.int64))
    return list(range(len(tensors))), torch.cat(sums)


def _multipliers(torch: Any, count: int, device: Any) -> Any:
    """Return a fixed, random-looking odd number for each position. Copying them to a GPU would wait for it."""
    values = torch.arange(1, count + 1, dtype=torch.int64, device=device)
    for multiplier in _MULTIPLIERS:
        values *= multiplier
        values ^= values >> 29
    return values | 1


def _words(tensor: Any) -> int:
    """Return how many integers a tensor is read as: one for each value, or for each 4 bytes of a wider one."""
    return int(tensor.numel() * max(1, tensor.element_size() // 4))


def _hash_alike(torch: Any, tensors: list[Any], thinning: int, multipliers: Any) -> list[Any]:
    """Return the hashes of tensors of one shape and type, in one or more batches."""
    word, words = {1: torch.uint8, 2: torch.int16}.get(tensors[0].element_size(), torch.int32), _words(tensors[0])
    rows, stride, width = _fold_shape(words, thinning)
    is_small = words <= _STACKED_WORDS
    batch_size, hashes = max(1, _BATCH_WORDS[multipliers.device.type] // (words if is_small else width)), []
    for start in range(0, len(tensors), batch_size):
        batch = tensors[start : start + batch_size]
        if is_small:
            stacked = torch.stack(batch).reshape(-1).view(word)
            folded = stacked.as_strided((len(batch), rows, width), (words, stride, 1)).sum(1, dtype=word)
        else:
            views = (_as_words(tensor, word).as_strided((rows, width), (stride, 1)) for tensor in batch)
            folded = torch.stack([view.sum(0, dtype=word) for view in views])
        hashes.append(folded.long().mul_(multipliers[:width]).sum(1))
    return hashes


def _fold_shape(words: int, thinning: int) -> tuple[int, int, int]:
    """Return the count, spacing and width of the rows that a tensor is cut into, to be added up before hashing.

    That takes one pass and no copy. Rows overlap slightly, to reach the last word. Their count is odd, so that the same
    change to every value, such as its sign, cannot overflow to nothing. Their spacing is odd, so that it seldom lines
    up with the tensor's own rows.
    """
    if words <= _UNFOLDED_WORDS:
        return 1, words, words
    rows = math.isqrt(words) // 8 | 1
    stride = (words // rows - 1) | 1
    return rows, stride, math.ceil((words - (rows - 1) * stride) / thinning)


def _as_words(tensor: Any, word: Any) -> Any:
    """Return the tensor's bits with no gaps, in memory order. A transposed or channels-last one is not copied."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))).contiguous()
    return (tensor.view(-1) if tensor.element_size() > 4 else tensor).view(word)
