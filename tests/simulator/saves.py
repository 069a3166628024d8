"""Runs seeds of the stories about saving until enough requests have been made, and prints what happened to them."""

import argparse
import itertools
import sys
from collections import Counter, defaultdict

from simulator import save_stories
from simulator.save_stories import AIMED, CALM, HEALED, LOSSY, RANDOM

_ROWS = ("requests", "confirmed", "refused", "lost with their daemon", "rounds with a save", "stops")
_EPISODES = (CALM, LOSSY, RANDOM, AIMED, HEALED)


def print_table(totals):
    broken = dict.fromkeys([save_stories.SPLIT, save_stories.SPLIT_STOP, *save_stories.violations(totals)])
    print(f"| | {' | '.join(_EPISODES)} | all |\n{'|---' * (len(_EPISODES) + 2)}|")
    for row in (*_ROWS, *broken):
        numbers = [totals[episode][row] for episode in _EPISODES]
        print(f"| {row} | {' | '.join(map(str, numbers))} | {sum(numbers)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="make at least this many")
    parser.add_argument("--store", choices=save_stories.STORES, default="working", help="the job's torch store")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this seed, and print its events")
    options = parser.parse_args()
    if options.seed is not None:
        print(*save_stories.run(options.seed, options.store)[1], sep="\n")
        return
    totals = defaultdict(Counter)
    for seed in itertools.count(options.first):
        counts, _ = save_stories.run(seed, options.store)
        for rule in save_stories.violations(counts):
            print(f"seed {seed}: {rule}", flush=True)
        for episode, row in counts.items():
            totals[episode].update(row)
        if sum(row["requests"] for row in totals.values()) >= options.requests:
            break
    print(f"Seeds {options.first} to {seed}, store: {options.store}")
    print_table(totals)
    sys.exit("Replay one with --seed" if save_stories.violations(totals) else None)


if __name__ == "__main__":
    main()
