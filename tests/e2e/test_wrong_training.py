"""Jobs that run, but train wrongly. Each stops making steps, so its warning cannot have needed any more of them."""

import re

import pytest
from harness.training_jobs import TrainingJob

# A fault is there from the start and must be found in 3 steps, or it comes in step 10 and must be found at step 16.
PRELUDE = """
START, LATER = range(3), range(17)

def fit_with(model, fault, rank, seed=RANK):
    optimizer = adam(model)
    def update(step):
        fault(optimizer) if (step, RANK) == (10, rank) else optimizer.step()
    fit(model, LATER, optimizer, seed, update)

def nudge(parameter):
    def fault(optimizer):
        optimizer.step()
        local(parameter).view(-1)[-1] += 1e-6
    return fault
"""
NO_EXCHANGE, INITIAL = "no gradients are being exchanged", "the ranks started from different weights"
SKIPPED = "an update was applied on some ranks only"
UNEQUAL = "an update was applied on some ranks only, or was not the same on all"
UNREDUCED = "the gradient of a replicated parameter is not being reduced over its ranks"
AT_FIRST = r"in the first step \(step 0\)"
MID_RUN = "between step [7-9] and step 1[0-5]"  # Steps 7 and 15, unless steps are so slow that more are compared.
BEFORE = "before the first step"

# The script, the culprits, where and when the copies differ, and the likely cause.
DIVERGED = {
    "bypassed wrapper": (
        # gloo counts this barrier's messages as collectives, of which rank 0 then has more.
        "dist.monitored_barrier(); model = DDP(Net()); fit(watched(model).module, START)",
        *([], "norm.weight differs between ranks 0-3", AT_FIRST, NO_EXCHANGE),
    ),
    "wrapper replaced by its module": (
        "model = watched(DDP(Net())); fit(model, LATER[:10], optimizer := adam(model))\n"
        "model = model.module; fit(model, LATER[10:], optimizer)",
        *([], "norm.weight differs between ranks 0-3", MID_RUN, NO_EXCHANGE),
    ),
    "wrapper freed before the first step": (
        "fit(watched(DDP(Net())).module, START)",
        *([], "norm.weight differs between ranks 0-3", AT_FIRST, f"{NO_EXCHANGE}, or {SKIPPED}"),
    ),
    "initial weights": (
        "fit(watched(DDP(Net(seed=int(RANK == 2)), init_sync=False)), START)",
        *([2], "up.weight differs on rank 2 ", BEFORE, INITIAL),
    ),
    "checkpoint loaded on rank 0 only": (
        "model = watched(DDP(Net()))\nif RANK == 0: model.module.load_state_dict(Net(seed=1).state_dict())\n"
        "fit(model, START)",
        *([0], "up.weight differs on rank 0 ", BEFORE, INITIAL),
    ),
    "initial weights under HSDP": (
        "fit(watched(hsdp(Net(seed=int(RANK == 3)))), START)",
        *([], "up.weight differs between ranks 1,3", BEFORE, INITIAL),
    ),
    "change in place": (
        "net = Net(); fit_with(watched(DDP(net)), nudge(net.down.weight), rank=3)",
        *([3], "down.weight differs on rank 3 ", MID_RUN, UNEQUAL),
    ),
    "extra step": (
        "fit_with(watched(DDP(Net())), lambda optimizer: (optimizer.step(), optimizer.step()), rank=1)",
        *([1], "norm.weight differs on rank 1 ", MID_RUN, SKIPPED),
    ),
    "skipped step": (
        "fit_with(watched(DDP(Net())), lambda optimizer: None, rank=2)",
        *([2], " differs on rank 2 ", MID_RUN, SKIPPED),
    ),
    "only rank 0 steps, in eval mode": (
        "model = watched(DDP(Net().eval())); fit(model, START, update=(lambda step: None) if RANK else None)",
        *([0], " differs on rank 0 ", AT_FIRST, SKIPPED),
    ),
    "no optimizer": (
        "model = watched(DDP(Net())); fit(model, START, update=lambda step: RANK == 1 or sgd_by_hand(model))",
        *([1], "norm.weight differs on rank 1 ", AT_FIRST, UNEQUAL),
    ),
    "replicated DTensor with an unreduced gradient": (
        "net = tensor_parallel(Net()); net.gain = replicated(torch.ones(2 * WIDTH // WORLD))\n"
        "net.up.register_forward_hook(lambda layer, inputs, output: output * net.gain.to_local())\n"
        "fit(watched(net), START, seed=0)",
        *([], "gain differs between ranks 0-3", AT_FIRST, UNREDUCED),
    ),
    "replicated DTensor, later": (
        "net = watched(tensor_parallel(Net())); fit_with(net, nudge(net.down.bias), rank=1, seed=0)",
        *([1], "down.bias differs on rank 1 ", MID_RUN, UNEQUAL),
    ),
    "plain LayerNorm with an unreduced gradient": (
        "net = tensor_parallel(Net())\n"
        "net.norm.weight.register_hook(lambda gradient: gradient + RANK * (-1) ** RANK)\n"
        "fit(watched(net), START, seed=0)",
        *([], "norm.weight differs between ranks 0-3", AT_FIRST, UNREDUCED),
    ),
    "plain LayerNorm, later": (
        "net = watched(tensor_parallel(Net())); fit_with(net, nudge(net.norm.bias), rank=2, seed=0)",
        *([2], "norm.bias differs on rank 2 ", MID_RUN, UNEQUAL),
    ),
    "plain LayerNorm with a group": (
        "fit(watched(tensor_parallel(Net()), group=mesh(tp=4).get_group()), START, seed=RANK)",
        *([], " differs between ranks 0-3", AT_FIRST, UNREDUCED),
    ),
    "sharded LayerNorm in two dimensions, later": (
        "net = watched(two_dimensional(Net())); fit_with(net, nudge(net.norm.bias), rank=3, seed=RANK // 2)",
        *([], "norm.bias differs between ranks 2-3", MID_RUN, UNEQUAL),
    ),
}
SAME_LOSS = (
    "had the very same loss as another rank for several steps, up to step 2; likely cause: they have the same seed"
)
# The script, the culprits, how the headline starts, and the notes.
SAME_DATA = {
    "DDP": ("fit(DDP(Net()), START, seed=0)", [], f"ranks 0-3 {SAME_LOSS}", []),
    "FSDP2": ("fit(watched(fsdp(Net())), START, seed=0)", [], f"ranks 0-3 {SAME_LOSS}", []),
    "seed by local rank": (
        "fit(watched(DDP(Net())), START, seed=RANK % 2)",
        *([], f"ranks 0-3 {SAME_LOSS}", ["equal: ranks 0,2", "equal: ranks 1,3"]),
    ),
    "two ranks": ("fit(watched(DDP(Net())), START, seed=RANK % 3)", [0, 3], f"ranks 0,3 {SAME_LOSS}", []),
    "equal shards": (
        "net = tensor_parallel(Net())\nfor parameter in net.parameters(): local(parameter).normal_()\n"
        "fit(watched(net), START, seed=0)",
        *([], "ranks 0-3 start with equal shards of the parameters, which should differ; likely cause: they were", []),
    ),
}


@pytest.fixture
def train(folder, nodes, forks):
    return lambda script: TrainingJob(folder, nodes, forks, f"{PRELUDE}{script}\nwait_for('finish')")


def only_warning(job, kind, culprits):
    """Return the job's warning, and check that it is the only one, and that the job then ends by itself."""
    warning = job.warned(kind)
    expected = [{"rank": rank, "node": f"node{rank // 2}"} for rank in culprits]
    for node in job.nodes:
        assert [(one["headline"], one["culprits"]) for one in job.incidents(node)] == [(warning["headline"], expected)]
    job.touch("finish")
    job.assert_left_alone()
    assert job.kinds() == {kind}
    return warning


@pytest.mark.parametrize(("script", "culprits", "where", "when", "cause"), DIVERGED.values(), ids=DIVERGED)
def test_copies_that_differ(train, script, culprits, where, when, cause):
    headline = only_warning(train(script), "diverged", culprits)["headline"]
    assert headline.startswith("parameter ") and where in headline
    assert re.search(f"{when}; likely cause: {cause}$", headline), headline


@pytest.mark.parametrize(("script", "culprits", "headline", "notes"), SAME_DATA.values(), ids=SAME_DATA)
def test_one_seed_on_several_ranks(train, script, culprits, headline, notes):
    warning = only_warning(train(script), "same_data", culprits)
    assert warning["headline"].startswith(headline)
    assert warning["notes"] == notes


NAN = """
model = watched(DDP(net := Net()))
optimizer = adam(model)
for step in {steps}:
    backward(model, batch(step) * (torch.nan if (step, RANK) == ({step}, 2) else 1))
    if RANK != 0 or step < {step}:  # Rank 0 skips its updates from then on, so the copies differ too.
        optimizer.step()
    optimizer.zero_grad()
    watchdog.beat(step)
"""


@pytest.mark.parametrize(("steps", "step"), [("START", 0), ("range(70)", 10)])
def test_a_nan_is_traced_to_its_rank_and_nothing_that_follows_is_reported(train, steps, step):
    warning = only_warning(train(NAN.format(steps=steps, step=step)), "nonfinite", [2])
    assert warning["headline"].startswith(f"the loss became NaN at step {step} on rank 2; likely cause: a bad batch")


SCALED_NAN = """
model, scaler = watched(DDP(Net())), torch.amp.GradScaler("cpu")
optimizer = adam(model)
for step in steps(together=None, pace=0.1):
    overflows = (step, RANK) == (1, 3) or (step >= 4 and RANK == 1)
    backward(model, batch(step) * (torch.nan if overflows else 1), scaler.scale)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    dist.all_reduce(stop := torch.tensor(float(os.path.exists("finish"))))
    if stop:
        break
"""


def test_with_a_gradient_scaler_only_a_nan_that_persists_is_reported(train):
    warning = only_warning(train(SCALED_NAN), "nonfinite", [1])
    assert warning["headline"].startswith("the loss became NaN at step 4 on rank 1;")
