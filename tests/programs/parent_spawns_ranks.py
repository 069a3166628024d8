"""A parent that has beaten may wait for the ranks that it spawns."""

import multiprocessing
import os

from _training import LONG_S, train


def run_rank(rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["TEST_PORT"], WORLD_SIZE="2", RANK=str(rank))
    train(LONG_S)


if __name__ == "__main__":
    train()
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=run_rank, args=[rank]) for rank in range(2)]
    for process in ranks:
        process.start()
    print([process.join() or process.exitcode for process in ranks])
