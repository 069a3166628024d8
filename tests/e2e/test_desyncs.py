"""Ranks fall out of step. A provable deadlock is ended at `deadlock`, however long `stall` is."""

import pytest
from harness.jobs import SHORT

PATIENT = SHORT | {"stall": 600, "uneven": 600}


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_with_one_batch_fewer_under_ddp_with_batch_norm(gloo, ends, size):
    body = """
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        for step in steps(12 if LAST else 13, together=None):
            model(torch.randn(8, 4)).sum().backward()
        mark("fault")
        dist.barrier()
    """
    _, report = ends(gloo, body, "desync", [size - 1], size=size, timeouts=PATIENT)
    assert "called barrier in " in report
    assert "train.py:8" in report
    assert "called broadcast" in report
    assert "train.py:6" in report


@pytest.mark.parametrize(("size", "culprits"), [(4, [3]), (2, [])])
def test_broadcast_against_all_reduce_blames_the_minority_and_nobody_in_a_tie(gloo, ends, size, culprits):
    body = """
        def share_the_loss():
            dist.broadcast(torch.ones(4), 0)
        train(share_the_loss)
    """
    _, report = ends(gloo, body, "desync", culprits, size=size, timeouts=PATIENT)
    assert "in share_the_loss" in report
    assert "in sync" in report


@pytest.mark.parametrize(("size", "culprits"), [(4, [3]), (2, [])])
def test_two_groups_in_opposite_order_are_a_cycle(gloo, ends, size, culprits):
    body = """
        first, second = dist.new_group(), dist.new_group()
        for step in steps(together=None):
            for group in (second, first) if faulty(step) else (first, second):
                sync(group)
    """
    _, report = ends(gloo, body, "desync", culprits, size=size, timeouts=PATIENT)
    assert report.count("the cycle:") == 2
    assert "of group 1" in report
    assert "of group 2" in report


def test_a_rank_that_raises_and_blocks_in_a_finally_is_named_with_its_exception(gloo, ends):
    body = """
        try:
            train(lambda: 1 / 0)
        finally:
            dist.barrier()
    """
    _, report = ends(gloo, body, "desync", [1], size=2, timeouts=PATIENT)
    assert "ZeroDivisionError: division by zero" in report


def test_a_rank_that_stops_beating_while_the_rest_run_on(plain, ends):
    job, report = ends(plain, "sync(); train(sleep_for_ever, together=None)", "desync", [3])
    assert "stopped beating at step 11" in report
    assert " is at step " in report
    assert "MESHDOG_TIMEOUT_UNEVEN" in report
    assert job.ended_at - float(job.read("fault")) > SHORT["uneven"]


def test_steps_that_stay_too_far_apart_end_a_job_that_asks_for_it(plain, ends):
    body = """
        sync()
        mark("fault")
        for step in steps(together=None, pace=0.3 if LAST else 0.03):
            pass
    """
    _, report = ends(plain, body, "desync", [3], env={"MESHDOG_MAX_STEP_SKEW": 20})
    assert "more than 20 apart" in report


def test_a_group_that_only_its_members_create(gloo, ends):
    body = """
        warm_up()
        if RANK < 3:
            dist.new_group([0, 1, 2])
        mark("fault")
        everybody = dist.new_group([0, 1, 2, 3])
        warm_up(10**9, together=lambda: sync(everybody))
    """
    _, report = ends(gloo, body, "desync", [3], timeouts=PATIENT)
    assert "Every rank must call new_group()" in report
    assert "network" not in report


def test_a_rank_that_skips_a_group_of_others_is_out_of_step_in_its_next_one(gloo):
    body = """
        warm_up()
        if not LAST:
            dist.new_group([0, 1])
        dist.new_group([2, 3])
        warm_up(10**9)
    """
    assert "Every rank must call new_group()" in gloo(body, timeouts=PATIENT).assert_ended("desync", [3])


def test_a_rank_that_leaves_parameters_unused_is_told_of_ddps_flag(gloo):
    body = """
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.always, self.mostly = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            def forward(self, batch, skip):
                return self.always(batch if skip else self.mostly(batch))
        model = torch.nn.parallel.DistributedDataParallel(Model())
        for step in steps(together=lambda: dist.broadcast(torch.ones(1), 0)):
            model(torch.ones(4), faulty(step)).sum().backward()
    """
    assert "find_unused_parameters=True" in gloo(body, timeouts=PATIENT).assert_ended("desync", [3])
