"""A parent that has beaten and called done() may wait for the trials of a fork server's pool."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from _training import LONG_S, trial

if __name__ == "__main__":
    trial(0.3, says_done=True)
    with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
        print(list(pool.map(trial, [LONG_S + 0.5, 0.3])))
