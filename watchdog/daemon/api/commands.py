"""Answers to `meshdog status` and the other commands. A user sees into, and acts on, only their own jobs."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from watchdog.core import fmt
from watchdog.core.mesh.wire import Purpose
from watchdog.core.report import evidence, overview
from watchdog.core.verdicts import Cause, Finding, Kind
from watchdog.daemon.api.overview_cache import OverviewCache, incident_in_brief
from watchdog.daemon.api.status import StatusPoller, hardware_status, id_of, with_verdict
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import REST_PER_WORK
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.control.shown_jobs import shown_jobs
from watchdog.daemon.incidents import incident_files
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.job import roll_call
from watchdog.daemon.net.unix_messages import Command
from watchdog.daemon.ranks.rank import Host

log = logging.getLogger(__name__)
ANYBODY = -1
_JOBS_AT_A_STRETCH = 4
_LATEST_INCIDENTS = 20


class Commands:
    def __init__(self, host: Host, registry: Registry, store: Store, problems: SetupProblems) -> None:
        self._host, self._registry, self._store, self._problems = host, registry, store, problems
        self._surveys: WeakKeyDictionary[JobController, StatusPoller] = WeakKeyDictionary()
        self._boards: WeakKeyDictionary[JobController, OverviewCache] = WeakKeyDictionary()
        self._turns: dict[tuple[int, bool], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, command: Command, uid: int) -> dict[str, Any]:
        try:
            return {"result": await self._run(command, uid)}
        except RequestError as error:
            return {"error": str(error)}
        except OSError as error:
            advice = "check its limits on open files and processes, and try again"
            return {"error": f"the daemon could not answer: {error.strerror or error}; {advice}"}
        except Exception:
            log.exception("internal error in the command %r", command.name)
            return {"error": "the daemon failed with an internal error; its log has the details"}

    async def _run(self, command: Command, uid: int) -> object:
        if command.name == "status":
            return await self.status(uid)
        # One at a time, with a rest after, so that a flood delays only its own user. No kill queues behind a watch.
        async with self._turns[uid, command.name == "overview"]:
            began = time.thread_time()
            result = await self._run_in_turn(command, uid)
            await asyncio.sleep(min((time.thread_time() - began) * REST_PER_WORK, 1))
        return result

    async def _run_in_turn(self, command: Command, uid: int) -> object:
        if command.name == "overview":
            return await self.overview(uid)
        if command.name == "incidents":
            return self.incidents(uid)
        if command.name == "explain":
            readable = [each for each in self._store.all() if uid in (0, each.uid) or not each.job]
            found = incident_files.find(readable, command.target)
            return (await self._store.whole(found)).shown(evidence=True)
        if command.name == "stacks":
            return {"jobs": [await _stacks(job) for job in self._choose(command.target, uid)]}
        if command.name == "release-gpus":
            return await self._release_gpus(command.seconds, uid)
        if command.name not in ("pause", "resume", "kill"):
            raise RequestError(f"this daemon has no command {command.name!r}; upgrade and restart it")
        job, *others = self._choose(command.target, uid)
        if others:
            names = ", ".join(f"{each.name} ({id_of(each)})" for each in (job, *others))
            raise RequestError(f"several jobs match: {names}; name one, or give its id")
        if command.name == "kill":
            _kill(job, command.reason, uid)
        else:
            job.pause(command.seconds if command.name == "pause" else 0)
        return {"job": job.name, "id": id_of(job)}

    async def _release_gpus(self, seconds: float, uid: int) -> dict[str, Any]:
        if uid not in (0, os.geteuid()):
            raise RequestError("only root, or the user who runs the daemon, may release the GPUs")
        if not seconds:
            self._host.hardware.open_gpus()
            return {"node": self._host.node}
        for job in self._registry.jobs.values():
            uses_gpus = any(rank.alive and rank.gpus.uuids for rank in job.ranks.values())
            if uses_gpus and job.state.paused_until < time.monotonic() + seconds:
                raise RequestError(
                    f"job {job.name} uses GPUs here, and without NVML its work on them would look idle;"
                    f" let it end, or first run `meshdog pause {id_of(job)}` for longer than the release"
                )
        if not await self._host.hardware.release_gpus(seconds):
            raise RequestError("the GPUs are still open, since NVML is slow or hangs; try again, or else reboot")
        return {"node": self._host.node}

    def _choose(self, target: str | None, uid: int) -> list[JobController]:
        running = [j for j in self._registry.jobs.values() if j.current.living() or j.state.others_alive]
        named = [job for job in running if target in (None, job.name, id_of(job))]
        own = [job for job in named if uid in (0, job.key.uid)]
        if not named:
            raise RequestError(f"no job{f' {target!r}' * bool(target)} is running here; `meshdog status` lists them")
        if not own:
            raise RequestError("that job belongs to another user; ask its owner or root")
        return own

    async def status(self, uid: int) -> dict[str, Any]:
        jobs = list(self._registry.jobs.values())
        found = await _read_each(jobs, lambda job: self._surveys.setdefault(job, StatusPoller()).take(job))
        shown = [with_verdict(each, job, uid) for job, each in zip(jobs, found, strict=True) if each is not None]
        hardware = hardware_status(self._host.hardware.report(time.monotonic()))
        return {"node": self._host.node, "jobs": shown, "troubles": self._problems.current, **hardware}

    async def overview(self, uid: int) -> dict[str, Any]:
        """All that a live view shows, small enough to be asked for again and again."""
        jobs = shown_jobs(self._registry.jobs.values())
        found = await _read_each(jobs, lambda job: self._boards.setdefault(job, OverviewCache()).read(job))
        stored = self._store.all()
        return {
            "node": self._host.node,
            "time": time.time(),
            "jobs": [with_verdict(each, job, uid) for job, each in zip(jobs, found, strict=True) if each is not None],
            "troubles": self._problems.current,
            "machine": overview.machine(self._host.hardware.report(time.monotonic())),
            "incidents": [incident_in_brief(each, uid in (0, each.uid)) for each in stored[-_LATEST_INCIDENTS:]],
            "incidents_stored": len(stored),
        }

    async def node(self, job_id: str, name: str) -> dict[str, Any]:
        """One node's share of a job. Raises RequestError."""
        job = next((each for each in self._registry.jobs.values() if id_of(each) == job_id), None)
        if job is None:
            raise RequestError("no job has that id here; api/v1/overview lists them")
        return await self._boards.setdefault(job, OverviewCache()).node(job, name)

    def incidents(self, uid: int) -> list[dict[str, Any]]:
        return [each.shown(private=uid in (0, each.uid)) for each in self._store.all()]


async def _read_each(
    jobs: list[JobController], read: Callable[[JobController], Awaitable[dict[str, Any] | None]]
) -> list[dict[str, Any] | None]:
    """Read all the jobs side by side, but begin only a few on each pass of the loop, which also judges."""
    reading = []
    for count, job in enumerate(jobs, 1):
        reading.append(asyncio.ensure_future(read(job)))
        if count % _JOBS_AT_A_STRETCH == 0:
            await asyncio.sleep(0)
    return await asyncio.gather(*reading)


async def _stacks(job: JobController) -> dict[str, Any]:
    view = (await roll_call.call_roll(job, Purpose.STACKS)).view
    return {"job": job.name, "id": id_of(job), "evidence": msgspec.to_builtins(evidence.gather(view))}


def _kill(job: JobController, reason: str, uid: int) -> None:
    if job.current in job.endings and job.endings[job.current].observed:
        job.state.attempts.rearm()
    headline = f"uid {uid} ran `meshdog kill` on {job.host.node}"
    finding = Finding(Kind.MANUAL, headline, detail=fmt.printable(reason, 240), cause=Cause.OPERATOR, restart=False)
    job.condemn(finding, job.current)
