"""Runs many seeds on all cores, or prints the events of one seed."""

import argparse
import multiprocessing
import sys
import traceback
from functools import partial

from simulator import check_stories, stories


def failure(run, seed):
    try:
        run(seed)
    except AssertionError as error:
        return f"seed {seed}: {str(error).splitlines()[-2].strip()[:200]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this seed, and print its events")
    parser.add_argument("--seeds", type=int, default=5000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--checks", action="store_true", help="run the stories of a job that trains wrongly")
    options = parser.parse_args()
    run = check_stories.run if options.checks else stories.run
    if options.seed is not None:
        try:
            print(*run(options.seed), sep="\n")
        except AssertionError as error:
            traceback.print_exception(error.__cause__)
            sys.exit(str(error))
        return
    failed, seeds = 0, range(options.first, options.first + options.seeds)
    with multiprocessing.Pool() as pool:
        for line in filter(None, pool.imap(partial(failure, run), seeds, 5)):
            print(line, flush=True)
            failed += 1
    print(f"{options.seeds - failed} of {options.seeds} seeds passed")
    sys.exit(failed and f"Replay one with: make simulate ARGS='{'--checks ' if options.checks else ''}--seed N'")


if __name__ == "__main__":
    main()
