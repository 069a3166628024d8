"""Which models `watch` compares, however and whenever they are wrapped, and that it keeps none alive."""

import pytest

START = """
    import gc, weakref
    from torch.nn.parallel import DistributedDataParallel as DDP

    def linear():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 4)

    def train(models, count, bypass=()):
        torch.manual_seed(RANK)
        optimizer = torch.optim.SGD([weight for model in models for weight in model.parameters()], lr=0.01)
        for step in range(count):
            optimizer.zero_grad()
            sum((model.module if model in bypass else model)(torch.randn(4)).sum() for model in models).backward()
            optimizer.step()
            sync()
            watchdog.beat(step)

    gc.disable()
"""
WAYS = {
    "module before wrapping": "watchdog.watch(module := linear()); model = DDP(module)",
    "module after wrapping": "watchdog.watch((model := DDP(linear())).module)",
    "compiled wrapper": "watchdog.watch(torch.compile(model := DDP(linear()), backend='eager'))",
}


def only_incident(job, node):
    job.wait(lambda: node.incidents(job) or job.running() != job.processes, "a warning")
    assert len(node.incidents(job)) == 1, job.log()
    return node.incidents(job)[0]


@pytest.mark.parametrize("way", WAYS)
def test_a_deleted_model_is_freed_at_once_and_the_next_one_is_compared(gloo, nodes, way):
    body = f"""{START}
    {WAYS[way]}
    train([model], 3)
    references = [weakref.ref(part) for part in (model, model.module, model.module.weight)]
    model = module = None
    if "compile" in {WAYS[way]!r}:  # Its wrapper refers to itself.
        gc.collect()
    assert [reference() for reference in references] == [None] * 3
    {WAYS[way]}
    train([model], 10**9, bypass=[model])
    """
    assert "no gradients are being exchanged" in only_incident(gloo(body, size=2, timeouts={}), nodes[0])["summary"]


def test_alike_models_are_told_apart_and_idle_wrappers_do_not_decide_whose_losses_differ(gloo, nodes):
    body = f"""{START}
    from watchdog.hook.checks import models

    search = models.instances_of
    models.instances_of = lambda cls: sorted(search(cls), key=lambda ddp: ddp.number, reverse=RANK == 1)
    towers = [DDP(linear()), DDP(torch.nn.Linear(4, 4))]
    towers[0].number, towers[1].number = 0, 1
    watchdog.watch([tower.module for tower in towers])
    train(towers, 5)

    watchdog.watch(own := linear())  # As under tensor parallelism, its ranks rightly have the same loss.
    optimizer = torch.optim.SGD(own.parameters(), lr=0.01)
    for step in range(20):
        optimizer.step()
    for step in range(8):
        watchdog.log_loss(1 / (3 + step))

    watchdog.watch(last := DDP(torch.nn.Sequential(linear())))
    train([last], 10**9, bypass=[last])
    """
    assert "parameter 0.weight differs" in only_incident(gloo(body, size=2, timeouts={}), nodes[0])["summary"]
