"""The stand-in GPU's own behaviour, which other tests rely on. Those that take `nccl` hold it against a real GPU."""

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
        left, right, got = (RANK - 1) % WORLD, (RANK + 1) % WORLD, vector(1)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, mine(), right), dist.P2POp(dist.irecv, got, left)]):
            work.wait()
        assert got.item() == left
        dist.barrier()
        dist.destroy_process_group()
    """
    assert_finishes(job := nccl(body))
    assert not list((job.folder / "messages").iterdir())


@pytest.mark.parametrize("step", ["reduce_step", "send_step", "batch_step", "ddp_step()"])
def test_each_step_trains(nccl, step):
    assert_finishes(nccl(f"sync()\nwarm_up(3, {step})\ndist.destroy_process_group()"))
