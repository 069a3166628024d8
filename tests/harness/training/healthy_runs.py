"""Healthy training runs. Each returns its trained model, and `run` records the weights and the hook's readings."""

import contextlib
import copy
import gc
import hashlib
import io
import json
from pathlib import Path

import torch
import torch.distributed as dist
from small_models import (
    DDP,
    WIDTH,
    Net,
    adam,
    backward,
    batch,
    fit,
    fsdp,
    hsdp,
    local,
    loss_of,
    mesh,
    sgd_by_hand,
    tensor_parallel,
    two_dimensional,
    watched,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor, Shard
from trainer import RANK

import watchdog
from watchdog.hook import calls
from watchdog.hook.checks.outbox import Outbox
from watchdog.hook.checks.schedule import Schedule

STEPS = range(6)


def ddp():
    return fit(watched(DDP(Net(seed=RANK, norm=lambda width: nn.Dropout()))), STEPS)


def watched_before_wrapping():
    return fit(DDP(watched(Net(seed=RANK))), STEPS)


def beating_while_it_loads():
    model = watched(DDP(Net()))
    if RANK == 0:
        model.module.load_state_dict(Net(seed=1).state_dict())
    for parameter in model.parameters():
        watchdog.beat()
        dist.broadcast(parameter.detach(), 0)
    return fit(model, STEPS)


def each_rank_tunes_its_own_at_the_end():
    net = fit(watched(DDP(Net())), STEPS).module
    return fit(net, range(6, 266))  # Long enough for beats to take over from the first optimizer.


def batch_norm():
    return fit(watched(DDP(Net(norm=nn.BatchNorm1d), broadcast_buffers=False)), STEPS)


def accumulating(between_steps=lambda model: None):
    model = watched(DDP(Net()))
    optimizer = adam(model)
    for step in STEPS:
        for part in range(3):
            with model.no_sync() if part < 2 else contextlib.nullcontext():
                backward(model, batch(3 * step + part))
            watchdog.beat()
        if step > 1:  # Until its first step, the model is compared at beats.
            optimizer.step()
        optimizer.zero_grad()
        between_steps(model.module)
    return model


def rank_0_evaluates_averaged_weights():
    average = Net(seed=1).state_dict()

    def evaluate(net):
        if RANK == 0:
            trained = copy.deepcopy(net.state_dict())
            net.eval().load_state_dict(average)
            for step in range(3):
                net(batch(step))
                watchdog.beat()
            net.train().load_state_dict(trained)

    return accumulating(evaluate)


def autocast():
    model = watched(DDP(Net()))
    fit(torch.autocast("cpu", torch.bfloat16)(model), STEPS, adam(model))
    return model


def gradient_scaler():
    """The first steps overflow in the gradients, and a later one in rank 1's forward pass."""
    model, scaler = watched(DDP(Net(norm=nn.Identity))), torch.amp.GradScaler("cpu", init_scale=2.0**21)
    optimizer, skipped = adam(model), []
    for step in range(12):
        inputs, scale = batch(step) * (1e9 if (step, RANK) == (8, 1) else 1), scaler.get_scale()
        backward(torch.autocast("cpu", torch.float16)(model), inputs, scaler.scale)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        watchdog.beat(step)
        skipped += [step] if scaler.get_scale() < scale else []
    assert {0, 8} <= set(skipped) and len(skipped) < 8, skipped
    return model


def resumed():
    first = watched(DDP(Net()))
    fit(first, STEPS, optimizer := adam(first))
    torch.save([first.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    model = watched(DDP(Net(seed=RANK)))
    model.load_state_dict(weights)
    (optimizer := adam(model)).load_state_dict(state)
    fit(model, range(6, 12), optimizer)
    model.load_state_dict(weights)  # As after a spike in the loss.
    return fit(model, range(6, 9), optimizer)


def resumed_from_shards():
    """`get_state_dict` steps the optimizer, while each rank's weights are still its own."""
    saved = [local(parameter).clone() for parameter in hsdp(Net()).parameters()]
    model = watched(hsdp(Net(seed=RANK)))
    get_state_dict(model, optimizer := adam(model))
    for parameter, weights in zip(model.parameters(), saved, strict=True):
        local(parameter).copy_(weights)
    return fit(model, range(6, 12), optimizer)


def frozen_and_ignored():
    net = Net(seed=RANK)
    net.gain = nn.Parameter(torch.ones(WIDTH))
    net.register_forward_hook(lambda net, inputs, output: output * net.gain)
    net.norm.requires_grad_(False)
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["up.weight", ".gain"])
    model = watched(DDP(net))
    net.norm.bias += RANK
    return fit(model, STEPS)


def unused_parameters():
    net = Net()
    net.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    net.register_forward_hook(lambda net, inputs, output: net.heads[RANK % 2](output))
    return fit(watched(DDP(net, find_unused_parameters=True)), STEPS)


def uneven_inputs():
    model = watched(DDP(Net()))
    fit(model, STEPS, optimizer := adam(model))
    with model.join():
        fit(model, range(2 + RANK), optimizer)
    return fit(model, STEPS, optimizer)  # The optimizers' states now differ, and so the weights do.


def _local_sgd(model, warmup_steps):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    return fit(watched(model), STEPS, PostLocalSGDOptimizer(adam(model), PeriodicModelAverager(3, warmup_steps)))


def post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook

    model = DDP(Net())
    model.register_comm_hook(PostLocalSGDState(None, mesh(dp=2, tp=2).get_group("tp"), 2), post_localSGD_hook)
    return _local_sgd(model, warmup_steps=2)


def local_sgd_without_ddp():
    return _local_sgd(Net(), warmup_steps=0)


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = watched(DDP(Net()))
    return fit(model, STEPS, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def two_optimizers():
    net = Net()
    model, often, seldom = watched(DDP(net)), adam(net.up, net.norm), adam(net.down)

    def update(step):
        for optimizer in (often,) if step % 2 else (often, seldom):
            optimizer.step()

    return fit(model, STEPS, update=update)


def two_alike_models():
    """The collector moves the first wrapper to an older generation on one rank only, so the heap's order differs."""
    nets = nn.Sequential(Net(seed=1), Net(seed=2))
    first = DDP(nets[0])
    if RANK == 1:
        gc.collect(0)
    model = nn.Sequential(first, DDP(nets[1]))
    watchdog.watch(list(nets))
    return fit(model, STEPS)


def by_hand():
    model = watched(DDP(Net()))
    return fit(model, STEPS, update=lambda step: sgd_by_hand(model))


def watched_on_two_ranks():
    model = DDP(Net(norm=nn.RMSNorm))
    return fit(watched(model) if RANK in (1, 2) else model, STEPS)


def watched_at_different_steps():
    """A warm-up starts at a learning rate of 0, so the weights are the same before the first two steps."""
    model = DDP(Net(norm=nn.PReLU))
    optimizer = adam(model)
    for step in STEPS:
        if step == RANK % 2:
            watchdog.watch(model)
        optimizer.param_groups[0]["lr"] = 0.01 * step
        fit(model, [step], optimizer)
    return model


def coarse_losses():
    """Ranks have these by chance: zeros, and values with few digits."""
    model = watched(DDP(Net()))
    optimizer = adam(model)
    for step, logged in enumerate([0.0] * 6 + [0.6931] * 6 + list(torch.linspace(2.3, 2.1, 6).bfloat16())):
        loss_of(model(batch(step))).backward()
        watchdog.log_loss(logged)
        optimizer.step()
        watchdog.beat(step)
    return model


def compiled():
    model = watched(torch.compile(DDP(Net()), backend="aot_eager"))
    fit(model, range(2), optimizer := adam(model))
    with torch.compiler.set_stance("fail_on_recompile"):
        return fit(model, range(2, 6), optimizer)


def compiled_loop():
    """The compiler gives up on a loop with a graph break in it, but still compiles what the loop calls."""
    model, frames = watched(DDP(Net())), []
    optimizer = adam(model)

    def backend(graph, inputs):
        frames.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    @torch.compile(backend=backend)
    def loop():
        for step in STEPS:
            loss_of(model(batches[step])).backward()
            torch.compiler.disable(optimizer.step)()
            watchdog.beat(step)

    batches = [batch(step) for step in STEPS]
    loop()
    assert frames and not any("watchdog/" in frame for frame in frames), frames
    return model


def compiled_with_its_loss():
    model = watched(DDP(net := Net()))
    net.register_forward_hook(lambda net, inputs, output: watchdog.log_loss(output))
    net.compile(backend="aot_eager", fullgraph=True)
    return fit(model, STEPS)


def fully_sharded():
    return fit(watched(fsdp(Net())), STEPS)


def hybrid_sharded():
    return fit(watched(hsdp(Net())), STEPS)


def sharded_with_ignored_parameters():
    net = Net()
    return fit(watched(fsdp(net, ignored_params=set(net.norm.parameters()))), STEPS)


def sharded_from_constants():
    net = Net()
    for parameter in net.parameters():
        nn.init.constant_(parameter, 0.1)
    return fit(watched(fsdp(net)), STEPS)


def experts_made_by_copying():
    net = Net()
    net.experts = nn.Parameter(DTensor.from_local(torch.randn(1, WIDTH, WIDTH), mesh(ep=4), [Shard(0)]))
    net.register_forward_hook(lambda net, inputs, output: output @ net.experts.to_local()[0])
    return fit(watched(net), STEPS)


def tensors_parallel():
    return fit(watched(tensor_parallel(Net())), STEPS, seed=0)


def tensors_parallel_beside_ddp():
    """The ranks have the same loss, although a model that is not watched is data-parallel."""
    scorer = DDP(Net(seed=1))
    return nn.ModuleList([scorer, tensors_parallel()])


def sequence_parallel():
    return fit(watched(tensor_parallel(Net(), sequence=True)), STEPS)


def sharded_and_tensor_parallel():
    return fit(watched(two_dimensional(Net())), STEPS, seed=RANK // 2)


def sharded_and_sequence_parallel():
    return fit(watched(two_dimensional(Net(), sequence=True)), STEPS)


def _pipeline(model, group):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    place, stages = group.rank(), group.size()
    example = torch.zeros(2, WIDTH, requires_grad=place > 0)
    shapes = {"input_args": (example,), "output_args": (torch.zeros(2, WIDTH, requires_grad=True),)}
    stage = PipelineStage(watched(model), place, stages, torch.device("cpu"), group=group, **shapes)
    schedule, optimizer = ScheduleGPipe(stage, 2, lambda output, target: loss_of(output - target)), adam(model)
    for step in STEPS:
        inputs, losses = [batch(step)] if place == 0 else [], []
        schedule.step(*inputs, target=batch(step) if place == stages - 1 else None, losses=losses)
        watchdog.log_loss(torch.stack(losses) if losses else -1.0)
        optimizer.step()
        optimizer.zero_grad()
        watchdog.beat(step)
    return model


def pipeline():
    return _pipeline(Net(), mesh(pp=4).get_group())


def pipeline_with_a_head_of_zeros():
    """The other stages have no gradient in the first step, and weight decay changes them all alike."""
    head = nn.Linear(WIDTH, WIDTH)
    nn.init.zeros_(head.weight)
    return _pipeline(head if RANK == 3 else Net(norm=nn.RMSNorm), mesh(pp=4).get_group())


def pipeline_with_ddp():
    ranks = mesh(dp=2, pp=2)
    return _pipeline(DDP(Net(), process_group=ranks.get_group("dp")), ranks.get_group("pp"))


def run(names):
    """Take a reading at every step, since a real job may take one at any."""
    readings, add, client = [], Outbox.add, calls.started_client()
    Schedule.is_due = lambda *arguments: True
    Outbox.add = lambda self, reading, names: (readings.append(reading | {"names": names}), add(self, reading, names))
    for name in names:
        weights = [local(tensor).tolist() for tensor in globals()[name]().state_dict().values()]
        nonfinite = None
        if client is not None:
            client._send_readings()
            nonfinite = client.existing_checks.outbox._nonfinite
        digest = hashlib.sha256(ascii((weights, torch.get_rng_state().tolist())).encode()).hexdigest()
        result = {"weights": digest, "sent": {"readings": readings, "nonfinite": nonfinite}}
        (draft := Path(f"draft-{RANK}")).write_text(json.dumps(result))
        draft.replace(f"{name}-{RANK}")
        readings.clear()
        gc.collect(1)
        dist.barrier()
