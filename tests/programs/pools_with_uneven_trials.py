"""A worker may idle after its trial while another trains on, however the pool starts its workers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from _training import LONG_S, trial

if __name__ == "__main__":
    pools = [ProcessPoolExecutor(2, multiprocessing.get_context(way)) for way in ("fork", "spawn", "forkserver")]
    sweeps = [pool.map(trial, [LONG_S + 0.5, 0.3]) for pool in pools]
    print([list(sweep) for sweep in sweeps])
