"""Hashes, fingerprints and loss values of torch's CPU tensors, in this process. `make check` runs without torch."""

import math
import random
import warnings

import pytest

from watchdog.common.check_protocol import HASH_CHARS
from watchdog.hook.checks import hashing, loss_values
from watchdog.hook.checks.copies import ParameterSet
from watchdog.hook.checks.fingerprints import Fingerprint
from watchdog.hook.checks.outbox import Outbox
from watchdog.hook.checks.transfers import Transfers

# One for each way to hash: as it is, folded in a batch, and folded alone. The last has rows of a power of two.
SHAPES = [(6, 6), (70, 70), (150, 150), (512, 512)]
DTYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "complex128"]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture
def torch():
    """Imported here, so that only the workers that run these tests pay for it."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield torch
    torch.set_num_threads(threads)


@pytest.fixture
def hashes(torch):
    def of(*tensors):
        with torch.no_grad():
            order, values = hashing.hash_tensors(torch, list(tensors))
        known, *values = values.tolist()
        assert known == hashing.KNOWN_VALUE
        return [value for _, value in sorted(zip(order, values, strict=True))]

    return of


def assert_all_differ(values):
    assert len(set(values)) == len(values)


@each_shape
def test_order_matters(torch, hashes, shape):
    tensor, rows = torch.randn(shape), list(range(shape[0]))
    moved = [tensor.t().contiguous(), tensor.flip(0), tensor.flip(1), tensor[torch.randperm(shape[0])]]
    moved += [tensor.roll(shift, dim) for shift in (1, 2, 4) for dim in (0, 1, None)]
    moved += [tensor[[row, *rows[1:row], 0, *rows[row + 1 :]]] for row in rows[1:65]]
    assert_all_differ(hashes(tensor, *moved))


@each_shape
def test_a_swap_of_two_values_is_missed_only_if_they_are_added_up(torch, hashes, shape):
    tensor, choose = torch.randn(shape).view(-1), random.Random(0)
    (original,), spacing = hashes(tensor), hashing._fold_shape(len(tensor), 1)[1]
    pairs = [(0, 1), (0, len(tensor) - 1), *(choose.sample(range(len(tensor)), 2) for _ in range(200))]
    for one, other in pairs:
        swapped = tensor.clone()
        swapped[[one, other]] = tensor[[other, one]]
        assert hashes(swapped) != [original] or (one - other) % spacing == 0
    assert spacing >= min(len(tensor), 500)


@each_shape
@each_dtype
def test_scale_matters(torch, hashes, shape, dtype):
    values, ones = torch.randn(shape), torch.ones(shape)
    scaled = [values, values * 2, values / 2, -values, ones, ones * 0, ones * 2, -ones, ones * 0 * -1]
    assert_all_differ(hashes(*(tensor.to(getattr(torch, dtype)) for tensor in scaled)))


@pytest.mark.parametrize("size", [1, 2, 1023, 1024, 1025, 1026, 4097, 8192, 8193, 10007])
def test_every_value_is_read(torch, hashes, size):
    tensor = torch.randn(size)
    (original,) = hashes(tensor)
    for start in range(0, size, 512):
        changed = tensor.repeat(min(512, size - start), 1)
        changed.diagonal(start).add_(1)
        assert original not in hashes(*changed)


def test_the_rows_cover_a_tensor_of_any_size_and_overlap_little():
    for words in (*range(1, 20_000), *(2**power + more for power in range(15, 35) for more in (-1, 0, 1, 12_345))):
        rows, stride, width = hashing._fold_shape(words, 1)
        assert (rows - 1) * stride + width == words
        assert stride <= width <= 1.1 * stride


@each_shape
@each_dtype
def test_every_bit_of_a_value_matters(torch, hashes, shape, dtype):
    tensor = torch.randn(shape).to(getattr(torch, dtype))
    size, found = tensor.element_size(), hashes(tensor)
    for place in (0, tensor.numel() // 3, tensor.numel() - 1):
        for bit in range(0, 8 * size, max(1, size // 4)):
            changed = tensor.clone()
            changed.view(-1).view(torch.uint8)[place * size + bit // 8] ^= 1 << bit % 8
            found += hashes(changed)
    assert_all_differ(found)


LAYOUTS = {
    "no dimension": lambda values: values[0, 0, 0, 0],
    "transposed": lambda values: values.transpose(0, 3),
    "channels last": lambda values: values.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "with gaps": lambda values: values[:, :, ::2, 1:],
    "inside a larger tensor": lambda values: values.view(-1)[1:],
}


@pytest.mark.parametrize("side", [3, 7, 15])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_hashed_by_its_own_values_alone(torch, hashes, layout, dtype, side):
    values = torch.randn([side] * 4, dtype=getattr(torch, dtype))
    tensor, copy = layout(values), layout(torch.randn_like(values))
    assert hashes(copy) != hashes(tensor)
    assert hashes(copy.copy_(tensor)) == hashes(tensor)
    copy[(-1,) * copy.dim()] += 1
    assert hashes(copy) != hashes(tensor)


def test_a_hash_depends_on_neither_the_other_tensors_nor_the_thread_count(torch, hashes):
    tensors = [torch.randn(shape) for _ in range(20) for shape in SHAPES] + [torch.randn(1500, 1500).bfloat16()]
    alone = [value for tensor in tensors for value in hashes(tensor)]
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert hashes(*tensors) == alone


def test_hashes_are_the_same_on_every_machine(torch, hashes):
    """Ranks on different hardware, or on different releases, compare them."""
    found = hashes(*(torch.arange(size, dtype=torch.float32) for size in (5, 5000, 50_000)))
    assert found == [-2289011194251444224, -1763642247749296128, -1000486682486693120]


def test_of_a_large_model_an_even_spread_is_read_and_small_tensors_are_read_whole(torch, hashes, monkeypatch):
    large, small = torch.randn(512, 512), torch.randn(1024)
    monkeypatch.setitem(hashing._MAX_READ_BYTES, "cpu", (large.nbytes + small.nbytes) // 4)
    original, noticed = hashes(large, small), []
    for place in range(0, large.numel(), 1009):
        changed = large.clone()
        changed.view(-1)[place] += 1
        noticed.append(hashes(changed, small) != original)
    assert 0.2 < sum(noticed) / len(noticed) < 0.3
    for rows in torch.arange(512).split(16):
        assert hashes(large.index_fill(0, rows, 0), small)[0] != original[0]
    assert hashes(large, small.index_fill(0, torch.tensor(1023), 0))[1] != original[1]


def reading_of(torch, parameters, before_sending=lambda fingerprint: None):
    """Return the reading of these parameters that would be sent to the daemon, or None."""
    transfers, outbox, names = Transfers(), Outbox(), [f"p{number}" for number in range(len(parameters))]
    with torch.no_grad():
        found = ParameterSet(None, "ddp", None, names, parameters, parameters)
        fingerprint = Fingerprint(torch, found, {"check": "c", "kind": "w", "index": 0})
        before_sending(fingerprint)
        fingerprint.send(transfers, outbox)
    transfers.deliver()
    return (message := outbox.take()) and message["readings"][0]


def test_a_reading_shows_which_parameter_differs_and_whether_gradients_do(torch):
    parameters = [torch.randn(shape, requires_grad=True) for shape in SHAPES * 2]
    sum(parameter.sum() for parameter in parameters).backward()
    first = reading_of(torch, parameters, Fingerprint.add_gradients)
    parameters[4].data[0, 0] += 1
    second = reading_of(torch, parameters, Fingerprint.add_gradients)
    parameters[-1].grad = parameters[-1].grad * 2
    third = reading_of(torch, parameters, Fingerprint.add_gradients)
    pairs = enumerate(zip(first["hashes"], second["hashes"], strict=True))
    assert {first["names"][place // HASH_CHARS] for place, (one, other) in pairs if one != other} == {"p4"}
    assert first["digest"] != second["digest"] == third["digest"]
    assert 0 != first["gradient"] == second["gradient"] != third["gradient"]


def test_a_fingerprint_leaves_values_random_state_and_autograd_alone(torch):
    parameters = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    loss = sum(parameter.square().sum() for parameter in parameters)
    copies, states = (
        [parameter.detach().clone() for parameter in parameters],
        (torch.get_rng_state(), random.getstate()),
    )
    assert reading_of(torch, parameters, Fingerprint.add_gradients)["gradient"] == 0
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    loss.backward()  # This would fail after a change in place.
    for parameter, copy in zip(parameters, copies, strict=True):
        assert torch.equal(parameter, copy)
        assert torch.equal(parameter.grad, 2 * copy)
        torch.utils.swap_tensors(parameter, copy)  # This would fail if anything still referred to the parameter.


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_autocast_does_not_change_a_reading(torch, dtype):
    parameters = [torch.randn(shape, dtype=getattr(torch, dtype)) for shape in SHAPES]
    with torch.autocast("cpu", torch.bfloat16):
        inside = reading_of(torch, parameters)
    assert inside == reading_of(torch, parameters)


def test_no_reading_is_made_of_kernels_that_did_not_run_or_of_constant_shards(torch):
    constant, varied = [torch.ones(8, 8)], [torch.ones(8, 8), torch.randn(8, 8)]
    assert reading_of(torch, constant, lambda fingerprint: fingerprint._hashes.zero_()) is None
    assert reading_of(torch, constant, lambda fingerprint: fingerprint.require_variety(constant)) is None
    assert reading_of(torch, varied, lambda fingerprint: fingerprint.require_variety(varied))


IGNORED, REFUSED = [], None  # The script is told about a value that is refused.
LOSSES = {
    "0.25": [0.25],
    "3": [3],
    "[1, 2.0]": [1.5],
    "(math.inf, 1)": [math.inf],
    "numpy.float32(0.25)": [0.25],
    "numpy.array([[1, 2]])": [1.5],
    "torch.tensor(0.1, dtype=torch.float64)": [0.1],
    "torch.tensor(0.25, requires_grad=True) * 2": [0.5],
    "torch.nn.Parameter(torch.tensor([[0.25]]))": [0.25],
    "torch.tensor(0.25, dtype=torch.bfloat16)": [0.25],
    "torch.tensor(3)": [3],
    "torch.full([4], 60_000, dtype=torch.float16)": [60_000],  # Their sum would overflow.
    "torch.tensor([1.0, 5.0, 2.0], requires_grad=True)[::2]": [1.5],
    "torch.tensor([1, math.inf])": [math.inf],
    "[torch.tensor(1.0), torch.tensor(2.0)]": REFUSED,
    "[]": IGNORED,
    "numpy.array([])": IGNORED,
    "torch.tensor([])": IGNORED,
    "torch.tensor(1j)": IGNORED,
    "torch.ones((), device='meta')": IGNORED,
    "torch.ones(2).to_sparse()": IGNORED,
    "1j": REFUSED,
    "'0.25'": REFUSED,
    "{'loss': 0.25}": REFUSED,
    "numpy.array(['a'])": REFUSED,
}


@pytest.mark.parametrize(("source", "expected"), LOSSES.items(), ids=LOSSES)
def test_the_value_of_a_loss(torch, source, expected):
    import numpy

    loss, transfers, received = eval(source, {"torch": torch, "numpy": numpy, "math": math}), Transfers(), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        is_taken = loss_values.transfer(loss, transfers, received.append)
    transfers.deliver()
    assert (received if is_taken else REFUSED) == expected


@pytest.mark.parametrize("shape", [(), *SHAPES], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.filterwarnings("error")
def test_samples_show_a_step_that_was_not_made(torch, shape, dtype):
    before = torch.randn(shape).to(getattr(torch, dtype))
    _, sums = hashing.sum_samples(torch, [before, before.clone(), before - 0.125])
    known, first, same, stepped = sums.tolist()
    assert known == hashing.KNOWN_VALUE and first == same != stepped
