"""Random scenarios: a seed chooses a cluster, a network, and a few disturbances and faults. Each outcome is checked."""

from simulator.story import Story
from simulator.training import JobSpec, Launch
from watchdog.core.limits import Limits
from watchdog.core.samples import Abort, Error, Phase

LIMITS = Limits(deadlock=1, node_lost=4, stall=3, uneven=6, busy=20, startup=20, teardown=20, grace=1)
# A daemon that is cut off just as its job stops stepping looks like a lost node, so the two events are this far apart.
_APART_S = 2.5
_BROKEN_CONNECTION = Error("RuntimeError", "Connection closed by peer", origin="collective")


class MeshStory(Story):
    """One seed's scenario: a job that is launched, disturbed, broken and launched again."""

    NODES, SPARES, IS_OFTEN_LOSSY = (2, 2, 3, 3, 4, 5, 8), 1, True

    def begin(self):
        world, nodes = self.world, len(self.machines)
        seeds = tuple(machine.address for machine in world.machines[: self.rng.choice([2, 99])])
        self.spec = JobSpec("job", "master", nodes * self.rng.choice([1, 2]), LIMITS, seeds)
        # A second job on the same machines, which differs only in its rendezvous host.
        if nodes == 2 or self.rng.random() < 0.2:
            neighbour = JobSpec("job", "another master", self.spec.world_size, LIMITS, seeds)
            self.neighbour = Launch(world, neighbour, list(self.machines), 0.2)
        else:
            self.neighbour = None
        self.launch_anew()

    def launch_anew(self, late_s=None):
        self.world.log(f"launch on {[machine.name for machine in self.machines]}")
        stagger_s, import_s = self.rng.choice([0, 0.05, 1]), self.rng.choice([0, 0.05, 1.5])
        step_s = self.rng.uniform(0.05, 0.3)
        workers, helpers = self.rng.choice([0, 2]), self.rng.random() < 0.3
        options = (step_s, stagger_s, import_s, workers, helpers, late_s)
        self.launch = Launch(self.world, self.spec, list(self.machines), *options)

    def train(self, seconds=_APART_S):
        launch, before = self.launch, self.launch.steps
        assert self.wait(10, lambda: launch.steps > before), "liveness: the job does not train"
        self.wait(seconds)

    def is_whole(self):
        jobs = [machine.daemon.jobs.get(self.spec) for machine in self.machines]
        return all(job and not job.state.incomplete and not self._doubts(job) for job in jobs)

    def _doubts(self, job):
        members = job.state.members
        ids = {
            machine.daemon.jobs[self.spec].state.member_id
            for machine in self.machines
            if self.spec in machine.daemon.jobs
        }
        return any(peer not in members.by_id or peer in members.not_alive_since for peer in ids - {job.state.member_id})

    def settle(self):
        self.train(1)
        assert self.wait(30, self.is_whole), "liveness: the mesh did not form again"
        self.wait(1)

    def some(self):
        return self.rng.sample(self.machines, self.rng.randint(1, len(self.machines) - 1))

    # Disturbances of the daemons and their network. Each returns a function that undoes it.

    def disturb(self, may_cut=True):
        choices = [self.kill_daemons, self.stop_daemons, self.freeze_daemons, self.starve_daemons]
        undo = self.do([*choices, self.cut_gossip, self.cut_one_way] if may_cut else choices)
        return lambda: (self.world.log("undone"), undo())

    def kill_daemons(self):
        chosen = self.some()
        for machine in chosen:
            machine.kill_daemon()
        return lambda: [machine.start_daemon() for machine in chosen]

    def stop_daemons(self):
        chosen = self.some()
        for machine in chosen:
            machine.daemon.loop.call_soon(machine.daemon.shut_down)
        self.wait(0.001)
        return lambda: [machine.start_daemon() for machine in chosen]

    def freeze_daemons(self):
        chosen = self.some()
        for machine in chosen:
            machine.daemon.loop.freeze()
        return lambda: [machine.daemon.loop.thaw() for machine in chosen if not machine.frozen]

    def starve_daemons(self):
        meshes = [machine.daemon.mesh for machine in self.some()]
        for mesh in meshes:
            mesh.is_short = True
        return lambda: [setattr(mesh, "is_short", False) for mesh in meshes]

    def cut_gossip(self):
        return self.world.cut(self.some())

    def cut_one_way(self):
        return self.world.cut(self.some(), one_way=True)

    # Healthy episodes.

    def pause(self):
        process = self.rng.choice(self.launch.processes)
        declared = self.rng.random() < 0.5
        self.world.log(f"rank {process.slot} {'enters a phase' if declared else 'evaluates'}")

        def be(paused):
            process.working, process.phase = paused and not declared, Phase("save", 30) if paused and declared else None
            process.phase_changes += declared
            process.pauses += not paused

        be(True)
        return lambda: be(False)

    def disturbed_while_training(self):
        undo = self.disturb()
        self.wait(self.rng.uniform(0, 1.5 * LIMITS.node_lost))
        undo()

    def disturbed_and_paused(self):
        undos = []
        for begin in self.rng.sample([self.disturb, self.pause], 2):
            undos.append(begin())
            self.wait(_APART_S)
        self.wait(LIMITS.node_lost)
        for undo in self.rng.sample(undos, 2):
            undo()
            self.wait(self.rng.uniform(0, 2))

    def daemons_lost_as_a_pause_begins(self):
        undos = []
        for begin in self.rng.sample([lambda: self.disturb(may_cut=False), self.pause], 2):
            undos.append(begin())
            self.wait(self.rng.uniform(0, 0.6))
        self.wait(2.5 * LIMITS.node_lost)
        for undo in self.rng.sample(undos, 2):
            undo()
            self.wait(self.rng.uniform(0, 2))

    def suspended(self):
        for machine in self.machines:
            machine.freeze()
        self.wait(self.rng.uniform(3, 60))
        for machine in self.rng.sample(self.machines, len(self.machines)):
            machine.thaw()
            self.wait(self.rng.uniform(0, 8 / len(self.machines)))

    def finished(self):
        """The ranks exit with 0 although their hooks recorded another status, while one still saves the model."""
        first, *others = self.rng.sample(self.launch.processes, len(self.launch.processes))
        first.working = True
        for process in others:
            process.hook_status = 2
            process.end(0)
        self.wait(3 * LIMITS.deadlock)
        first.end(0)
        self.lost = None
        self.relaunch()

    def replayed(self):
        for source, target, packet in self.recording:
            self.world.timeline.after(self.rng.uniform(0, 1), self.world.network.deliver, source, target, packet)
        self.wait(1)

    # Faults. Each returns the kind and the ranks that must be blamed, if the mesh is undisturbed.

    def crash(self):
        process = self.rng.choice(self.launch.processes)
        process.end(-9)
        return "crash", {process.slot}

    def crash_after_its_victims(self):
        cause, *others = self.rng.sample(self.launch.processes, len(self.launch.processes))
        for process in others:
            self.world.timeline.after(self.rng.uniform(0, 0.03), self.fail, process, _BROKEN_CONNECTION)
        self.world.timeline.after(0.015, self.fail, cause, Error("ValueError"))
        return "crash", {cause.slot}

    def fail(self, process, error):
        process.error = error
        process.machine.notice(process)
        self.world.timeline.after(0.5, process.end, 1)

    def abort_for_good(self):
        process = self.rng.choice(self.launch.processes)
        process.abort = Abort("the data is bad", restart=False)
        process.machine.notice(process)
        self.world.timeline.after(0.5, process.end, 76)
        return "abort", {process.slot}

    def hang(self):
        process = self.rng.choice(self.launch.processes)
        process.hung = True
        return "hang", {process.slot}

    def lose_a_node(self):
        self.lost = self.rng.choice(self.machines)
        self.lost.freeze()
        return "node_lost", {process.slot for process in self.launch.on(self.lost)}

    def split(self):
        self.side = self.some()
        self.heal = self.world.cut(self.side)
        return "node_lost", None

    def broken(self):
        launch, self.lost, self.side, self.heal = self.launch, None, [], None
        undo = self.disturb() if self.rng.random() < 0.4 else None
        self.wait(self.rng.uniform(0, 2) if undo else 0)
        launch.broken = True
        self.rng.choice(launch.processes).ignores_sigterm = self.rng.random() < 0.2
        faults = [self.crash, self.crash_after_its_victims, self.abort_for_good, self.hang]
        kind, culprits = self.do([*faults, self.lose_a_node, self.split])
        if self.neighbour and (self.lost or self.side):
            self.neighbour.broken, self.neighbour = True, None
        if undo:
            self.wait(self.rng.uniform(0, 6))
            undo()
        calm = not undo and not self.world.network.loss and not self.world.network.straggling
        allowed_s = LIMITS.node_lost + LIMITS.grace + 4 if calm else LIMITS.busy + 30
        assert self.wait(allowed_s, lambda: not launch.living()), "liveness: a broken launch was not ended"
        if calm:
            self.check_relatives(launch, ends_launchers=kind == "abort")
        self.recording = list(self.world.network.recording)
        hurried = not self.heal and self.rng.random() < 0.5
        if hurried:
            self.relaunch()
        self.check_verdicts(launch, (kind, culprits) if calm else None, was_signalled=bool(undo))
        if self.heal:
            self.heal()
        if not hurried:
            self.wait(self.rng.choice([0, 0, 0, 3, 125 * (self.rng.random() < 0.2)]))
            self.relaunch()
        if self.lost:
            self.return_from_the_dead(launch)

    def check_relatives(self, launch, ends_launchers):
        workers = [child for process in launch.processes for child in process.children if not child.machine.frozen]
        assert self.wait(1, lambda: all(child.status is not None for child in workers)), "liveness: a worker was left"
        assert {launcher.status is not None for launcher in launch.launchers} == {ends_launchers}, (
            "safety: wrong launchers ended"
        )

    def check_verdicts(self, launch, expected, was_signalled):
        self.wait(0.5)
        for side in filter(None, (self.side, [machine for machine in launch.machines if machine not in self.side])):
            ended = [process for process in launch.processes if process.ended_by and process.machine in side]
            history = [attempt for daemon, attempt in (process.ended_by for process in ended) if daemon.running]
            if was_signalled and not any(machine.address in self.spec.seeds and not machine.frozen for machine in side):
                continue  # Restarted daemons have no way to find each other.
            agreed = self.wait(15, lambda history=history: len({attempt.verdict.tag for attempt in history}) <= 1)
            assert agreed, "liveness: one side has two verdicts"
            if expected and history:
                finding, (kind, culprits) = history[0].verdict.finding, expected
                culprits = culprits or {process.slot for process in launch.processes if process.machine not in side}
                found = finding.kind.value, {blamed.rank for blamed in finding.culprits}
                assert found == (kind, culprits), f"blame: the wrong verdict for a {kind}\n{finding}"

    def relaunch(self):
        if self.lost:
            self.machines[self.machines.index(self.lost)] = self.spares.pop()
        if self.rng.random() < 0.3:
            self.rng.shuffle(self.machines)
        if self.rng.random() < 0.2:
            self.world.log("fresh daemons, as sidecars are")
            self.restart_daemons(self.machines)
        self.launch_anew()

    def restart_daemons(self, machines):
        for machine in machines:
            machine.kill_daemon()
            machine.start_daemon()

    def return_from_the_dead(self, old):
        self.wait(self.rng.uniform(0, 4))
        if not self.lost.daemon.jobs:
            self.settle()  # Its daemon knows no job, so its old ranks could pass for the new launch's.
        self.world.log(f"{self.lost.name} wakes")
        self.lost.thaw()
        if self.rng.random() < 0.5:
            process = old.on(self.lost)[0]
            self.world.timeline.after(self.rng.uniform(0, 2), self.fail, process, Error("RuntimeError"))
        assert self.wait(LIMITS.busy + 30, lambda: not old.living()), "liveness: leftovers were not ended"
        self.spares.append(self.lost)

    def lost_before_the_first_step(self):
        for process in self.launch.processes:
            process.end(0)
        self.launch_anew()
        old = self.launch
        old.broken = True
        assert self.wait(5, lambda: sum(process.registered for process in old.processes) == self.spec.world_size)
        self.wait(self.rng.choice([0.01, 2]))
        self.lose_a_node()
        if self.neighbour:
            self.neighbour.broken, self.neighbour = True, None
        self.wait(self.rng.uniform(1, 6))
        for process in old.living():
            process.end(self.rng.choice([0, -15]))
        self.relaunch()
        self.train(1)
        # A rank that has never beaten is not timed while others beat, so it stays until it gives up by itself.
        for process in old.on(self.lost):
            self.world.timeline.after(self.rng.uniform(20, 25), self.fail, process, Error("TimeoutError"))
        self.return_from_the_dead(old)

    def restarted_by_the_launcher(self):
        """The launcher ends all ranks and starts them again, with no verdict first. The daemons may miss that."""
        old, self.lost = self.launch, None
        undo = self.disturb() if self.rng.random() < 0.4 else None
        old.broken = True
        for process in old.processes:
            self.world.timeline.after(self.rng.uniform(0, 0.3), process.end, self.rng.choice([-15, -15, -9]))
        self.wait(0.3)
        self.relaunch()
        if undo:
            self.wait(self.rng.uniform(0, 4))
            undo()

    def relaunched_before_one_node_has_ended(self):
        """The other nodes start again with new daemons, while one node's old ranks have yet to be killed."""
        old, slow = self.launch, self.rng.choice(self.machines)
        others = [machine for machine in self.machines if machine is not slow]
        old.broken = True
        for process in old.processes:
            if process.machine is not slow:
                process.end(-15)
        self.wait(self.rng.uniform(0.1, 0.5))
        self.restart_daemons(others)
        killed_s = self.rng.uniform(0, 2)
        self.world.log(f"{slow.name} has its ranks killed in {killed_s:.2f} s, and starts again after that")
        for process in old.on(slow):
            self.world.timeline.after(killed_s, process.end, -9)
        self.launch_anew(late_s={slow: killed_s})

    def play(self):
        self.begin()
        self.recording = []
        self.settle()
        healthy = [self.disturbed_while_training, self.disturbed_and_paused, self.suspended]
        healthy += [self.daemons_lost_as_a_pause_begins, self.finished]
        for _ in range(2):
            self.do([*healthy, self.restarted_by_the_launcher, self.lost_before_the_first_step, *[self.broken] * 5])
            if self.recording and self.rng.random() < 0.3:
                self.do([self.replayed])
            self.settle()
        if self.rng.random() < 0.2:
            self.do([self.relaunched_before_one_node_has_ended])
            self.settle()
        self.train()
