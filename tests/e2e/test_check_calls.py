"""`watch` and `log_loss` never raise, whatever they are given and whatever state the hook or its daemon is in."""

import pytest
from harness.daemons import Daemon
from harness.last_release import last_release
from harness.processes import wait_for

from watchdog.core.verdicts import CHECK_KINDS

WITHOUT_TORCH = """
class Hostile:
    def __getattribute__(self, name):
        raise RuntimeError(name)

ODD_VALUES = [None, "text", b"", object(), Hostile(), int, {}, [], [[]], [None], 1j, 10**400, True, 0.5, [1, 2.5]]
def call_with(values):
    for value in values:
        watchdog.watch(value), watchdog.watch(value, value), watchdog.log_loss(value), watchdog.log_loss(1, value)
        watchdog.beat()
"""
DIVERGING = """
from watchdog.hook import calls
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
watchdog.watch(model)
def train(count):
    for step in range(count):
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 4) + RANK).square().mean()).backward()
        watchdog.log_loss(loss)
        optimizer.step()
        model.module.bias.data += RANK
        watchdog.beat(step)
def wait_for_readings():
    while not calls.current_client().existing_checks.outbox._kept:
        time.sleep(0.02)
"""


def warning(job, node, kind):
    def found():
        assert len(job.running()) == job.size, job.log()
        return node.warnings(job, kind)

    return job.wait(found, f"the warning {kind}", interval=0.1)[0]


@pytest.mark.parametrize("state", ["no daemon", "MESHDOG_DISABLE", "MESHDOG_DISABLE_CHECKS"])
def test_the_calls_do_nothing_if_nothing_can_come_of_them(plain, folder, nodes, state):
    body = """
call_with([*ODD_VALUES, float("nan")])
assert "torch" not in sys.modules and "numpy" not in sys.modules
print("checks loaded:", "watchdog.hook.checks.checks" in sys.modules)
"""

    def rank_env(rank):
        return {"MESHDOG_SOCKET": folder / "absent.sock"} if state == "no daemon" else {state: 1}

    job = plain(WITHOUT_TORCH + body, size=1, nodes=nodes[:1], timeouts={}, rank_env=rank_env)
    assert job.statuses() == [0], job.log()
    assert f"checks loaded: {state == 'no daemon'}" in job.log()
    assert job.log().count("log_loss() ignores a value of type str;") == (state == "no daemon")
    assert nodes[0].warnings(job, "nonfinite") == []


def test_a_nan_is_reported_without_torch_and_not_from_a_forked_child(plain, nodes):
    body = """
call_with(ODD_VALUES)
if (child := os.fork()) == 0:
    call_with([float("inf"), *ODD_VALUES])
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
sync()
watchdog.log_loss(float("nan") if LAST else 0.5, step=77)
assert "torch" not in sys.modules
wait_for("finish")
"""
    job = plain(WITHOUT_TORCH + body, size=2, timeouts={})
    found = warning(job, nodes[1], "nonfinite")
    assert [culprit["rank"] for culprit in found["culprits"]] == [1]
    assert "NaN" in found["summary"]
    assert "step 77" in found["summary"]
    job.touch("finish")
    job.assert_left_alone()


def test_odd_models_and_losses_raise_nothing_and_the_checks_work_afterwards(gloo, nodes):
    body = """
import numpy, warnings
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial
from watchdog.hook.checks import schedule
schedule.Schedule.is_due = lambda *arguments: True

def holding(tensor):
    return nn.ParameterList([nn.Parameter(tensor, requires_grad=tensor.is_floating_point() or tensor.is_complex())])

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    freed, ones = torch.ones(100, 100), torch.ones(4, 4)
    tensors = [
        ones.to("meta"), ones.to_sparse(), ones.to_sparse_csr(), torch.quantize_per_tensor(ones, 0.1, 0, torch.qint8),
        ones.to_mkldnn(), torch.nested.nested_tensor([ones, ones[1:]]), ones[:0], ones * 1j, (ones * 1j).conj(),
        ones.bool(), ones.to(torch.float8_e5m2), ones[0, 0], ones[0].expand(4, 4), freed,
    ]
    torch.manual_seed(0)
    models = [*map(holding, tensors), nn.LazyLinear(4), nn.ReLU(), torch.jit.script(nn.Linear(4, 4))]
    freed.untyped_storage().resize_(0)
    optimizers = [torch.optim.SGD([{"params": list(model.parameters())}]) for model in models]
    sparse = nn.Embedding(8, 4, sparse=True)
    sparse(torch.tensor([1])).sum().backward()
    models, optimizers = [*models, sparse], [*optimizers, torch.optim.SGD(sparse.parameters())]
    fake_mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)

with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for model in models:
        watchdog.watch(model, dist.group.WORLD)
    call_with([*ODD_VALUES, *tensors, nn.Linear, numpy.ones(3), numpy.array([]), numpy.array([None]), numpy.dtype])
    for optimizer in optimizers * 2:
        optimizer.step()
    with torch.inference_mode(), torch.device("meta"):
        call_with([ones, torch.ones(())])
    with fake_mode:
        call_with([ones, ones[0, 0]])
    torch.vmap(lambda row: (watchdog.log_loss(row), row)[1])(ones[0])
assert not warned, [str(entry.message) for entry in warned]

if (child := os.fork()) == 0:
    optimizers[0].step()
    call_with([torch.tensor(float("inf")), *models])
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0

mesh = init_device_mesh("cpu", (WORLD,))
from watchdog.hook import calls
while calls.current_client().existing_checks._transfers._waiting:
    time.sleep(0.02)
mark(f"ready-{RANK}")
wait_for("go")
issued = dist.group.WORLD._get_sequence_number_for_group()
watchdog.log_loss(DTensor.from_local(torch.tensor(float("nan") if LAST else 1.0), mesh, [Partial()]), step=77)
assert dist.group.WORLD._get_sequence_number_for_group() == issued
wait_for("finish")
"""
    job = gloo(WITHOUT_TORCH + body, size=2, timeouts={})
    job.wait(lambda: len(list(job.folder.glob("ready-?"))) == 2 or len(job.running()) < 2, "the odd calls")
    job.touch("go")
    found = warning(job, nodes[1], "nonfinite")
    assert [culprit["rank"] for culprit in found["culprits"]] == [1]
    assert "step 77" in found["summary"]
    assert [kind for kind in CHECK_KINDS if nodes[1].warnings(job, kind)] == ["nonfinite"]
    job.touch("finish")
    job.assert_left_alone()


def test_a_restarted_daemon_is_sent_the_readings_again(gloo, folder):
    body = """
client = calls.current_client()
train(1)
wait_for_readings()
# Rank 0 sends all its readings to the first daemon. Rank 1 keeps those that differ for the second.
if LAST:
    client.existing_checks.outbox.take = lambda: None
train(3)
client._send_readings()
assert client._daemon_takes_readings or LAST
mark(f"sent-{RANK}")
wait_for("restarted")
vars(client.existing_checks.outbox).pop("take", None)
wait_for("finish")
"""
    node = Daemon(folder, "node0").ready()
    ready = "while not calls.current_client()._daemon_takes_readings:\n    time.sleep(0.02)\n"
    job = gloo(DIVERGING + ready + body, size=2, nodes=[node], timeouts={})
    job.read("sent-0"), job.read("sent-1")
    assert not node.warnings(job, "diverged")
    node.process.kill()
    node.restart()
    job.touch("restarted")
    found = warning(job, node, "diverged")
    assert "bias" in "\n".join([found["summary"], *found["notes"]])
    job.touch("finish")
    job.assert_left_alone()


def test_the_last_releases_daemon_is_sent_no_readings(gloo, folder, tmp_path_factory):
    body = """
client, sent = calls.current_client(), []
client._connection.send = lambda message, send=client._connection.send: (sent.append(message), send(message))
train(5)
wait_for_readings()
mark(f"ready-{RANK}")
wait_for("finish")
client._send_readings()
assert client._connection.is_open and any(message["type"] == "snapshot" for message in sent), sent
assert not any(message["type"] == "readings" or message.get("readings") for message in sent), sent
"""
    release = last_release(tmp_path_factory)
    node = Daemon(folder, "release", command=release.command).ready()
    job = gloo(DIVERGING + body, size=2, nodes=[node], timeouts={})
    job.read("ready-0"), job.read("ready-1"), job.watched()
    wait_for(lambda: release.run("stacks", job.name, "--socket", node.socket).count("train.py"), "the stacks")
    job.touch("finish")
    job.assert_left_alone()
