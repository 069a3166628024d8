"""`watch` and `log_loss` on CUDA tensors: they neither wait for the GPU nor disturb it, and values still arrive."""

import pytest
from harness.cuda_jobs import CudaJob

from watchdog.core.verdicts import CHECK_KINDS

# The hook swallows its own exceptions, and drops the stand-in's hashes. So the ranks record both.
PROBES = """
import contextlib, math
from torch import nn
from watchdog.hook import calls
from watchdog.hook.checks import checks, fingerprints, losses, schedule, transfers

IS_STAND_IN = hasattr(ctypes.CDLL(None), "stand_in_gpu_calls")
arrived, arrived_losses, swallowed, readers_calls = [], [], [], []

def record_fingerprint(fields, *rest, finisher=fingerprints._finisher):
    finish = finisher(fields, *rest)
    return lambda data: (finish(data), arrived.append((fields["source"], fields["kind"], fields["index"], len(data))))
def record_loss(self, logged, value, add=losses.Losses.add):
    add(self, logged, value)
    arrived_losses.append(value)
def record_calls(self, finish_readings=checks.Checks.finish_readings):
    before = IS_STAND_IN and cuda_calls(threading.get_native_id())
    finish_readings(self)
    readers_calls.append((IS_STAND_IN and cuda_calls(threading.get_native_id())) - before)
fingerprints._finisher, losses.Losses.add, checks.Checks.finish_readings = record_fingerprint, record_loss, record_calls

def record_exceptions(frame, event, argument):
    if event == "exception" and not issubclass(argument[0], (GeneratorExit, StopIteration)):
        swallowed.append((frame, argument[1]))
    return record_exceptions if "/hook/check" in frame.f_code.co_filename else None
sys.settrace(record_exceptions)

def wait_until(condition):
    while not condition():
        time.sleep(0.02)

def on_gpu(value, dtype=torch.float32):
    return torch.full((), value, dtype=dtype, device=DEVICE)

def blocks():
    # The middle weight is hashed on its own, and the others in batches.
    return nn.Sequential(nn.Linear(4, 128), nn.Linear(128, 128), nn.Linear(128, 4)).cuda()

def ddp():
    return nn.parallel.DistributedDataParallel(blocks())

def trainer(model, is_watched=True):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    if is_watched:
        watchdog.watch(model)
    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            loss = model(torch.full((4, 4), RANK + 1.0, device=DEVICE)).square().mean()
            loss.backward()
            if is_watched:
                watchdog.log_loss(on_gpu(RANK + 0.1 * step) if IS_STAND_IN else loss)  # Its kernels compute no loss.
            optimizer.step()
            watchdog.beat(step)
    return train
"""
HSDP = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
def hsdp():
    torch.manual_seed(0)
    return fully_shard(blocks(), mesh=mesh)
"""


def assert_no_warning(job):
    job.assert_left_alone()
    assert "stand-in GPU: no " not in job.log()
    assert not any(node.warnings(job, kind) for node in job.nodes for kind in CHECK_KINDS)


def warning(job, kind):
    def found():
        assert len(job.running()) == job.size, job.log()
        return job.nodes[0].warnings(job, kind)

    return job.wait(found, f"the warning {kind}", interval=0.1)[0]


@pytest.mark.parametrize(("model", "source", "size"), [("ddp", "ddp", 2), ("hsdp", "dtensor", 4)])
def test_the_checks_add_no_wait_and_no_collective(nccl, model, source, size):
    body = f"""
def counts():
    groups = list(dist.distributed_c10d._world.pg_map)
    waits = IS_STAND_IN and cuda_waits(threading.get_native_id())
    return torch.tensor([waits, sum(group._get_sequence_number_for_group() for group in groups)])

def waits_and_collectives(is_watched):
    before, train = counts(), trainer({model}(), is_watched)
    train(range(2))  # In its second step, DDP itself copies to the CPU.
    torch.cuda.set_sync_debug_mode("error")
    train(range(2, 7))
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    return (counts() - before).tolist(), train

waits_and_collectives(False)
(unwatched, _), (watched, train) = waits_and_collectives(False), waits_and_collectives(True)
assert watched == unwatched and watched[1] >= 7 and bool(watched[0]) == IS_STAND_IN, (watched, unwatched)

# A fingerprint has the known value and six hashes, and then the known value and the hashes of three gradients.
whole = {{("{source}", "w", index, 8 * 11) for index in (0, 1, 2, 4)}}
few = {{("{source}", "f", index, 8 * 4) for index in (1, 2, 4)}}
assert not swallowed, swallowed
wait_until(lambda: len(arrived_losses) == 7 and readers_calls)
assert whole | few <= set(arrived), arrived
assert any(kind == "s" for _, kind, _, _ in arrived) == ("{model}" == "hsdp"), arrived
assert set(readers_calls) == {{0}}, readers_calls
kinds = {{kept[0]["kind"] for kept in list(calls.current_client().existing_checks.outbox._kept.values())}}
assert "l" in kinds and ("w" in kinds) != IS_STAND_IN, kinds  # Hashes that no kernel computed are dropped.

train(range(7, 15))  # DDP itself waits in its first ten steps, to time them.
wait_until(lambda: len(arrived_losses) == 15)
sync()
gpu_work(600)
(finished := torch.cuda.Event()).record()
train(range(15, 17))  # Every kind of reading is due in these steps.
collections = len(readers_calls)
wait_until(lambda: len(readers_calls) > collections + 1)
assert not finished.query() and not swallowed, swallowed
assert len(arrived_losses) == 15 and len(calls.current_client().existing_checks._transfers._waiting) >= 4
mark(f"finished-{{RANK}}")
for rank in range(WORLD):
    wait_for(f"finished-{{rank}}")
os._exit(0)  # Any other exit would wait for the GPU.
"""
    assert_no_warning(nccl(PROBES + (HSDP if model == "hsdp" else "") + body, size=size, timeouts={}))


def test_a_graph_capture_with_a_step_a_loss_and_a_beat_in_it_is_not_broken(nccl):
    body = """
schedule.Schedule.is_due = lambda *arguments: True
model, loss = blocks(), on_gpu(0.0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for parameter in model.parameters():
    dist.broadcast(parameter.data, 0)
watchdog.watch(model, dist.group.WORLD)

def train(value):
    optimizer.zero_grad()
    model(vector(16).view(4, 4)).sum().backward()
    watchdog.log_loss(loss.fill_(value))
    optimizer.step()
    watchdog.beat()

torch.cuda.synchronize()
with torch.cuda.stream(side := torch.cuda.Stream()):
    for value in (1, 2, 3):
        train(value)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
    train(4)
    collections = len(readers_calls)
    wait_until(lambda: len(readers_calls) > collections + 1)  # The hook's thread works during the capture.
for _ in range(2):
    graph.replay()
    watchdog.log_loss(loss)
wait_until(lambda: len(arrived_losses) >= 5)
assert arrived_losses == [1, 2, 3, 4, 4] and not swallowed, (arrived_losses, swallowed)
assert [index for _, kind, index, _ in arrived if kind == "w"] == [0, 1, 2], arrived
sync()
"""
    assert_no_warning(nccl(PROBES + body, size=2, timeouts={}))


def test_losses_of_every_type_arrive_and_a_nan_is_reported(nccl):
    body = """
dtype = [torch.float64, torch.float32, torch.float16, torch.bfloat16][RANK]
values = [1 + RANK, -0.375, 1024, 0, math.nan]
for step, value in enumerate(values):
    if math.isnan(value) and not LAST:
        wait_for("reported")
    watchdog.log_loss(on_gpu(value, dtype).view([1] * (step % 3)))
    watchdog.beat(step)
outbox = calls.current_client().existing_checks.outbox
wait_until(lambda: len(arrived_losses) == len(values))
assert str(arrived_losses) == str(list(map(float, values))) and not swallowed, (arrived_losses, swallowed)
wait_until(lambda: outbox._nonfinite)
assert (outbox._nonfinite["step"], outbox._nonfinite["is_nan"]) == (4, True)
wait_for("reported")
sync()
"""
    job = nccl(PROBES + body, timeouts={})
    found = warning(job, "nonfinite")
    assert [culprit["rank"] for culprit in found["culprits"]] == [3]
    assert "NaN" in found["summary"]
    assert "step 4" in found["summary"]
    job.touch("reported")
    job.assert_left_alone()


def test_the_pinned_buffer_is_reused_in_order_and_drops_what_does_not_fit(nccl):
    body = """
transfers._BUFFER_BYTES = 64
queue, received = transfers.Transfers(), []

def add(value, count):
    tensor = torch.full((count,), value, dtype=torch.uint8, device=DEVICE)
    queue.add_tensor(torch, tensor, received.append)
    return bytes([value] * count)

def take():
    torch.cuda.synchronize()
    queue.deliver()
    taken, received[:] = received[:], []
    return taken

for value in range(40):  # Every size at many places, and over the end.
    sent = [add(value, 1 + value % 23), add(value + 1, 1 + value % 16)]
    assert take() == sent, value
sent = [add(value, 8) for value in range(10)]
assert take() == sent[:8]
add(1, 65)
assert take() == []

gpu_work(600)
add(1, 4)
queue.add(2.0, received.append)
queue.deliver()
assert received == []  # A value that is known waits for the earlier ones.
os._exit(0)
"""
    job = nccl(PROBES + body, size=1, nodes=[None])
    assert job.statuses() == [0], job.log()


@pytest.mark.gpu
def test_a_gpu_hashes_as_the_cpu_does_and_a_divergence_is_found(folder, nodes, gpu_forks):
    body = """
from watchdog.hook.checks import hashing
shapes = [(), (7,), (7,), (33, 65), (33, 65), (129, 257), (129, 257), (8, 16, 9, 9)]
for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    tensors += [tensors[5].t(), tensors[7].contiguous(memory_format=torch.channels_last)]
    on_cpu, there = (hashing.hash_tensors(torch, [t.to(device) for t in tensors])[1] for device in ("cpu", DEVICE))
    assert on_cpu.tolist() == there.tolist(), dtype

train = trainer(model := ddp())
train(range(6))
if LAST:
    model.module[1].weight.data[5, 5] += 0.001
train(range(6, 10))
wait_for("finish")
"""
    job = CudaJob(folder, nodes, PROBES + body, forks=gpu_forks, timeouts={})
    found = warning(job, "diverged")
    assert [culprit["rank"] for culprit in found["culprits"]] == [3]
    assert "1.weight" in "\n".join([found["summary"], *found["notes"]])
    job.touch("finish")
    job.assert_left_alone()
