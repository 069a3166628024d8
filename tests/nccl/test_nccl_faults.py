"""Broken jobs on torch's NCCL process group: each is ended, and the cause is named."""

import pytest
from harness.cuda_jobs import TIMEOUTS

RECORDER_OFF = {"TORCH_FR_BUFFER_SIZE": 0, "TORCH_NCCL_TRACE_BUFFER_SIZE": 0}
BLOCKING_WAIT = {"TORCH_NCCL_BLOCKING_WAIT": 1}
TIMING = {"TORCH_NCCL_ENABLE_TIMING": 1}
PATIENT = TIMEOUTS | {"stall": 600}


def fault(step, rank=3, action="sleep_for_ever()", before=""):
    return f"""
        {before}
        train_step = {step}
        for step in steps(together=train_step, pace=0):
            if faulty(step, rank={rank}):
                {action}
    """


def assert_is_the_users_bug(job, report):
    assert "network" not in report
    assert job.nodes[0].verdicts(job)[0]["severity"] == "info"


@pytest.mark.parametrize("env", [{}, RECORDER_OFF, BLOCKING_WAIT], ids=["plain", "recorder-off", "blocking-wait"])
def test_a_hung_loader_is_named_while_the_others_spin(nccl, ends, env):
    job, report = ends(nccl, fault("ddp_step()"), "hang", [3], env=env)
    assert "rank 3 is idle in trainer.py" in report
    assert "ranks 0-2 have waited" in report
    assert job.verdict("hang", [3])["sure"]
    notices = [line for line in job.log().splitlines() if "collectives cannot be read" in line]
    assert [any(name in line for name in env) for line in notices] == [True] * bool(env)


def test_with_two_ranks_and_no_recorder_the_spinning_waiter_is_not_blamed(nccl):
    nccl(fault("reduce_step", rank=1), size=2, env=RECORDER_OFF).assert_ended("hang", [1])


def test_with_no_recorder_a_stopped_rank_is_named(nccl):
    body = fault("reduce_step", action="os.kill(os.getpid(), signal.SIGSTOP)")
    assert "rank 3 is stopped" in nccl(body, env=RECORDER_OFF).assert_ended("hang", [3])


def test_a_wrong_collective_is_a_desync(nccl, ends):
    body = fault("reduce_step", 1, "dist.broadcast(vector(1), 0)")
    job, report = ends(nccl, body, "desync", [1], timeouts=PATIENT)
    assert "all_reduce against broadcast" in report
    assert_is_the_users_bug(job, report)


@pytest.mark.parametrize(("step", "before"), [("send_step", ""), ("batch_step", "reduce_step()")])
def test_a_hung_pipeline_stage_is_named(nccl, ends, step, before):
    _, report = ends(nccl, fault(step, 2, before=before), "hang", [2])
    assert "in send to rank 2" in report
    assert "in recv from rank 2" in report


def test_a_hang_after_an_uneven_gather_is_blamed(nccl, ends):
    gather = "dist.all_gather([vector(size + 1) for size in range(4)], vector(RANK + 1))"
    _, report = ends(nccl, fault("reduce_step", before=gather), "hang", [3])
    assert "in all_reduce #14" in report


def test_a_gather_of_another_size_is_a_desync_with_both_sizes(nccl, ends):
    gather = "gather = lambda size=64: (dist.all_gather([vector(size) for _ in range(4)], vector(size)), reduce_step())"
    job, report = ends(nccl, fault("gather", 3, "gather(57)", before=gather), "desync", [3], timeouts=PATIENT)
    assert "rank 3 called all_gather on 57 elements" in report
    assert "ranks 0-2 called all_gather on 64 elements" in report
    assert "pad them" in report
    assert_is_the_users_bug(job, report)


@pytest.mark.parametrize(
    ("call", "odd", "advice"),
    [
        ("dist.scatter(tensor, [tensor] * 4 if RANK == 0 else None)", "vector(3)", "pad them"),
        ("dist.gather(tensor, [tensor.clone() for _ in range(4)] if RANK == 0 else None)", "vector(3)", "pad them"),
        ("dist.all_gather([tensor.clone() for _ in range(4)], tensor)", "vector().long()", "Cast"),
    ],
    ids=["scatter", "gather", "type"],
)
def test_sizes_and_types_that_must_agree(stand_in, call, odd, advice):
    body = f"""
        for step in steps(together=reduce_step, pace=0):
            tensor = {odd} if faulty(step) else vector()
            {call}
    """
    job = stand_in(body, timeouts=PATIENT)
    assert advice in job.assert_ended("desync", [3])


def test_a_kernel_that_never_ends_is_laid_to_its_gpu(nccl, ends):
    # torch 2.15's own backend does not record when a collective starts.
    env = TIMING | {"TORCH_DIST_USE_NCCL2": 0}
    job, report = ends(nccl, fault("ddp_step()", 1, "gpu_work(600)"), "hang", [1], env=env)
    assert "the GPU of rank 1 (node0" in report
    assert "has not started all_reduce" in report
    assert_is_the_users_bug(job, report)


def test_without_timing_that_kernel_blames_nobody_and_the_advice_says_how_to_find_it(nccl):
    job = nccl(fault("ddp_step()", 1, "gpu_work(600)"))
    report = job.assert_ended("hang", [])
    assert "TORCH_NCCL_ENABLE_TIMING=1" in report
    assert_is_the_users_bug(job, report)


@pytest.mark.parametrize(
    ("step", "culprit", "group"),
    [("fsdp_2d_step()", 3, "tp"), ("fsdp_2d_step(hybrid=True)", 1, "tp"), ("pipeline_dp_step()", 2, "dp")],
)
def test_a_hang_on_a_device_mesh_is_named_and_so_are_the_meshs_dimensions(nccl, ends, step, culprit, group):
    _, report = ends(nccl, fault(step, culprit), "hang", [culprit])
    assert f"of group {group}" in report


@pytest.mark.parametrize("env", [{}, RECORDER_OFF, {"TORCH_FR_BUFFER_SIZE": 50}], ids=["plain", "off", "short-ring"])
def test_a_hang_in_a_loop_that_never_synchronises_is_named(nccl, ends, env):
    step = "lambda tensor=vector(): (gpu_work(0.002), dist.all_reduce(tensor))"
    ends(nccl, fault(step), "hang", [3], env=env)


def test_a_sleeping_rank_is_named_although_its_open_receive_makes_nccl_spin(nccl, ends):
    action = "receiving = dist.irecv(vector(), 2, group=pipe); sleep_for_ever()"
    before = (
        "pipe = dist.new_group(); RANK == 2 and dist.send(vector(), 3, pipe); LAST and dist.recv(vector(), 2, pipe)"
    )
    _, report = ends(nccl, fault("reduce_step", 3, action, before), "hang", [3])
    assert "rank 3 is idle" in report


def test_a_waiter_that_holds_the_gil_is_not_taken_for_the_culprit(nccl):
    body = """
        for step in steps(together=reduce_step, pace=0):
            if faulty(step):
                sleep_for_ever()
            if (step, RANK) == (FAULT_STEP, 0):
                dist.all_reduce(vector(1))
                time.sleep(0.5)
                ctypes.PyDLL(None).cudaDeviceSynchronize()
    """
    nccl(body).assert_ended("hang", [3])


def test_ranks_that_use_two_groups_in_opposite_order_are_not_sent_to_the_network(nccl):
    body = """
        first, second = dist.new_group(), dist.new_group()
        for step in steps(together=None):
            for group in (second, first) if faulty(step) else (first, second):
                reduce_step(group)
    """
    job = nccl(body)
    report = job.assert_ended("hang", [])
    assert "in the same order" in report
    assert_is_the_users_bug(job, report)


def test_a_group_that_only_its_members_create_is_a_desync(nccl):
    body = """
        warm_up(together=reduce_step)
        if RANK < 3:
            dist.new_group([0, 1, 2])
        everybody = dist.new_group([0, 1, 2, 3])
        warm_up(together=lambda: reduce_step(everybody))
    """
    job = nccl(body, timeouts=PATIENT)
    report = job.assert_ended("desync", [3])
    assert "Every rank must call new_group()" in report
    assert_is_the_users_bug(job, report)


def test_a_rank_that_runs_out_of_batches_under_ddp_is_told_of_join(nccl):
    body = """
        warm_up(12 if LAST else 13, together=ddp_step())
        dist.barrier()
        torch.cuda.synchronize()
    """
    report = nccl(body, size=2, timeouts=PATIENT).assert_ended("desync", [1])
    assert "in the backward pass" in report
    assert "join()" in report


@pytest.mark.parametrize("then", ["reduce_step()", "dist.all_reduce(vector(1)); sleep_for_ever()"])
def test_a_ranks_own_cuda_error_is_its_crash_although_another_rank_is_behind(nccl, then):
    body = f"""
        for step in steps(together=reduce_step, pace=0):
            if (step, RANK) == (FAULT_STEP, 0):
                compute(600)
            if faulty(step):
                gpu_work(2.5)
                illegal_access()
                {then}
    """
    report = nccl(body, timeouts=PATIENT).assert_ended("crash", [3])
    assert "network" not in report


def test_a_waiter_that_torch_aborts_at_its_timeout_passes_the_blame_on(nccl):
    body = """
        import datetime
        impatient = dist.new_group()
        warm_up(together=lambda: reduce_step(impatient))
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=6), impatient)
        train(lambda: compute(600), together=lambda: reduce_step(impatient))
    """
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 10, "TORCH_NCCL_DUMP_ON_TIMEOUT": 0}
    assert "in compute" in nccl(body, env=env).assert_ended("hang", [3])
