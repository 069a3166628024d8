"""Random scenarios for `--restarts`: a fault in the job, a disturbance of its sidecars, and a scheduler that requeues.

What goes wrong is counted and not raised, so that one run of many seeds shows how often each thing happens.
"""

import asyncio
import math
from collections import defaultdict
from unittest import mock

from simulator.allocations import Allocation, Attempt, Shape
from simulator.sidecars import SILENT_S, simulated_commands
from simulator.story import CALM, LOSSY, Story
from watchdog.core.failures import FaultOf, Next
from watchdog.core.limits import Limits
from watchdog.core.retries.votes import VoteCount, VoteState
from watchdog.core.samples import Error, Phase
from watchdog.daemon.restarts.voting import Voting

LIMITS = Limits(deadlock=1, node_lost=10, stall=3, uneven=6, busy=60, startup=90, teardown=20, grace=1)
RANDOM, AT_VOTE, AT_DECISION = "at random", "at the vote", "at the decision"
OVERLAP = "safety: a rank started while one of an earlier attempt lived"
STRANDED, TIMED_OUT = "restarts that some node missed", "of those, ended only by the startup timeout"
# `meshdog run` cannot exit while its command outlives SIGKILL, so it takes another node to end such a job.
LEFT_TO_THE_SCHEDULER = "jobs whose only remaining sidecar had a rank that outlived SIGKILL"
# To the others, such a node is one that is missing at a launch.
STOPPED_AT_START = "nodes left out after SIGTERM had ended them before the first step"
_SAVE_S = 25  # The longest protected save. It outlasts the time for which a silent node is waited for.
_LONGEST_S = LIMITS.startup + SILENT_S + 30  # From the start of an attempt, or the end of a disturbance, to its end.
_VERDICT_UNDER_WAY_S = 1.5  # The answers of a roll call may be this old before it is repeated.
_MAX_REQUEUES = 2
_BUG = Error("ValueError", "bad batch", (("train.py", 12, "step"),))
_CUDA_ERROR = Error("RuntimeError", "CUDA error: unspecified launch failure", (("train.py", 14, "step"),))
# For each fault in the job: each allocation's exit status and number of attempts, if nothing else goes wrong.
OUTCOMES = {
    "one-off": lambda restarts: [(0, 2)],
    "bug": lambda restarts: [(76, 2)],
    "repeating hang": lambda restarts: [(75, restarts + 1)],
    "bad GPU": lambda restarts: [(75, 2), (0, 1)],
    "lost node": lambda restarts: [(75, 1), (0, 1)],
    "stuck in the kernel": lambda restarts: [(75, 1), (0, 1)],
}
_OF_A_NODE = ("bad GPU", "lost node", "stuck in the kernel")


class RestartStory(Story):
    """One seed's scenario: a job that runs until it finishes, stops for good, or has been requeued too often."""

    NODES, SPARES, DELAYS_S = (2, 2, 3, 3, 4, 5), 2, (0.002, 0.002, 0.03)
    EPISODES = (CALM, CALM, LOSSY, RANDOM, RANDOM, AT_VOTE, AT_DECISION)
    SLOW_KILLS = ("quick", "slow exit", "ignores SIGTERM", "save")
    STEPS = 20
    limits = LIMITS

    def __init__(self, world, nodes):
        super().__init__(world, nodes)
        for machine in world.machines:
            machine.kill_daemon()
        rng, self.nodes = self.rng, nodes
        self.episode = rng.choice(self.EPISODES)
        self.fault = rng.choice([*["one-off"] * 4, "bug", *OUTCOMES])
        has_torchrun = rng.random() < 0.5
        self.shape = Shape(rng.choice([1, 2]) if has_torchrun else 1, has_torchrun, rng.random() < 0.3, self.STEPS)
        self.shape.import_s = rng.choice([0.05, 0.5, 0.5, 2])
        self.restarts = [rng.choice([1, 2, 3])] * nodes
        if rng.random() < 0.15:
            self.restarts[rng.randrange(nodes)] = rng.choice([0, 1, 5])
        is_early = self.fault in ("one-off", "bug") and rng.random() < 0.25
        self.fails_at = 0 if is_early else rng.randint(12, 18)  # 0 means just before or after a rank registers.
        self.bad = rng.choice(world.machines[:nodes]) if self.fault in _OF_A_NODE else None
        self.allocation, self._has_failed, self._is_aimed = None, False, self.episode in (AT_VOTE, AT_DECISION)
        self._held_up_timeout_s = math.inf  # The timeout that runs while a disturbance reaches the ranks themselves.
        self._timed_out = None  # The attempt for which it ran out.
        self._disturbed, self._calm_at, self._decisions = [], 0, defaultdict(set)
        self._allocation_of = {}  # By a sidecar's loop. A frozen node may vote when the next allocation runs.
        self._stopped_at_start = set()  # The names of the nodes that SIGTERM kept out of an attempt's start.
        world.signalled = world.signalled_for_stacks = self._check_signal
        world.log(f"{self.fault} at step {self.fails_at}; {self.episode}; --restarts {self.restarts}; {self.shape}")

    def patches(self):
        record, agree = VoteCount.record, Voting.agree

        def record_and_tell(count, voter, vote, seq, now):
            record(count, voter, vote, seq, now)
            self.on_vote(count, vote)

        async def agree_and_tell(voting, voter):
            step = await agree(voting, voter)
            if voter.agreed_with is not None and "was frozen" not in step.text:  # That one is the leader's own.
                self.on_decision(self._allocation_of[asyncio.get_running_loop()], voter, step)
            return step

        return [
            simulated_commands(self.world),
            mock.patch.object(VoteCount, "record", record_and_tell),
            mock.patch.object(Voting, "agree", agree_and_tell),
        ]

    # Faults in the job.

    def new_attempt(self, allocation):
        self._plan_fault(attempt := Attempt(allocation))
        return attempt

    def _will_fail(self, attempt):
        if self.bad is None:
            return not (self.fault == "one-off" and self._has_failed)
        return self.bad in attempt.allocation.machines and (self.fault == "bad GPU" or not self._has_failed)

    def _plan_fault(self, attempt):
        if not self._will_fail(attempt):
            return
        slot, delay_s = self.rng.randrange(attempt.spec.world_size), self.rng.choice([0, 0.01, 0.01])
        if self.fault == "bug":
            delay_s = 0.01  # The exception of a rank that has not registered is not known, so it is never a repeat.
        if self.fails_at:
            self._plan_late_fault(attempt, lambda: self._fail(attempt, slot))
        else:
            attempt.on_register = lambda rank: rank.slot == slot and self._fail_early(attempt, slot, delay_s)

    def _plan_late_fault(self, attempt, fail):
        attempt.on_step = lambda: attempt.steps == self.fails_at and fail()

    def _fail_early(self, attempt, slot, delay_s):
        attempt.broken = True  # It takes no step meanwhile, which would be progress.
        self.after(delay_s, self._fail, attempt, slot)

    def _fail(self, attempt, slot):
        rng, attempt.broken = self.rng, True
        rank = next(
            rank for rank in attempt.processes if rank.machine is self.bad or (rank.slot, self.bad) == (slot, None)
        )
        self.world.log(f"rank {rank.slot} on {rank.machine.name} fails")
        slow_s = self._slow_down(rng.choice(attempt.processes), rank)
        how = rng.choice(["hang", "kill", "raise"] if self.fails_at else ["kill", "raise"])
        if self.fault == "lost node":
            self.bad.freeze()
        elif self.fault in ("repeating hang", "stuck in the kernel") or (self.fault, how) == ("one-off", "hang"):
            rank.hung, rank.is_stuck = True, self.fault == "stuck in the kernel"
        elif (self.fault, how) == ("one-off", "kill"):
            rank.end(-9)
        else:
            rank.raise_error(_CUDA_ERROR if self.fault == "bad GPU" else _BUG)
        if not self._has_failed and self.episode == RANDOM:
            self.after(rng.uniform(0, LIMITS.stall * rank.hung + slow_s + 2), self._disturb)
        self._has_failed = True

    def _slow_down(self, rank, culprit):
        """Make the kill of a rank slow, or leave it. Return about how long it will take."""
        how = self.rng.choice(self.SLOW_KILLS)
        self.world.log(f"rank {rank.slot}: {how}")
        rank.exit_s, rank.ignores_sigterm = self.rng.uniform(0, 3) * (how == "slow exit"), how == "ignores SIGTERM"
        if how != "save" or rank is culprit or not self.fails_at:
            return rank.exit_s + LIMITS.grace * rank.ignores_sigterm

        def save(phase):
            rank.phase, rank.working, rank.phase_changes = phase, bool(phase), rank.phase_changes + 1

        save(Phase("save", 2 * _SAVE_S, protected=True))
        self.after(save_s := self.rng.choice([3, 3, _SAVE_S]) * self.rng.uniform(0.5, 1), save, None)
        return save_s

    # Disturbances of the sidecars and their network. Each returns a function that undoes it.

    def on_vote(self, count, vote):
        """Begin an aimed disturbance, at the first vote that is ready or just as the decision is taken."""
        if self._is_aimed and (count.decision if self.episode == AT_DECISION else vote.state == VoteState.READY):
            self._is_aimed = False
            self.after(self.rng.uniform(0, 0.002 if self.episode == AT_DECISION else 0.3), self._disturb)

    def _disturb(self):
        rng, supervisors = self.rng, self.allocation.supervisors
        chosen = rng.choice([supervisors[:1], rng.sample(supervisors, rng.randint(1, len(supervisors) - 1))])
        chosen = [one for one in chosen if one.status is None and not one.machine.frozen]
        self._disturbed = [supervisor.machine for supervisor in chosen]
        actions = [self.press_ctrl_c, self.kill_sidecars, self.freeze_sidecars, self.freeze_machines]
        action = rng.choice([*actions, self.cut_mesh, self.cut_one_way, self.cut_everything])
        timeouts_s = {self.freeze_machines: LIMITS.node_lost, self.cut_everything: LIMITS.stall}
        self._held_up_timeout_s = timeouts_s.get(action, math.inf)
        self.count(action.__name__.replace("_", " "))
        lasts_s = rng.choice([0.5, 5, 15, 50]) * rng.uniform(0.3, 1)
        self.world.log(f"{action.__name__} {[machine.name for machine in self._disturbed]} for {lasts_s:.1f} s")
        undo, self._calm_at = action(chosen), self.world.timeline.now + lasts_s
        self.after(lasts_s, self._end_disturbance, undo)

    def _end_disturbance(self, undo):
        """End the disturbance. If it has held the ranks up for a whole timeout, a verdict just now is no mistake."""
        self.world.log("undone")
        attempt = self.allocation.attempts[-1]
        still_s = self.world.timeline.now - attempt.stepped_at + 2 * attempt.step_s  # Until it steps again.
        if attempt.steps and still_s > self._held_up_timeout_s:
            self._timed_out = attempt
            self.after(_VERDICT_UNDER_WAY_S, self._expect_no_verdict)
        undo()

    def _expect_no_verdict(self):
        jobs = (job for one in self._timed_out.allocation.supervisors for job in one.sidecar.jobs.values())
        if not any(job.current.verdict for job in jobs):
            self._timed_out = None

    def press_ctrl_c(self, chosen):
        for supervisor in chosen[:1]:
            supervisor.press_ctrl_c()
        return lambda: None

    def kill_sidecars(self, chosen):
        for supervisor in chosen:
            supervisor.lose_sidecar()
        return lambda: None

    def freeze_sidecars(self, chosen):
        for supervisor in chosen:
            supervisor.sidecar.loop.freeze()
        return lambda: [supervisor.sidecar.loop.thaw() for supervisor in chosen if not supervisor.machine.frozen]

    def freeze_machines(self, chosen):
        for supervisor in chosen:
            supervisor.machine.freeze()
        return lambda: [supervisor.machine.thaw() for supervisor in chosen]

    def cut_mesh(self, chosen):
        return self.world.cut(self._disturbed)

    def cut_one_way(self, chosen):
        return self.world.cut(self._disturbed, one_way=True)

    def cut_everything(self, chosen):
        allocation, heal = self.allocation, self.world.cut(self._disturbed)
        allocation.is_split = True
        return lambda: (heal(), setattr(allocation, "is_split", False))

    # The scheduler.

    def play(self):
        if self.episode == LOSSY or (self.episode != CALM and self.rng.random() < 0.2):
            self.world.network.loss, self.world.network.straggling = self.rng.choice([0.01, 0.05, 0.3]), 0.05
        verdicts, excluded, outcome = [], set(), []
        for number in range(_MAX_REQUEUES + 1):
            machines = [one for one in self.world.machines if one.name not in excluded and not one.frozen][: self.nodes]
            if len(machines) < self.nodes:
                break
            self.world.log(f"allocation on {[machine.name for machine in machines]}")
            job = (f"job-{number}", machines, self.shape, self.limits, self.restarts, verdicts)
            allocation = self.allocation = Allocation(self.world, *job, hooks=self)
            self._allocation_of |= {one.sidecar.loop: allocation for one in allocation.supervisors}
            statuses = self._wait_for_exits(allocation)
            outcome.append((*sorted(statuses), len(allocation.attempts)))
            self._check_allocation(allocation, stored := allocation.verdicts())
            was_interrupted = any(supervisor.was_interrupted for supervisor in allocation.supervisors)
            if 75 not in statuses or 76 in statuses or was_interrupted or self.fault == "repeating hang":
                break
            verdicts = [*verdicts, *{verdict.id: verdict for verdict in stored}.values()]
            excluded |= {node for verdict in stored if verdict.next_step.final for node in verdict.next_step.exclude}
            self.count("requeues")
        self.wait(self._calm_at + 5 - self.world.timeline.now if self._disturbed else 0)  # Let frozen nodes wake.
        self._check_outcome(outcome, excluded)

    def _wait_for_exits(self, allocation):
        """Wait for every node that is awake and has a sidecar, and return their statuses. Then kill what is left.

        A real scheduler may kill the rest at the first exit, which would hide a node that never gives up.
        """

        def waiting():
            awake = (one for one in allocation.supervisors if one.status is None and not one.machine.frozen)
            return [
                one for one in awake if (one.has_sidecar or not any(exited())) and not (one.is_stuck and any(exited()))
            ]

        def exited():
            return (one.status is not None for one in allocation.supervisors)

        while waiting():
            began = max(self._calm_at, *allocation.attempts[-1].started_at.values())
            if self.world.timeline.now > began + _LONGEST_S:
                if any(one.has_sidecar and not one.is_stuck for one in waiting()):
                    self.violated("liveness: a node neither exited nor restarted", [w.machine.name for w in waiting()])
                elif any(one.has_sidecar for one in waiting()):
                    self.count(LEFT_TO_THE_SCHEDULER)
                break
            self.wait(1)
        statuses = {one.status for one in allocation.supervisors} - {None}
        allocation.is_over = True
        for supervisor in allocation.supervisors:
            if supervisor.status is None and not supervisor.machine.frozen:
                supervisor.kill()
        return statuses

    # Checks.

    def on_start(self, attempt, supervisor):
        allocation = attempt.allocation
        self.world.log(f"{supervisor.machine.name} starts attempt {supervisor.runs + 1}")
        if any(earlier.living() for earlier in allocation.attempts[: supervisor.runs]):
            self.violated(OVERLAP)
        if allocation.is_over:
            self.violated("safety: a node restarted after the scheduler had taken the job away")
        if supervisor.runs > min(self.restarts):
            self.violated("safety: a node restarted more often than some node allows")

    def on_decision(self, allocation, voter, step):
        """Note the decision that a leader has given a node."""
        self.world.log(f"decision {voter.restart}: {step.text}")
        decisions = self._decisions[allocation, voter.restart]
        decisions.add((step.action, step.exclude))
        if len(decisions) > 1:
            self.violated("safety: nodes were given different decisions", decisions)

    def _check_signal(self, process):
        attempt = process.launch
        absent = [one for one in attempt.allocation.supervisors if one not in attempt.started_at or one.machine.frozen]
        is_held_up = attempt.allocation.is_split or any(one.status is not None or one.machine.frozen for one in absent)
        if not (attempt.broken or is_held_up or attempt is self._timed_out):
            self.violated("safety: a healthy attempt was signalled")

    def _check_allocation(self, allocation, verdicts):
        suspects = {machine.name for machine in (self.bad, *self._disturbed) if machine}
        for verdict in verdicts if not self._disturbed else ():
            blamed = set(verdict.blamed_nodes) if verdict.fault_of == FaultOf.NODE else set()
            if blamed - suspects:
                self.violated("safety: a healthy node was blamed", f"{verdict.summary} {verdict.next_step}")
        if any(verdict.next_step.action == Next.BUG for verdict in verdicts) and self.fault != "bug":
            self.violated("safety: a job without a bug was stopped for one")
        self.count("restarts", len(allocation.attempts) - 1)
        last = allocation.attempts[-1]
        if not last.steps:
            self._stopped_at_start |= {one.machine.name for one in allocation.supervisors if one.was_terminated}
        if len(last.started_at) < self.nodes:
            self.count(STRANDED)
            held_s = max((one.exited_at or 0) - began for one, began in last.started_at.items())
            self.count(TIMED_OUT, held_s >= LIMITS.startup)

    def _check_outcome(self, outcome, excluded):
        self.count("jobs")
        self.count(f"jobs with the fault: {self.fault}")
        self.count({(0,): "finished", (76,): "stopped as a bug"}.get(outcome[-1][:-1], "ended otherwise"))
        wrongly = excluded - {machine.name for machine in (self.bad, *self._disturbed) if machine}
        self.count(STOPPED_AT_START, len(wrongly & self._stopped_at_start))
        wrongly -= self._stopped_at_start
        self.count("undisturbed nodes left out", len(wrongly))
        if self.episode != CALM:
            return
        if wrongly:
            self.violated("safety: a healthy node was left out", wrongly)
        if self._has_known_outcome() and outcome != OUTCOMES[self.fault](min(self.restarts)):
            self.violated(f"liveness: the wrong outcome for: {self.fault}", outcome)

    def _has_known_outcome(self):
        return min(self.restarts) > 0
