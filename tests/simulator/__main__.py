"""Runs many seeds on all cores and counts what happened in them, or prints the events of one seed."""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from functools import partial

from simulator import seeds
from simulator.save_stories import STORES
from simulator.totals import Totals

_PROGRESS_S = 60  # An interrupted run loses at most this much.
_LONGEST_CPU_S = 120  # For one seed. The longest take a few seconds.
_SEEDS_PER_TASK = 5
_NEW_OBJECTS = 100_000  # Between two garbage collections. A seed's objects live until it ends, so few are needed.


def parse_options():
    parser = argparse.ArgumentParser(prog="simulator", description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this seed, and print its events")
    parser.add_argument("--seeds", type=int, default=5000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many processes run them")
    parser.add_argument("--kind", choices=seeds.KINDS, help="run only this kind of story; otherwise each seed chooses")
    parser.add_argument("--store", choices=STORES, help="with `--kind saves`: the job's torch store")
    options = parser.parse_args()
    if options.store and options.kind != "saves":
        parser.error("--store needs --kind saves")
    if min(options.seeds, options.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    return options


def _give_up(number, frame):
    raise TimeoutError(f"the seed has taken {_LONGEST_CPU_S} s of CPU")


def run_in_worker(run, seed):
    """Return a seed's result without its log. No seed may end the whole run, or hold it up for ever."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _LONGEST_CPU_S, _LONGEST_CPU_S)
    try:
        return run(seed)._replace(log=())
    except Exception as error:  # While the world was being created or closed.
        return seeds.Result(seed, "unfinished", [f"error: {error!r}"], Counter(), (), 0)


def run_many(run, first, count, jobs):
    """Run the seeds, print each failure at once and the progress now and then, and return the totals."""
    totals, printed_at = Totals(first), time.monotonic()
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS)
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        try:
            for result in pool.imap(partial(run_in_worker, run), range(first, first + count), _SEEDS_PER_TASK):
                totals.add(result)
                for rule in result.violations:
                    print(f"seed {result.seed} ({result.kind}): {rule}", flush=True)
                if time.monotonic() - printed_at >= _PROGRESS_S:
                    printed_at = time.monotonic()
                    print(totals.summary(), flush=True)
        except KeyboardInterrupt:
            print(f"Interrupted. Go on with --first {first + totals.seeds} --seeds {count - totals.seeds}")
    return totals


def main():
    options = parse_options()
    story_options = {"store": options.store} if options.store else {}
    run = partial(seeds.run, kind=options.kind, **story_options)
    if options.seed is not None:
        result = run(options.seed)
        print(*result.log, sep="\n")
        sys.exit(bool(result.violations))
    totals = run_many(run, options.first, options.seeds, options.jobs)
    print(*totals.tables(), totals.summary(), sep="\n\n")
    if totals.failed:
        sys.exit(f"Replay one with: {seeds.replay_command('N', options.kind, **story_options)}")
    sys.exit(totals.seeds < options.seeds)


if __name__ == "__main__":
    main()
