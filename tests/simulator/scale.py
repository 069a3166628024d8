"""One job of many nodes with the default settings, and what its mesh costs."""

import contextlib
import math
import time
from collections import Counter
from typing import NamedTuple
from unittest import mock

from simulator.training import JobSpec, Launch
from watchdog.core.checks.review_plan import sample_interval_s
from watchdog.core.judge import judge
from watchdog.core.limits import Limits
from watchdog.core.mesh.failure_detector import FailureDetector
from watchdog.core.mesh.roll_call_plan import routine_interval_s
from watchdog.core.mesh.survey_plan import is_surveyed
from watchdog.core.mesh.wire import MemberState, Purpose
from watchdog.core.verdicts import DIVERGED
from watchdog.daemon.checks.gathering import Gathering
from watchdog.daemon.job import fan_out, roll_call

RANKS_PER_NODE = 8


class Detection(NamedTuple):
    """What it took to find a divergence."""

    seconds: float  # From the fault until every node has the warning.
    waited_s: float  # Of those, until the next fingerprint.
    reviews: int
    reviewer_bytes: int  # Sent and received, from that fingerprint on.
    reviewer_cpu_s: float  # Real time, which passes in no simulated time.


class RollCallCost(NamedTuple):
    """What one roll call took."""

    seconds: float  # Simulated.
    reached: float  # The share of the ranks.
    # The rest is real CPU time, which passes in no simulated time.
    caller_s: float
    relay_s: float  # Of the other node that used the most.
    longest_s: float  # The caller's longest callback until it had the answers.
    judging_s: float


@contextlib.contextmanager
def recorded_reviews(on_review):
    """Call `on_review` with the job, on its own daemon, at the start of each review."""
    run = Gathering.run

    def record(gathering, *arguments):
        on_review(gathering._job)
        return run(gathering, *arguments)

    with mock.patch.object(Gathering, "run", record):
        yield


class Cluster:
    """One job on all of the world's machines, with methods that measure its mesh."""

    def __init__(self, world, limits=None):
        self.world, self.network, self.wait = world, world.network, world.timeline.run
        machines = world.machines
        self.spec = JobSpec(
            "0123456789abcdef", "gpu-0000", len(machines) * RANKS_PER_NODE, limits or Limits(), (machines[0].address,)
        )

    @property
    def jobs(self):
        return [machine.daemon.jobs.get(self.spec) for machine in self.world.machines]

    def job_on(self, index):
        return self.world.machines[index].daemon.jobs[self.spec]

    def seconds_until(self, condition, limit_s):
        began = self.world.timeline.now
        assert self.wait(limit_s, condition)
        return self.world.timeline.now - began

    def form(self, step_s=1, launch=Launch):
        """Launch the job, and return the seconds until every node has the same, complete member table."""
        self.launch = launch(self.world, self.spec, self.world.machines, step_s, stagger_s=1)

        def formed():
            tables = (job and not job.state.incomplete and job.current.living() for job in self.jobs)
            return all(tables) and len({(job.state.members.digest, job.current.id) for job in self.jobs}) == 1

        seconds = self.seconds_until(formed, 120)
        self.wait(5)
        return seconds

    def gossiping(self):
        """Return a context in which the nodes gossip, as here they always do."""
        return contextlib.nullcontext()

    def sample(self):
        """Have every daemon read its ranks, as here it does at each tick."""

    def traffic(self, seconds):
        """Return the busiest node's bytes a second, sent plus received: without roll calls, and with them."""
        with self.gossiping():
            self.network.bytes.clear()
            self.wait(seconds)
        totals = {True: Counter(), False: Counter()}
        for (address, is_roll_call), count in self.network.bytes.items():
            totals[is_roll_call][address] += count
        return max(totals[False].values()) / seconds, max((totals[True] + totals[False]).values()) / seconds

    def steady_traffic(self, seconds):
        """Return the bytes a second of gossip and readings, plus those of a survey or roll call over their interval.

        These may be further apart than `seconds`, so this runs a survey, or roll calls with and without readings.
        """
        others, _ = self.traffic(seconds)
        nodes, sizes = len(self.world.machines), []
        interval_s = routine_interval_s(self.spec.limits, nodes)
        if is_surveyed(nodes):
            return others + self.survey()[1] / interval_s
        for with_readings in (False, True):
            self.network.bytes.clear()
            self.call_roll(False, with_readings)
            sizes.append(self.network.bytes[self.world.machines[-1].address, True])
        calls_per_sample = max(1, math.ceil(sample_interval_s(nodes) / interval_s))
        return others + (sizes[0] + (sizes[1] - sizes[0]) / calls_per_sample) / interval_s

    def survey(self):
        """Run a survey. Return its simulated seconds, and the bytes of the node that it costs the most."""
        job, machine = min(zip(self.jobs, self.world.machines, strict=True), key=lambda pair: pair[0].state.member_id)
        surveys, found = job.judge_loop.surveys, []
        self.seconds_until(lambda: surveys._task is None or surveys._task.done(), 60)
        self.network.bytes.clear()
        with mock.patch.object(surveys, "_follow_up", lambda summary, took_s: found.append(summary)):
            machine.daemon.loop.call_soon(surveys.start)
            seconds = self.seconds_until(lambda: found, 60)
        assert self.network.loss or found[0].ranks == self.spec.world_size
        return seconds, max(count for (_, is_survey), count in self.network.bytes.items() if is_survey)

    def diverge(self, ranks):
        """Give these ranks of a `ReadingLaunch` their own weights just after a fingerprint, which is the worst time."""
        launch, timeline, reviewers = self.launch, self.world.timeline, []

        def wait_for_a_fingerprint():
            last = launch.weights_taken_at
            return self.seconds_until(lambda: launch.weights_taken_at > last + launch.step_s / 2, 60)

        def on_review(job):
            reviewers.append(daemon := next(one.daemon for one in self.world.machines if one.name == job.host.node))
            daemon.loop.cpu_s = daemon.loop.cpu_s or 0.0

        def all_are_warned():
            return all(DIVERGED in job.checks.warnings.incidents for job in jobs)

        wait_for_a_fingerprint()
        self.wait(launch.skew_s)
        launch.drifting, began, jobs = ranks, timeline.now, self.jobs
        with recorded_reviews(on_review):
            waited_s = wait_for_a_fingerprint()
            self.network.bytes.clear()
            self.seconds_until(all_are_warned, 120)
            seconds, cpu_s = timeline.now - began, reviewers[0].loop.cpu_s
            size = self.network.bytes[reviewers[0].machine.address, False]
            self.wait(3)  # In case another review follows.
        return Detection(seconds, waited_s, len(reviewers), size, cpu_s)

    def call_roll(self, urgent=True, with_readings=False):
        """Run a roll call from the last machine, and return its `RollCallCost`."""
        daemon, ask_all, longest = self.world.machines[-1].daemon, fan_out.ask_all, []
        job, loops = daemon.jobs[self.spec], [one.daemon.loop for one in self.world.machines if one.daemon]
        for loop in loops:
            loop.cpu_s = loop.longest_s = 0.0

        async def ask_and_record(*arguments, **options):
            answers = await ask_all(*arguments, **options)
            longest.append(daemon.loop.longest_s)
            return answers

        call = daemon.loop.create_task(roll_call.call_roll(job, Purpose.JUDGE, urgent, with_readings=with_readings))
        with mock.patch.object(fan_out, "ask_all", ask_and_record):
            seconds, view = self.seconds_until(call.done, 60), call.result().view
        cpu_s = (daemon.loop.cpu_s, max((loop.cpu_s for loop in loops[:-1]), default=0), max(longest))
        for loop in loops:
            loop.cpu_s = None
        began = time.process_time()
        judge(view)
        return RollCallCost(seconds, len(view.ranks) / self.spec.world_size, *cpu_s, time.process_time() - began)

    def stalled_roll_call(self):
        evaluating = self.launch.processes[0]
        evaluating.working = True
        self.sample()
        self.wait(2.1)
        measured = self.call_roll()
        evaluating.working, evaluating.pauses = False, evaluating.pauses + 1
        self.wait(2)
        return measured

    def accusations(self, seconds):
        """Run for `seconds`, and return how many times a node was declared suspect, and how many times lost."""
        spy = mock.patch.object(FailureDetector, "_declare", autospec=True, side_effect=FailureDetector._declare)
        with spy as declare, self.gossiping():
            self.wait(seconds)
        states = Counter(call.args[2] for call in declare.call_args_list)
        return states[MemberState.SUSPECT], states[MemberState.LOST]

    def ask_to_save(self, index, stop=False):
        """Ask a node's daemon for a save, and return the request."""
        made, requests = [], self.job_on(index).saves.requests
        self.world.machines[index].daemon.loop.call_soon(lambda: made.append(requests.add("requested", stop)))
        assert self.wait(1, lambda: made)
        return made[0]

    def crash(self):
        """Kill a random rank, and return the seconds until every node has the verdict."""
        jobs = self.jobs
        with self.gossiping():
            self.launch.broken = True
            self.world.rng.choice(self.launch.processes).end(-9)
            return self.seconds_until(lambda: all(job.current.verdict for job in jobs), 60)
