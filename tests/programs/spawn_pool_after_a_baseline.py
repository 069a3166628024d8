"""A parent that has beaten may wait for the trials of a pool that it spawned, which call done()."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from _training import LONG_S, train, trial

if __name__ == "__main__":
    train()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        print(list(pool.map(trial, [LONG_S + 0.5, 0.3], [True, True])))
