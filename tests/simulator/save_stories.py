"""Random scenarios for saving at one step: requests from any node, with daemons and their network disturbed.

What goes wrong is counted and not raised, because a job without a working store is known to split now and then.
"""

from dataclasses import dataclass
from unittest import mock

from simulator.savers import NEVER, POLL_S, SavingLaunch
from simulator.stories import MeshStory
from simulator.story import CALM, LOSSY
from simulator.training import JobSpec
from watchdog.common.save_protocol import Stage
from watchdog.core.limits import Limits
from watchdog.core.saves import agreement
from watchdog.daemon.saves.requests import SaveRequests

LIMITS = Limits(save=120)
STORES = ("working", "none", "unreachable")  # An unreachable one does not answer the nodes that are disturbed.
RANDOM, AIMED, HEALED = "fault at random", "fault at an order", "after a fault"
SPLIT = "safety: only some ranks saved at one call"
SPLIT_STOP = "safety: a stop ended only some ranks"
NOT_SAVED = "safety: a save was reported that not every rank had made"
_EPISODES = 5
_SLOW_STORE_S = (0.001, 2.0)  # Each way, so that it still answers within a rank's timeout.
_LONGEST_S = 10 * LIMITS.save  # For any wait of a story.


@dataclass
class Asked:
    """A request, and the daemon that has it."""

    request: object
    daemon: object
    at: float

    @property
    def is_over(self):
        return self.request.result is not None or not self.daemon.running


def recorded_results(on_result):
    """Return a patch that calls `on_result` with each request and its result, at the moment at which it gets that."""
    finish = SaveRequests.finish

    def record(requests, request, result):
        if request.result is None:
            on_result(request, result)
        finish(requests, request, result)

    return mock.patch.object(SaveRequests, "finish", record)


class SaveStory(MeshStory):
    """One seed's scenario: some episodes, each with a few requests."""

    NODES, SPARES, IS_OFTEN_LOSSY = (2, 2, 3, 3, 4, 8), 0, False

    def __init__(self, world, nodes, store="working"):
        super().__init__(world, nodes)
        seeds = tuple(machine.address for machine in self.machines)
        self.spec = JobSpec("job", "master", len(seeds) * self.rng.choice([1, 2]), LIMITS, seeds)
        self.episode, self._store = CALM, store
        self._asked, self._disturbed, self._is_unsafe = {}, [], False
        self._stops = set()  # The ids of their incidents, which may be stored again during the next launch.
        world.recorded = self._check_incident
        world.signalled = world.signalled_for_stacks = self._check_signal

    def patches(self):
        return [recorded_results(self.check_result)]

    def launch_anew(self):
        rng = self.rng
        shape = {"sync_every": rng.choice([1, 1, 4, NEVER]), "spread": rng.choice([0, 0.3])}
        shape |= {"step_s": rng.choice([0.05, 0.3, 0.3, 2]), "save_s": rng.choice([0.01, 1, 1, 15])}
        machines = rng.sample(self.machines, len(self.machines))
        self.world.log(f"launch on {[machine.name for machine in machines]}: {shape}")
        launch = self.launch = SavingLaunch(self.world, self.spec, machines, **shape)
        launch.store.is_gone, launch.store_is_in_rank_0 = self._store == "none", rng.random() < 0.5
        assert self.wait(30, launch.has_called)
        self.settle()

    def some(self):
        self._disturbed = self.rng.sample(self.machines, self.rng.choice([1, self.rng.randint(1, len(self.machines))]))
        self.world.log(f"    {[machine.name for machine in self._disturbed]}")
        return self._disturbed

    def stop_daemons(self):
        chosen = self.some()
        for machine in chosen:
            machine.daemon.loop.call_soon(machine.daemon.shut_down)
        return lambda: [machine.start_daemon() for machine in chosen]

    def violated(self, rule, detail=""):
        """Record a broken rule. The first that is about safety ends the story, since others follow from it."""
        if not self._is_unsafe:
            super().violated(rule, detail)
        self._is_unsafe |= rule.startswith("safety")

    # Requests.

    def ask(self, stop):
        """Ask a random node's daemon for a save, if it is running and has the job."""
        daemon = self.rng.choice(self.machines).daemon
        if daemon is None or daemon.loop.frozen:
            return

        def add():
            if daemon.running and (job := daemon.jobs.get(self.spec)):
                self.world.log(f"{daemon.machine.name} is asked to {'stop' if stop else 'save'}")
                request = job.saves.requests.add("signal" if stop else "requested", stop)
                self._asked[request] = Asked(request, daemon, self.world.timeline.now)

        daemon.loop.call_soon(add)

    def check_result(self, request, result):
        if (asked := self._asked.get(request)) is None:
            return
        self.world.log(f"{asked.daemon.machine.name} reports {result}")
        if not result.problem and not self.launch.has_saved(result, asked.at):
            self.violated(NOT_SAVED)

    def _finish_requests(self):
        """Wait for the open requests and count their results. Return the results."""
        self.wait(0.001)
        asked = self._asked.values()
        if not self.wait(_LONGEST_S, lambda: all(one.is_over for one in asked)):
            self.violated("liveness: a request never ended")
        results, self._asked = [one.request.result for one in asked], {}
        self.count("requests", len(results))
        for result in results:
            self.count("lost with their daemon" if result is None else "refused" if result.problem else "confirmed")
        return results

    # Episodes.

    def _plan_fault(self, undone):
        """Disturb some daemons at a random moment, or within a moment of an order's first arrival, and then heal."""
        launch, rng, after = self.launch, self.rng, self.world.timeline.after

        def begin():
            undo = self.disturb()
            launch.store.cut_off = set(self._disturbed) if self._store == "unreachable" else set()
            after(rng.choice([0.1, 3, 15, 45]) * rng.uniform(0.2, 1), end, undo)

        def end(undo):
            undo()
            launch.store.cut_off = set()
            undone.append(True)

        def on_order(trainer, stage):
            if stage >= aimed_at:
                launch.on_order = lambda trainer, stage: None
                after(rng.uniform(0, 0.003), begin)

        if self.episode == AIMED:
            aimed_at = rng.choice([Stage.HOLD, Stage.CHOSEN, Stage.SAVE, Stage.SAVE, Stage.CONFIRMED])
            launch.on_order = on_order
        else:
            after(rng.uniform(0, 2 * launch.step_s + launch.save_s), begin)

    def play_episode(self):
        rng, launch, network, undone = self.rng, self.launch, self.world.network, []
        self.episode = rng.choice([CALM, LOSSY, RANDOM, RANDOM, AIMED, AIMED])
        has_fault = self.episode in (RANDOM, AIMED)
        self.wait(rng.uniform(0, launch.step_s))
        if self.episode == LOSSY or (has_fault and rng.random() < 0.3):
            network.loss, network.straggling = rng.choice([0.01, 0.05, 0.3]), rng.choice([0, 0.05])
        usual_s = launch.store.delay_s
        launch.store.delay_s = _SLOW_STORE_S if rng.random() < 0.2 else usual_s
        self.world.log(f"{self.episode}: loss {network.loss}, store {launch.store.delay_s}")
        if has_fault:
            self._plan_fault(undone)
        for later in range(rng.choice([1, 1, 2, 3])):
            self.wait(rng.choice([0.01, 0.5, 3]) * rng.random() * bool(later))
            self.ask(stop=rng.random() < 0.2)
        results = self._finish_requests()
        if self.episode == CALM and any(result.problem for result in results):
            self.violated("liveness: a request was refused with no fault")
        if self.episode == AIMED and not self._disturbed:
            launch.on_order(None, Stage.CANCELLED)  # No order was given, so begin the fault now.
        assert self.wait(_LONGEST_S, lambda: undone or not has_fault)
        network.loss, network.straggling, launch.store.delay_s, self._disturbed = 0, 0, usual_s, []
        self._check_ranks(results)

    def ask_after_healing(self):
        """Ask as soon as the mesh is whole, although ranks may still be in a round that its leader has left."""
        self.episode = HEALED
        assert self.wait(60, self.is_whole), "liveness: the mesh did not form again"
        self.ask(stop=False)
        results = self._finish_requests()
        if any(result.problem for result in results) and not self.launch.broken:
            self.violated("liveness: a request was refused after the faults had healed")
        self._check_ranks(results)

    def play(self):
        self.launch_anew()
        for _ in range(_EPISODES):
            self.play_episode()
            if self._is_unsafe:
                return
            if not self.launch.broken and self.episode != CALM:
                self.ask_after_healing()
            if self._is_unsafe:
                return
            if self.launch.broken:
                self.wait(3)
                self.launch_anew()

    # Safety.

    def _check_ranks(self, results):
        """Wait until every round in which a rank has saved is over, and check what the ranks did."""
        launch = self.launch
        if not self.wait(_LONGEST_S, launch.is_between_saves):
            self.violated("liveness: a rank never finished a round")
        saves = list(launch.saves.values())
        launch.saves.clear()
        self.count("rounds with a save", len(saves))
        self.count("stops", launch.broken)
        if any(map(launch.is_split, saves)):
            self.violated(SPLIT, saves)
        if any(save.is_split_stop for save in saves):
            self.violated(SPLIT_STOP, saves)
        if launch.broken and not self.wait(LIMITS.save, lambda: not launch.living()):
            self.violated(SPLIT_STOP, saves)
        if any(result and result.stopped for result in results) and launch.living():
            self.violated("safety: a stop was reported, but the job runs on")
        wait_s = agreement.longest_wait_s(LIMITS, len(self.machines) + 2)
        store_s = wait_s if self._store == "unreachable" else 2 * _SLOW_STORE_S[1]
        in_doubt_s = launch.processes[0].trainer.rounds.read_order().store_wait_s
        if launch.longest_wait_s > wait_s + (in_doubt_s if self._store == "unreachable" else store_s) + POLL_S:
            self.violated("safety: a rank waited too long in should_save()", launch.longest_wait_s)
        if launch.longest_wait_to_stop_s > LIMITS.save + wait_s + 2 * store_s + POLL_S:
            self.violated("safety: a rank waited too long to stop", launch.longest_wait_to_stop_s)

    def _check_incident(self, incident):
        if incident.kind == "preempted" and self.launch.broken:
            self._stops.add(incident.id)
        elif incident.kind == "preempted" and incident.id not in self._stops:
            self.violated("safety: a job that was not stopping was reported as preempted")
        elif incident.action != "warned" and incident.kind != "preempted":
            self.violated("safety: a healthy job got a verdict", f"{incident.kind}: {incident.summary}")

    def _check_signal(self, process):
        if not process.launch.broken or process.is_bystander:
            self.violated("safety: a process of a healthy launch was signalled")
