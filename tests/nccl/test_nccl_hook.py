"""What the hook and NVML add on NCCL, and what the hook must not do there."""

import re

import pytest
from harness.hardware import take_gpus

HOOKS_CALLS = "cuda_calls(hooks_thread())"


def test_the_hook_calls_cuda_only_once_a_rank_has_stood_still(stand_in):
    body = f"""
        warm_up(60, together=ddp_step())
        assert {HOOKS_CALLS} == 0
        def mark_the_first_call():
            while not {HOOKS_CALLS}:
                time.sleep(0.05)
            mark("called")
        threading.Thread(target=mark_the_first_call, daemon=True).start()
        with watchdog.phase("pause", timeout=20):
            if RANK == 0:
                while not os.path.exists("called"):  # It takes a roll call, which comes only now and then.
                    compute(0.1)
                compute(1)
            reduce_step()
        print("calls", RANK, {HOOKS_CALLS} > 0)
    """
    # The waiting rank's hook does call CUDA, which proves that calls are counted. On torch 2.15's new backend it
    # would not, so use the legacy one.
    job = stand_in(body, size=2, env={"TORCH_DIST_USE_NCCL2": 0}, timeouts={"stall": 4})
    job.assert_left_alone()
    assert "calls 0 False" in job.log()
    assert "calls 1 True" in job.log()


def test_a_large_recorder_is_dumped_for_a_mismatch_but_not_while_ranks_wait_for_an_evaluation(stand_in):
    body = f"""
        for _ in range(400):
            sync()
        warm_up()
        if RANK == 0:
            mark("evaluating")
            wait_for("seen")
        sync()
        print("calls", RANK, {HOOKS_CALLS}, flush=True)
        dist.broadcast(vector(), 0) if RANK == 2 else dist.all_reduce(vector())
        torch.cuda.synchronize()
    """
    job = stand_in(body, size=3, env={"TORCH_DIST_USE_NCCL2": 0}, timeouts={"deadlock": 2, "grace": 1})
    job.read("evaluating")
    job.wait(lambda: re.search(r"for [4-9].*waiting for rank 0", job.nodes[1].status(job)["summary"]), "the wait")
    job.touch("seen")
    assert "all_reduce against broadcast" in job.assert_ended("desync", [2])
    assert all(f"calls {rank} 0\n" in job.log() for rank in range(3)), job.log()


@pytest.mark.parametrize("pause", ["compute(2)", "time.sleep(2)"])
def test_a_slow_graph_capture_at_the_third_beat_is_not_broken(nccl, pause):
    body = f"""
        warm_up(3, together=send_step)
        def slowly():
            if torch.__version__ >= "2.8":  # Even without the hook, torch 2.6 fails to capture a send here.
                dist.recv(vector(), 0) if RANK else dist.send(vector(), 1)  # Recorded, and never retired.
            watchdog.beat()
            with watchdog.phase("capture", timeout=60):
                {pause}
        warm_up(3, together=graph_step(while_capturing=slowly))
    """
    nccl(body, size=2).assert_left_alone()


def test_a_graph_capture_is_not_broken_while_the_groups_status_wrongly_shows_pending_work(nccl):
    body = """
        warm_up(together=lambda: (send_step(), reduce_step(), reduce_step()))
        receiving = dist.irecv(vector(), 0) if RANK else None  # It finishes last, under a lower number.
        sync()
        time.sleep(0.4)
        receiving.wait() if RANK else dist.send(vector(), 1)
        tensor, graph = vector(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            if torch.__version__ >= "2.8":
                dist.recv(tensor, 0) if RANK else dist.send(tensor, 1)
            with watchdog.phase("capture", timeout=60):
                time.sleep(4)
            tensor.fill_(1)
    """
    # On torch 2.15's new backend the all-reduce waits behind the receive, which is a real deadlock.
    nccl(body, size=2, env={"TORCH_DIST_USE_NCCL2": 0}).assert_left_alone()


def on_gpus(stand_in, machines, body):
    job = stand_in(body, nodes=[machine.daemon for machine in machines])
    return take_gpus(job, machines)


def show_gpus(machines, ranks, **readings):
    for rank in ranks:
        machines[rank // 2].gpu(rank % 2, **readings)


def test_nvml_shows_the_waiters_of_a_collective_inside_a_cuda_graph(stand_in, machines):
    body = """
        for step in steps(together=graph_step(), pace=0):
            if LAST and os.path.exists("strike"):
                sleep_for_ever()
    """
    job = on_gpus(stand_in, machines, body)
    show_gpus(machines, range(3), utilization=100, memory_utilization=0)
    job.touch("strike")
    report = job.assert_ended("hang", [3])
    assert "ranks 0-2 have waited" in report


def test_a_long_kernel_that_uses_its_memory_is_work_although_every_rank_waits(stand_in, machines):
    body = """
        while not os.path.exists("strike"):
            watchdog.beat(0)
            time.sleep(0.05)
        warm_up(3, together=reduce_step)
        gpu_work(LONG * LAST)
        warm_up(3, together=reduce_step)
    """
    job = on_gpus(stand_in, machines, body)
    show_gpus(machines, range(4), utilization=100)
    show_gpus(machines, [3], memory_utilization=40)
    job.touch("strike")
    job.assert_left_alone()
