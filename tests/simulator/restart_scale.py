"""Restarts a large job once, and prints how long its vote takes in simulated time, and what it costs."""

import argparse
import gc
import time
from collections import Counter
from unittest import mock

from simulator.allocations import Allocation, Shape
from simulator.sidecars import simulated_commands
from simulator.world import simulation
from watchdog.core.limits import Limits
from watchdog.core.retries.votes import VoteCount, VoteState
from watchdog.daemon.restarts.voting import Voting


class Meter:
    """Measures the votes, and the CPU time that the nodes spend on working them out and counting them."""

    def __init__(self, timeline):
        self._timeline, self.ready_at = timeline, {}
        self.calls, self.cpu_s, self.votes_by_second = Counter(), Counter(), Counter()
        self.voting_s = 0.0

    def timed(self, name, function):
        def call(*arguments):
            began = time.process_time()
            result = function(*arguments)
            self.cpu_s[name] += time.process_time() - began
            self.calls[name] += 1
            return result

        return call

    def patches(self):
        record, agree = self.timed("count", VoteCount.record), Voting.agree

        def count_and_record(*arguments):
            self.votes_by_second[int(self._timeline.now)] += 1
            record(*arguments)

        async def time_and_agree(voting, voter):
            read_vote, began = self.timed("poll", voter.vote), self._timeline.now

            def vote():
                if (found := read_vote()).state == VoteState.READY:
                    self.ready_at.setdefault(voting, self._timeline.now)
                return found

            voter.vote, voter.leaders = vote, self.timed("poll", voter.leaders)
            step = await agree(voting, voter)
            self.voting_s += self._timeline.now - began
            return step

        return mock.patch.object(VoteCount, "record", count_and_record), mock.patch.object(
            Voting, "agree", time_and_agree
        )


def restart_once(nodes):
    """Kill one rank of a job that trains. Return the meter, when the rank was killed, and the two attempts."""
    with simulation(0, nodes) as world, simulated_commands(world):
        for machine in world.machines:
            machine.kill_daemon()
        meter, wait = Meter(world.timeline), world.timeline.run
        counting, timing = meter.patches()
        with counting, timing:
            job = Allocation(world, "job", world.machines, Shape(steps=10**6, step_s=1), Limits(), [1] * nodes)

            def has_formed():
                jobs = (machine.daemon.jobs.get(job.spec) for machine in world.machines)
                return job.attempts[0].steps > 2 and all(one and not one.state.incomplete for one in jobs)

            assert wait(120, has_formed)
            job.attempts[0].processes[-1].end(-9)
            killed_at = world.timeline.now
            assert wait(120, lambda: len(job.attempts) > 1 and len(job.attempts[1].started_at) == nodes)
            job.is_over = True
            return meter, killed_at, job.attempts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 100, 1024])
    gc.set_threshold(100_000, 50, 1000)  # Otherwise most of the time goes into scanning millions of live objects.
    headings = ["Nodes", "Fault to last ready, s", "Last ready to last start, s", "Most votes in a second"]
    headings += ["Counting one vote, µs", "A voter's polling, % of a core"]
    all_nodes = parser.parse_args().nodes
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for nodes in all_nodes:
        meter, killed_at, attempts = restart_once(nodes)
        ready_at, started_at = max(meter.ready_at.values()), max(attempts[1].started_at.values())
        row = [
            nodes,
            f"{ready_at - killed_at:.2f}",
            f"{started_at - ready_at:.2f}",
            max(meter.votes_by_second.values()),
        ]
        row += [f"{1e6 * meter.cpu_s['count'] / meter.calls['count']:.0f}"]
        row += [f"{100 * meter.cpu_s['poll'] / meter.voting_s:.1f}"]
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
