"""Random scenarios of a job that sends readings: it is disturbed, trains wrongly, recovers and is launched again."""

from collections import defaultdict

from simulator.readings import PARAMETERS, Layout, ReadingLaunch
from simulator.scale import recorded_reviews
from simulator.stories import MeshStory
from simulator.training import JobSpec
from watchdog.core.limits import Limits
from watchdog.core.verdicts import CHECK_KINDS, DIVERGED, NONFINITE, SAME_DATA

LIMITS = Limits(node_lost=8, grace=1)
FOUND_S = 15  # From a fault until every node has the warning, if nothing is disturbed.
_HEALED_S = 90  # The same from the end of a disturbance, or with packet loss. Retries may have backed off.


class CheckStory(MeshStory):
    """One seed's scenario. It takes its disturbances from `MeshStory`."""

    NODES = (2, 3, 4, 5, 5, 6)

    def patches(self):
        return [recorded_reviews(self.record_review)]

    def begin(self):
        world, nodes = self.world, len(self.machines)
        rng, per_node = self.rng, self.rng.choice([1, 2, 2, 4] if nodes > 3 else [2, 4])
        size = nodes * per_node
        self.spec = JobSpec("job", "master", size, LIMITS, tuple(machine.address for machine in world.machines))
        self.layout = Layout(
            rng.choice([shards for shards in (1, 1, 2, 4) if size % shards == 0 and size >= 4 * shards])
        )
        self.step_s, self.end_on = rng.choice([0.1, 0.3, 0.65, 1.2, 2.6]), rng.choice([(), (), tuple(CHECK_KINDS)])
        # One node may be unlike the others, if enough ranks are left to make a majority.
        self.odd = rng.choice(self.machines) if nodes >= 5 and rng.random() < 0.5 else None
        self.released = self.odd if rng.random() < 0.5 else None
        if self.released:
            self.released.is_released = True
        world.log(f"{size} ranks, {self.layout}, steps of {self.step_s} s, end_on {self.end_on}")
        world.log(f"without readings: {self.odd and self.odd.name}; released: {bool(self.released)}")
        world.recorded, self.on_review = self.record_incident, None
        self.allowed_ids, self.attempt_id, self.strangers = set(), None, 0
        self.launch_anew()

    def launch_anew(self):
        self.world.log(f"launch on {[machine.name for machine in self.machines]}")
        self.faults = {}  # By kind: the ranks to blame. An entry stays when its fault ends.
        self.ids, self.reviews, self.is_calm = defaultdict(set), 0, True
        options = {"stagger_s": self.rng.choice([0, 1]), "import_s": self.rng.choice([0, 1.5])}
        silent = [self.odd] if self.odd and not self.released else []
        self.launch = ReadingLaunch(
            self.world, self.spec, list(self.machines), self.step_s, self.layout, silent, self.end_on, **options
        )

    @property
    def checking(self):
        return [machine for machine in self.machines if not machine.is_released]

    @property
    def reading_ranks(self):
        return [process.slot for process in self.launch.processes if process.machine is not self.odd]

    def open_on(self, machine, kind):
        job = machine.daemon and machine.daemon.jobs.get(self.spec)
        return job and job.checks.warnings.incidents.get(kind)

    # Safety.

    def record_incident(self, incident):
        if incident.kind in CHECK_KINDS and incident.id not in self.allowed_ids:
            state = "resolved" if incident.resolved else incident.action
            self.world.log(f"{incident.node}: {incident.id} {state}: {incident.headline[:110]}")
            if incident.kind not in self.faults:
                self.world.fail(AssertionError(f"safety: {incident.kind} without that fault"))
            if incident.is_warning:
                self.ids[incident.kind].add(incident.id)

    def record_review(self, job):
        self.world.log(f"{job.host.node} reviews")
        self.reviews += 1
        # A restarted daemon that has reached no other draws an id for the attempt, and so for its incidents too.
        self.strangers += self.attempt_id not in job.current.random_ids
        if not (self.faults or self.allowed_ids):
            self.world.fail(AssertionError("safety: a healthy job was reviewed"))
        if self.on_review:
            self.on_review(job)

    # Faults. Each returns its kind, the ranks to blame, and a function that ends it.

    def set(self, name, value):
        before = getattr(self.launch, name)
        setattr(self.launch, name, value)
        return lambda: setattr(self.launch, name, before)

    def one_rank_drifts(self):
        rank = self.rng.choice(self.reading_ranks)
        return DIVERGED, {rank}, self.set("drifting", [rank])

    def no_gradients_are_exchanged(self):
        return DIVERGED, set(), self.set("drifting", range(self.spec.world_size))

    def one_seed_everywhere(self):
        blamed = set(self.reading_ranks) if self.odd else set()
        return SAME_DATA, blamed, self.set("data_of", lambda rank: 0)

    def one_loss_is_nan(self):
        rank = self.rng.choice(self.reading_ranks)
        return NONFINITE, {rank}, self.set("nan_rank", rank)

    # What else happens around a fault. Each returns a function that undoes it.

    def nothing(self):
        return lambda: None

    def disturbed(self):
        """Disturb some daemons, or the network. One daemon always keeps what it knows, as `check_ids` needs."""
        self.is_calm = False
        return self.disturb()

    def reviewer_is_lost(self):
        self.is_calm, undos = False, []

        def lose(machine):
            self.world.log(f"{machine.name} loses its daemon")
            if self.rng.random() < 0.5:
                undos.append(machine.start_daemon)
                machine.kill_daemon()
            else:
                undos.append(machine.daemon.loop.thaw)
                machine.daemon.loop.freeze()

        def on_review(job):
            machine, self.on_review = next(one for one in self.machines if one.name == job.host.node), None
            self.world.timeline.after(self.rng.uniform(0, 0.05), lose, machine)

        def undo():
            self.on_review = None
            self.wait(0.05)
            for one in undos:
                one()

        self.on_review = on_review
        return undo

    # Episodes.

    def healthy(self):
        undo = self.disturb()
        self.wait(self.rng.uniform(0, 25))
        undo()
        self.settle()

    def allowed_s(self):
        network = self.world.network
        return FOUND_S if self.is_calm and not (network.loss or network.straggling) else _HEALED_S

    def trains_wrongly(self, faults):
        """Start one of these faults, wait until every node knows it, and return its kind and what ends it."""
        undo = self.do([self.nothing, self.disturbed, self.disturbed, self.reviewer_is_lost])
        reviews, self.launch.broken = self.reviews, bool(self.end_on)
        kind, self.faults[kind], end = self.do(faults)
        if not self.is_calm:
            self.wait(self.rng.uniform(0, 25))
        undo()
        blamed = self.faults[kind]

        def is_known(machine):
            incident = self.open_on(machine, kind)
            return incident and {culprit.rank for culprit in incident.culprits} == blamed

        if self.end_on:
            assert self.wait(self.allowed_s() + 1, lambda: not self.launch.living()), "liveness: the job was not ended"
            self.check_verdict(kind, blamed)
        else:
            is_found = self.wait(self.allowed_s(), lambda: all(map(is_known, self.checking)))
            assert is_found, f"liveness: not every node has {kind}\nwith ranks {blamed}"
            self.check_warning(kind)
        limit = 1 if self.allowed_s() == FOUND_S and not self.released else 2 * len(self.machines) + 4
        assert self.reviews - reviews <= limit, f"safety: too many reviews for one fault\n{self.reviews - reviews}"
        return kind, end

    def check_ids(self, kind):
        assert 1 <= len(self.ids[kind]) <= 1 + self.strangers, f"safety: one fault has several ids\n{self.ids[kind]}"

    def check_warning(self, kind):
        def ids():
            return {incident and incident.id for incident in (self.open_on(one, kind) for one in self.checking)}

        assert self.wait(30, lambda: len(ids()) == 1), "liveness: the nodes keep different ids"
        self.check_ids(kind)
        if kind == DIVERGED and self.allowed_s() == FOUND_S:
            assert PARAMETERS[-1] in self.open_on(self.checking[0], kind).headline, "blame: the wrong parameter"

    def check_verdict(self, kind, blamed):
        self.wait(0.5)
        for process in self.launch.processes:
            finding = process.ended_by[1].verdict.finding
            assert finding.new_kind == kind or not self.is_calm, f"blame: the wrong kind of verdict\n{finding}"
            culprits = {culprit.rank for culprit in finding.culprits}
            assert self.allowed_s() > FOUND_S or culprits == blamed, f"blame: the wrong ranks\n{finding}"

    def recovers(self, kind, end):
        undo = self.do([self.nothing, self.disturbed])
        end()
        self.wait(self.rng.uniform(0, 25))
        undo()
        if kind != NONFINITE and self.odd:
            return  # Weights and losses count as sound again only once every rank has been compared.

        def is_resolved(machine):
            job = machine.daemon.jobs.get(self.spec)
            return job and job.checks.warnings.state.latest.get(kind) and not self.open_on(machine, kind)

        assert self.wait(2 * _HEALED_S, lambda: all(map(is_resolved, self.checking))), f"liveness: {kind} stays open"
        self.settle()
        self.check_ids(kind)

    def relaunch_healthy(self):
        """Launch again, perhaps without a node that later wakes with its old ranks, readings and warnings."""
        old, self.lost = self.launch, None
        old.broken = True
        if self.spares and old.living() and self.rng.random() < 0.4:
            self.lost = self.rng.choice([machine for machine in self.machines if machine is not self.odd])
            self.world.log(f"{self.lost.name} freezes")
            self.lost.freeze()
        for process in old.living():
            self.world.timeline.after(self.rng.uniform(0, 0.3), process.end, -15)
        self.wait(0.3 + self.rng.choice([0, 3]))
        self.allowed_ids |= {one for daemon in self.world.daemons for one in daemon.incidents} | {"leftovers"}
        self.relaunch()
        self.train(self.rng.uniform(0, 8))
        if self.lost:
            self.world.log(
                f"{self.lost.name} wakes{' with a new daemon' if (is_new := self.rng.random() < 0.5) else ''}"
            )
            if is_new:
                self.lost.kill_daemon()
                self.lost.start_daemon()
            self.lost.thaw()
            self.wait(15)
            for process in old.living():
                process.end(0)
        self.settle()
        self.wait(10)
        assert len(self.launch.living()) == self.spec.world_size, "safety: the healthy launch was ended"
        is_warned = any(self.open_on(machine, kind) for machine in self.machines for kind in CHECK_KINDS)
        assert not is_warned, "safety: the healthy launch has a warning"

    def play(self):
        self.begin()
        if self.rng.random() < 0.25:
            late = self.rng.choice(self.machines)
            self.world.log(f"{late.name} joins late")
            late.kill_daemon()
            self.wait(self.rng.uniform(3, 20))
            late.start_daemon()
        self.settle()
        self.attempt_id = self.machines[0].daemon.jobs[self.spec].current.id.random_id
        self.wait(self.rng.uniform(0, 15))
        if self.rng.random() < 0.5:
            self.do([self.healthy])
            self.is_calm = False
        kind, end = self.trains_wrongly(
            [self.one_rank_drifts, self.no_gradients_are_exchanged, self.one_seed_everywhere, self.one_loss_is_nan]
        )
        if not self.end_on:
            self.settle()
            if kind == NONFINITE or self.rng.random() < 0.3:
                self.world.log("recovers")
                self.recovers(kind, end)
                self.is_calm = False
            others = {
                DIVERGED: self.one_rank_drifts,
                SAME_DATA: self.one_seed_everywhere,
                NONFINITE: self.one_loss_is_nan,
            }
            self.trains_wrongly([fault for other, fault in others.items() if other != kind])
            self.settle()
        self.do([self.relaunch_healthy])
