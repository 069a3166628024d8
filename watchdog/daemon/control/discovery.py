"""Finding a job's other nodes: through its rendezvous host, its launcher's list of hosts, and through `--peer`."""

import asyncio
from collections.abc import Iterable

from watchdog.core.mesh.wire import Address
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock, may_fail, spawn
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.peer_diagnosis import keep_diagnosing
from watchdog.daemon.job.startup_checks import keep_comparing
from watchdog.daemon.net.hosts import host_name, is_loopback, own_names, resolve
from watchdog.daemon.net.mesh_transport import MeshTransport

_LOOK_UP_INTERVAL_S = 10


class Discovery:
    def __init__(self, settings: Settings, mesh: MeshTransport, problems: SetupProblems) -> None:
        self._settings, self._mesh, self._problems = settings, mesh, problems
        self._looking: dict[JobController, tuple[asyncio.Task[None], tuple[str, ...]]] = {}

    def introduce(self, job: JobController, hosts: Iterable[str]) -> None:
        key = job.key
        if key.world_size > 1:
            self._name(job, [])
            hosts = tuple(hosts)
            self._looking[job] = (spawn(self._keep_looking(job, hosts)), hosts)

    def configure(self, settings: Settings) -> None:
        before, self._settings = self._settings, settings
        for job, (task, hosts) in list(self._looking.items()) if settings.peers != before.peers else ():
            task.cancel()
            self._looking[job] = (spawn(self._keep_looking(job, hosts)), hosts)

    def forget_all_but(self, jobs: Iterable[JobController]) -> None:
        for job in self._looking.keys() - set(jobs):
            self._looking.pop(job)[0].cancel()

    def _name(self, job: JobController, addresses: list[str]) -> None:
        if host := job.key.host:
            names = [host_name(each, job.key.network) for each in (host, *addresses[:3])]
            job.gossip.hosts = tuple(dict.fromkeys((*names, *job.gossip.hosts)))[:6]
            job.host_names.update(names)
            if host == "localhost" or (not is_loopback(host) and any(map(is_loopback, addresses))):
                job.host_names |= own_names(self._settings.node, self._mesh.address[0], job.key.network)

    async def _keep_looking(self, job: JobController, hosts: tuple[str, ...]) -> None:
        """Names are looked up again and again: a Kubernetes service gains addresses as pods start."""
        master = (job.key.host, 0)
        ports = self._mesh.ports or (self._mesh.address[1],)
        targets = dict.fromkeys((master, *self._settings.peers, *((host, 0) for host in hosts)))
        found: dict[Address, list[Address]] = {target: [] for target in targets}

        def seeds() -> list[Address]:
            """The likeliest first."""
            known = dict.fromkeys(each for many in found.values() for each in many if each != self._mesh.address)
            return sorted(known, key=lambda each: ports.index(each[1]) if each[1] in ports else 0)

        async def look_up(target: Address) -> list[str]:
            addresses = await resolve(target[0], job.key.uid)
            if target == master:
                self._name(job, addresses)
            tried = (target[1],) if target[1] else ports
            reachable = [(each, port) for each in addresses if self._mesh.reaches(each) for port in tried]
            if reachable or not job.state.incomplete:
                self._problems.clear(target[0])
            else:
                why = "is out of reach from --bind; give a key and bind wider" if addresses else "has no address"
                self._problems.note(target[0], f"mesh: {target[0]!r} {why}")
            if reachable and reachable != found.get(target):
                found[target] = reachable
                job.gossip.seeds = seeds()
                job.gossip.greet(clock())
                job.tick()
            return addresses

        async def keep_looking_up(target: Address) -> None:
            while True:
                addresses = []
                with may_fail("look up a job's other nodes"):
                    addresses = await look_up(target)
                await asyncio.sleep(_LOOK_UP_INTERVAL_S if addresses else 1)

        look_ups = (keep_looking_up(target) for target in targets if target[0])
        await asyncio.gather(keep_diagnosing(job, self._mesh, self._problems), keep_comparing(job), *look_ups)
