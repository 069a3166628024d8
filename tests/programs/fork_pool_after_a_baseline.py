"""A parent that has beaten may wait for the trials of a pool that it forked."""

import multiprocessing

from _training import LONG_S, train, trial

train()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(trial, [LONG_S, 0.3], chunksize=1))
