"""Finds a job's other nodes: through its rendezvous host, its launcher's list of hosts, and `--peer`."""

import asyncio

from watchdog.core.mesh.wire import Address
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import clock, may_fail, spawn
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.peer_diagnosis import keep_diagnosing
from watchdog.daemon.job.split_jobs import warn_if_split
from watchdog.daemon.job.startup_checks import keep_comparing
from watchdog.daemon.net.hosts import comparable_name, is_loopback, own_names, resolve
from watchdog.daemon.net.mesh_transport import MeshTransport

_LOOK_UP_INTERVAL_S = 10  # A Kubernetes service gains addresses as pods start. A name with none is tried each second.


class Discovery:
    """Runs one background search for each job that has more than one rank, and says if a job stays split."""

    def __init__(self, settings: Settings, mesh: MeshTransport, problems: SetupProblems) -> None:
        self._settings, self._mesh, self._problems = settings, mesh, problems
        self._searches: dict[JobController, tuple[asyncio.Task[None], tuple[str, ...]]] = {}
        self._paused: dict[JobController, tuple[str, ...]] = {}  # The hosts of each job that has been dormant.
        self._split_checks: dict[JobController, asyncio.Task[None]] = {}

    def start(self, job: JobController, hosts: tuple[str, ...]) -> None:
        """Start searching for a new job's peers. `hosts` are those that its launcher lists."""
        self._split_checks[job] = spawn(warn_if_split(job))
        if job.key.world_size > 1:
            self._add_host_names(job, [])
            self._searches[job] = (spawn(self._search(job, hosts)), hosts)

    def configure(self, settings: Settings) -> None:
        before, self._settings = self._settings, settings
        for job, (task, hosts) in list(self._searches.items()) if settings.peers != before.peers else ():
            task.cancel()
            self._searches[job] = (spawn(self._search(job, hosts)), hosts)

    def pause_dormant(self) -> None:
        """Stop the searches of dormant jobs. Each would wake the event loop every second."""
        for job in [job for job in self._searches if job.is_dormant]:
            task, self._paused[job] = self._searches.pop(job)
            task.cancel()

    def resume(self, job: JobController) -> None:
        """Search again for the peers of a job that has a new rank, if its search was paused."""
        if (hosts := self._paused.pop(job, None)) is not None:
            self._searches[job] = (spawn(self._search(job, hosts)), hosts)

    def stop(self, job: JobController) -> None:
        self._paused.pop(job, None)
        if job in self._split_checks:
            self._split_checks.pop(job).cancel()
        if job in self._searches:
            self._searches.pop(job)[0].cancel()

    def _add_host_names(self, job: JobController, addresses: list[str]) -> None:
        """Add the rendezvous host's name and its resolved `addresses` to the names that identify this job to peers.

        If that host is this machine, also accept this machine's other names, since peers may know it by any of them.
        """
        if host := job.key.host:
            names = [comparable_name(name, job.key.network) for name in (host, *addresses[:3])]
            job.gossip.hosts = tuple(dict.fromkeys((*names, *job.gossip.hosts)))[:6]
            job.host_names.update(names)
            if host == "localhost" or (not is_loopback(host) and any(map(is_loopback, addresses))):
                job.host_names |= own_names(self._settings.node, self._mesh.address[0], job.key.network)

    async def _search(self, job: JobController, hosts: tuple[str, ...]) -> None:
        """Keep resolving the job's hosts into seeds (addresses to join the mesh at), and checking for missing peers."""
        master = (job.key.host, 0)
        ports = self._mesh.ports or (self._mesh.address[1],)
        targets = dict.fromkeys((master, *self._settings.peers, *((host, 0) for host in hosts)))
        found: dict[Address, list[Address]] = {target: [] for target in targets}

        def seeds() -> list[Address]:
            """Return the addresses found so far, with the most likely port first."""
            known = dict.fromkeys(seed for many in found.values() for seed in many if seed != self._mesh.address)
            return sorted(known, key=lambda seed: ports.index(seed[1]) if seed[1] in ports else 0)

        async def look_up(target: Address) -> list[str]:
            addresses = await resolve(target[0], job.key.uid)
            if target == master:
                self._add_host_names(job, addresses)
            tried = (target[1],) if target[1] else ports
            reachable = [(host, port) for host in addresses if self._mesh.can_reach(host) for port in tried]
            if reachable or not job.state.incomplete:
                self._problems.clear(target[0])
            else:
                why = "is out of reach from --bind; give a key, and widen --bind" if addresses else "has no address"
                self._problems.report(target[0], f"mesh: {target[0]!r} {why}")
            if reachable and reachable != found.get(target):
                found[target] = reachable
                job.gossip.seeds = seeds()
                job.gossip.contact_peers_soon(clock())
                job.tick()
            return addresses

        async def keep_looking_up(target: Address) -> None:
            while True:
                addresses = []
                with may_fail("look up a job's other nodes"):
                    addresses = await look_up(target)
                await asyncio.sleep(_LOOK_UP_INTERVAL_S if addresses else 1)

        look_ups = (keep_looking_up(target) for target in targets if target[0])
        await asyncio.gather(keep_diagnosing(job, self._problems), keep_comparing(job), *look_ups)
