"""Jobs on torch's NCCL process group that pause for over three times `stall`, and must be left alone."""

import pytest

UNEVEN_GATHER = "dist.all_gather([vector(size + 1) for size in range(4)], vector(RANK + 1))"
RECORDER_OFF = {"TORCH_FR_BUFFER_SIZE": 0, "TORCH_NCCL_TRACE_BUFFER_SIZE": 0}
END = "torch.cuda.synchronize(); dist.destroy_process_group()"


def pause(step, rank=0, action="compute(LONG)", before=""):
    return f"""
        {before}
        train_step = {step}
        for step in steps(16, together=train_step, pace=0):
            if faulty(step, rank={rank}):
                {action}
        {END}
    """


@pytest.mark.parametrize(
    "env", [{}, {"TORCH_NCCL_BLOCKING_WAIT": 1}, RECORDER_OFF], ids=["plain", "blocking-wait", "recorder-off"]
)
def test_rank_0_evaluates_alone(nccl, env):
    nccl(pause("ddp_step()"), env=env).assert_left_alone()


def test_a_pipeline_stage_saves_in_a_phase(nccl):
    save = 'watchdog.phase("checkpoint", timeout=60)(compute)(LONG)'
    nccl(pause("batch_step", action=save, before="reduce_step()")).assert_left_alone()


@pytest.mark.parametrize("step", ["batch_step", "send_step"])
def test_a_pipeline_stage_is_in_one_long_native_call(nccl, step):
    nccl(pause(step, 1, "compute_natively(LONG)", before="reduce_step()")).assert_left_alone()


@pytest.mark.parametrize("action", ["compute(LONG)", "compute_natively(LONG)"])
def test_rank_0_evaluates_after_an_uneven_gather(nccl, action):
    nccl(pause("reduce_step", action=action, before=UNEVEN_GATHER)).assert_left_alone()


def test_rank_0_saves_while_the_others_wait_on_the_cpu_backend(nccl):
    body = f"""
        dist.all_reduce(torch.zeros(1))
        for _ in range(210):  # The ring wraps.
            dist.all_reduce(vector(1))
        warm_up(together=reduce_step)
        if RANK == 0:
            compute(LONG)
        dist.all_reduce(torch.zeros(1))
        {END}
    """
    nccl(body, env={"TEST_BACKEND": "cpu:gloo,cuda:nccl", "TORCH_FR_BUFFER_SIZE": 200}).assert_left_alone()


@pytest.mark.parametrize(("step", "rank"), [("fsdp_2d_step()", 3), ("pipeline_dp_step()", 2)])
def test_one_rank_of_a_device_mesh_computes(nccl, step, rank):
    nccl(pause(step, rank)).assert_left_alone()


def test_one_rank_computes_in_a_loop_that_never_synchronises(nccl):
    body = f"""
        tensor = vector()
        for step in steps(1500, together=lambda: dist.all_reduce(tensor), pace=0):
            if faulty(step):
                compute(LONG)
        {END}
    """
    nccl(body).assert_left_alone()


@pytest.mark.parametrize("work", ["compute", "compute_natively"])
def test_rank_0_works_with_a_collective_that_the_others_have_yet_to_issue(nccl, work):
    body = f"""
        other = dist.new_group()
        warm_up(together=lambda: (reduce_step(), reduce_step(other)))
        if RANK == 0:
            early = dist.all_reduce(vector(), group=other, async_op=True)
            {work}(LONG)
        reduce_step()
        early.wait() if RANK == 0 else dist.all_reduce(vector(), group=other)
        {END}
    """
    nccl(body).assert_left_alone()


def test_a_librarys_own_thread_works_beside_an_open_receive(nccl):
    body = f"""
        side = dist.new_group(backend="gloo")
        warm_up(together=send_step)
        if LAST:
            receiving = dist.irecv(vector(), 0)
            libc, lock, thread = ctypes.CDLL(None), ctypes.byref(ctypes.c_int()), ctypes.c_ulong()
            libc.pthread_spin_init(lock, 0)
            libc.pthread_spin_lock(lock)
            threading.Timer(LONG, libc.pthread_spin_unlock, [lock]).start()
            libc.pthread_create(ctypes.byref(thread), None, libc.pthread_spin_lock, lock)
            libc.pthread_join(thread, None)
        dist.barrier(side)
        receiving.wait() if LAST else dist.send(vector(), 1)
        {END}
    """
    nccl(body, size=2).assert_left_alone()


def test_rank_0_waits_for_its_own_gpu(nccl):
    nccl(pause("batch_step", action="gpu_work(LONG); torch.cuda.synchronize()")).assert_left_alone()


def test_every_gpu_works_long_with_a_collective_queued_behind(nccl):
    body = f"""
        warm_up(together=reduce_step)
        gpu_work(LONG)
        warm_up(2, together=reduce_step)
        {END}
    """
    nccl(body, env={"TORCH_NCCL_ENABLE_TIMING": 1, "TORCH_DIST_USE_NCCL2": 0}).assert_left_alone()
