"""The stand-in GPU's own behaviour, which other tests rely on. Those that take `nccl` hold it against a real GPU."""

import signal

import pytest


@pytest.fixture
def nodes():
    """No daemons: meshdog plays no part here."""
    return [None, None]


def assert_finishes(job):
    assert job.statuses() == [0] * job.size, job.log()
    assert "stand-in GPU: no " not in job.log()


def test_collectives_move_values(nccl):
    body = """
        def mine(size=1):
            return torch.full([size], float(RANK), device=DEVICE)
        dist.all_reduce(total := mine())
        assert total.item() == 6
        dist.all_reduce(largest := mine(), dist.ReduceOp.MAX)
        assert largest.item() == 3
        dist.broadcast(shared := mine(), 2)
        assert shared.item() == 2
        dist.all_gather(uneven := [vector(rank + 1) for rank in range(WORLD)], mine(RANK + 1))
        assert [part.tolist() for part in uneven] == [[rank] * (rank + 1) for rank in range(WORLD)]
        dist.reduce_scatter_tensor(share := vector(1), torch.arange(4.0).cuda())
        assert share.item() == 4 * RANK
        dist.all_to_all_single(dealt := vector(), (torch.arange(4.0) + 10 * RANK).cuda())
        assert dealt.tolist() == [10 * rank + RANK for rank in range(WORLD)]
        dist.all_gather_object(objects := [None] * WORLD, "x" * 100 * RANK)
        assert objects == ["x" * 100 * rank for rank in range(WORLD)]
        dist.broadcast_object_list(objects := [RANK, "y" * 50 * RANK], 3)
        assert objects == [3, "y" * 150]
        dist.gather_object(RANK, gathered := [None] * WORLD if LAST else None, 3)
        assert gathered == ([0, 1, 2, 3] if LAST else None)
        left, right, got = (RANK - 1) % WORLD, (RANK + 1) % WORLD, vector(1)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, mine(), right), dist.P2POp(dist.irecv, got, left)]):
            work.wait()
        assert got.item() == left
        dist.barrier()
        dist.destroy_process_group()
    """
    assert_finishes(job := nccl(body))
    assert not list((job.folder / "messages").iterdir())


@pytest.mark.parametrize(
    "step",
    [
        "reduce_step",
        "send_step",
        "batch_step",
        "ddp_step()",
        "fsdp_2d_step()",
        "fsdp_2d_step(hybrid=True)",
        "pipeline_dp_step()",
        "graph_step()",
    ],
)
def test_each_step_trains(nccl, step):
    assert_finishes(nccl(f"sync()\nwarm_up(3, {step})\ndist.destroy_process_group()"))


@pytest.mark.parametrize(
    ("variable", "value"),
    [("TORCH_NCCL_BLOCKING_WAIT", 1), ("TORCH_NCCL_ENABLE_TIMING", 1), ("TEST_BACKEND", "cpu:gloo,cuda:nccl")],
)
def test_torchs_settings_work(nccl, variable, value):
    body = "warm_up(3, ddp_step())\nwarm_up(3, batch_step)\ndist.barrier()\ndist.destroy_process_group()"
    assert_finishes(nccl(body, env={variable: value}))


@pytest.mark.parametrize("device_id", ["None", "DEVICE"])
def test_subgroups_hold_their_own_ranks_whether_split_or_set_up_lazily(nccl, device_id):
    body = f"""
        dist.init_process_group("nccl", device_id={device_id})
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][RANK % 2]
        dist.all_gather_into_tensor(members := vector(2), vector(1).fill_(RANK), group)
        assert members.tolist() == [RANK % 2, RANK % 2 + 2]
        send_step()
        dist.destroy_process_group()
    """
    assert_finishes(nccl(body, env={"TEST_OWN_GROUP": 1}))


def test_a_graph_runs_its_collective_at_each_replay_and_not_at_capture(nccl):
    body = """
        sync()
        value, graph = vector(1).fill_(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(value)
        assert value.item() == 1
        graph.replay()
        graph.replay()
        assert value.item() == 4
        del graph  # NCCL keeps a communicator until its graphs are gone.
        dist.destroy_process_group()
    """
    assert_finishes(nccl(body, size=2))


@pytest.mark.parametrize(("mode", "survives"), [("global", False), ("thread_local", True)])
def test_a_query_from_another_thread_breaks_only_a_global_capture(nccl, mode, survives):
    body = f"""
        value, earlier = vector(), torch.cuda.Event()
        earlier.record()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="{mode}"):
            value.fill_(1)
            (other := threading.Thread(target=earlier.query)).start()
            other.join()
    """
    job = nccl(body, size=1, env={"TEST_OWN_GROUP": 1})
    assert (job.statuses() == [0]) == survives, job.log()
    assert ("operation failed due to a previous error during capture" in job.log()) != survives


def test_calls_are_counted_for_the_thread_that_makes_them(stand_in):
    body = """
        (event := torch.cuda.Event()).record()
        quiet, asking = threading.Thread(target=time.time), threading.Thread(target=event.query)
        for thread in (quiet, asking):
            thread.start()
            thread.join()
        assert cuda_calls(quiet.native_id) == 0
        assert cuda_calls(asking.native_id) > 0
    """
    assert_finishes(stand_in(body, size=1, env={"TEST_OWN_GROUP": 1}))


def test_an_illegal_access_fails_every_later_call(nccl):
    body = """
        gpu_work(0.5)
        illegal_access()
        for call in (torch.cuda.synchronize, torch.cuda.synchronize, torch.cuda.current_stream().query):
            try:
                call()
            except RuntimeError as error:
                print("failed:", error, flush=True)
    """
    job = nccl(body, size=1, env={"TEST_OWN_GROUP": 1})
    job.statuses()
    assert job.log().count("failed: CUDA error: an illegal memory access") == 3, job.log()


def test_torchs_watchdog_thread_meets_an_illegal_access_and_aborts(nccl):
    body = """
        sync()
        value = vector()
        if LAST:
            gpu_work(0.5)
            illegal_access()
        dist.all_reduce(value)
        sleep_for_ever()
    """
    job = nccl(body, size=2)
    assert job.wait(job.processes[1].poll, "rank 1 to end") == -signal.SIGABRT
    assert "an illegal memory access" in job.log(1)


def test_nccl_names_a_cuda_error_that_comes_during_its_set_up(stand_in):
    body = """
        value = vector()
        if LAST:
            wait_for("fault")
            time.sleep(2)
        else:
            gpu_work(1)
            illegal_access()
            mark("fault")
        dist.all_reduce(value)
        sleep_for_ever()
    """
    job = stand_in(body, size=2)
    job.wait(job.processes[0].poll, "rank 0 to end")
    assert "unhandled cuda error" in job.log(0)
    assert "Cuda failure 'an illegal memory access was encountered'" in job.log(0)


@pytest.mark.parametrize("other", ["dist.broadcast(vector(), 0)", "dist.all_reduce(vector(5))"])
def test_mismatched_calls_wait_until_the_communicator_is_aborted(stand_in, other):
    body = f"""
        sync()
        {other} if LAST else dist.all_reduce(vector())
        mark(f"called-{{RANK}}")
        wait_for(f"called-{{1 - RANK}}")
        time.sleep(0.5)
        assert not torch.cuda.current_stream().query()
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
    """
    assert_finishes(stand_in(body, size=2))


# Rank 0 waits for the last rank, which comes a second late, and notes what share of a core that took.
LATE_PEER = """
    {before}
    if LAST:
        wait_for("waiting")
        time.sleep(1)
        {late}
    else:
        began, cpu_s = time.monotonic(), time.process_time()
        mark("waiting")
        {early}
        waited_s = time.monotonic() - began
        Path("wait").write_text(f"{{waited_s}} {{(time.process_time() - cpu_s) / waited_s}}")
    torch.cuda.synchronize()
    dist.destroy_process_group()
"""


def wait_for_a_late_peer(start, before, early, late, **options):
    job = start(LATE_PEER.format(before=before, early=early, late=late), size=2, **options)
    assert_finishes(job)
    return map(float, job.read("wait").split())


@pytest.mark.parametrize("proxy", [1, 0])
def test_the_proxy_thread_spins_while_an_operation_is_open(stand_in, proxy):
    early, env = "dist.all_reduce(vector()); time.sleep(1)", {"STAND_IN_GPU_PROXY": proxy}
    _, share = wait_for_a_late_peer(stand_in, "sync()", early, "sync()", env=env)
    assert (share > 0.05) == bool(proxy), share


@pytest.mark.parametrize("first", [True, False])
def test_only_the_first_send_to_a_peer_blocks_the_host(stand_in, first):
    send = "dist.batch_isend_irecv([dist.P2POp(dist.irecv if LAST else dist.isend, vector(), 1 - RANK)])[0].wait()"
    waited_s, share = wait_for_a_late_peer(stand_in, "sync()" if first else f"sync(); {send}", send, send)
    assert (waited_s >= 1) == first
    assert share > 0.05 or not first
