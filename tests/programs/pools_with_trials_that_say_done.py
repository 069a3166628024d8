"""A worker may idle after its trial has called done(), however the pool starts its workers."""

import multiprocessing

from _training import LONG_S, trial

if __name__ == "__main__":
    pools = [multiprocessing.get_context(way).Pool(2) for way in ("fork", "spawn", "forkserver")]
    sweeps = [pool.starmap_async(trial, [(LONG_S + 0.5, True), (0.3, True)], chunksize=1) for pool in pools]
    print([sweep.get() for sweep in sweeps])
    print(len(multiprocessing.active_children()))
    for pool in pools:
        pool.close()
        pool.join()
