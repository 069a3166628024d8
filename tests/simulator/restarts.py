"""Runs seeds of the stories about `--restarts`, and prints what happened to their jobs."""

import argparse
import multiprocessing
import sys
from collections import Counter, defaultdict

from simulator import restart_stories
from simulator.restart_stories import AT_DECISION, AT_VOTE, CALM, LOSSY, OVERLAP, RANDOM, STRANDED, TIMED_OUT

_ROWS = ("jobs", "finished", "stopped as a bug", "ended otherwise", "requeues", "undisturbed nodes left out")
_EPISODES = (CALM, LOSSY, RANDOM, AT_VOTE, AT_DECISION)


def counts_of(seed):
    try:
        return seed, *restart_stories.run(seed)[:2]
    except Exception as error:
        raise RuntimeError(f"seed {seed} raised an error") from error


def print_table(totals):
    broken = dict.fromkeys([OVERLAP, *restart_stories.violations(sum(totals.values(), Counter()))])
    print(f"| | {' | '.join(_EPISODES)} | all |\n{'|---' * (len(_EPISODES) + 2)}|")
    for row in (*_ROWS, "restarts", STRANDED, TIMED_OUT, *broken):
        numbers = [totals[episode][row] for episode in _EPISODES]
        print(f"| {row} | {' | '.join(map(str, numbers))} | {sum(numbers)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this seed, and print its events")
    options = parser.parse_args()
    if options.seed is not None:
        print(*restart_stories.run(options.seed)[2], sep="\n")
        return
    totals = defaultdict(Counter)
    with multiprocessing.Pool() as pool:
        for seed, episode, counts in pool.imap(counts_of, range(options.first, options.first + options.seeds)):
            for rule in [*restart_stories.violations(counts), *[STRANDED] * counts[STRANDED]]:
                print(f"seed {seed}: {rule}", flush=True)
            totals[episode].update(counts)
    print_table(totals)
    sys.exit("Replay one with --seed" if any(map(restart_stories.violations, totals.values())) else None)


if __name__ == "__main__":
    main()
