"""Answers `meshdog status` and the other commands. Only a job's owner and root may control it or see its stacks."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from watchdog.core import fmt
from watchdog.core.mesh.wire import Purpose
from watchdog.core.report import evidence, overview
from watchdog.core.report.job_entries import hardware_status
from watchdog.core.report.shown_state import with_real_progress
from watchdog.core.verdicts import Cause, Finding, Kind
from watchdog.daemon.api.incident_list import IncidentList
from watchdog.daemon.api.overview_cache import OverviewCache
from watchdog.daemon.api.save_commands import SaveCommands
from watchdog.daemon.api.shown_view import ShownViews
from watchdog.daemon.api.status import id_of, read_status, with_private_text
from watchdog.daemon.api.user_names import UserNames
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.low_priority import SharedCall, compute_in_order_for, give_way
from watchdog.daemon.base.setup_problems import SetupProblems
from watchdog.daemon.base.tasks import REST_PER_WORK
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.control.registry import Registry
from watchdog.daemon.control.shown_jobs import shown_jobs
from watchdog.daemon.incidents import incident_files
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.net.unix_messages import CliRequest
from watchdog.daemon.ranks.rank import Host
from watchdog.daemon.runs.run_log import RunLog

log = logging.getLogger(__name__)
ANYBODY = -1  # The uid used for HTTP clients. It owns no job, so it sees no private text.
_JOBS_PER_YIELD = 4
# Between two readings of the status. The shortest limits a flood, and is too short for a user to notice. The longest
# leaves time for two readings of a large job before the command line gives up.
_STATUS_REST_S = 0.05, 2.0
_Entries = list[tuple[JobController, dict[str, Any]]]


class Commands:
    """Runs the requests that arrive on the Unix socket or over HTTP, on behalf of the user `uid`."""

    def __init__(self, host: Host, registry: Registry, store: Store, problems: SetupProblems, runs: RunLog) -> None:
        self._runs = runs
        self._host, self._registry, self._store, self._problems = host, registry, store, problems
        self._statuses = SharedCall(self._read_statuses, *_STATUS_REST_S)
        self._overviews: WeakKeyDictionary[JobController, OverviewCache] = WeakKeyDictionary()
        self._views, self._names = ShownViews(), UserNames()
        self.incident_list = IncidentList(store, self._names)
        self._saves = SaveCommands()
        self._user_locks: dict[tuple[int, bool], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, command: CliRequest, uid: int) -> dict[str, Any]:
        """Run a command, and return the reply: {"result": ...} or {"error": ...}."""
        try:
            return {"result": await self._run_throttled(command, uid)}
        except RequestError as error:
            return {"error": str(error)}
        except OSError as error:
            advice = "check its limits on open files and processes, and try again"
            return {"error": f"the daemon could not answer: {error.strerror or error}; {advice}"}
        except Exception:
            log.exception("internal error in the command %r", command.name)
            return {"error": "the daemon failed with an internal error; its log has the details"}

    async def _run_throttled(self, command: CliRequest, uid: int) -> object:
        """Run one user's commands one at a time, with a rest after each, so that a flood delays only that user.

        `overview` has its own lock, so that a `kill` never waits behind a live view. All users share one `status`.
        """
        if command.name == "status":
            return await self.status(uid)
        if command.name == "save-result":  # It only waits, and must not keep a `kill` waiting.
            return {"jobs": await self._saves.results(command.request_id, uid)}
        async with self._user_locks[uid, command.name == "overview"]:
            began = time.thread_time()
            result = await self._dispatch(command, uid)
            await asyncio.sleep(min((time.thread_time() - began) * REST_PER_WORK, 1))
        return result

    async def _dispatch(self, command: CliRequest, uid: int) -> object:
        if command.name == "overview":
            return await self.overview(uid)
        if command.name == "incidents":
            return await self.incidents(uid)
        if command.name == "explain":
            readable = [incident for incident in self._store.all() if uid in (0, incident.uid) or not incident.job]
            found = incident_files.find(readable, command.target)
            return (await self._store.with_evidence(found)).to_dict(evidence=True)
        if command.name == "runs":
            return await self._runs.find_job(command.target, uid)
        if command.name == "stacks":
            return {"jobs": [await _stacks(self._views, job) for job in self._find_jobs(command.target, uid)]}
        if command.name == "release-gpus":
            return await self._release_gpus(command.seconds, uid)
        if command.name == "drain":
            return self._drain(command.request_id, uid)
        if command.name not in ("pause", "resume", "kill", "save"):
            raise RequestError(f"this daemon has no command {command.name!r}; upgrade and restart it")
        job, *others = self._find_jobs(command.target, uid, restarting_too=command.name == "kill")
        if others:
            names = ", ".join(f"{match.name} ({id_of(match)})" for match in (job, *others))
            raise RequestError(f"several jobs match: {names}; name one, or give its id")
        if command.name == "save":
            return {"jobs": self._saves.start([job], command.stop, command.request_id, uid)}
        if command.name == "kill":
            _kill(job, command.reason, uid)
        else:
            job.pause(command.seconds if command.name == "pause" else 0)
        return {"job": job.name, "id": id_of(job)}

    def _drain(self, request_id: str, uid: int) -> dict[str, Any]:
        """Ask every job that has a live rank here to save and stop."""
        jobs = [job for job in self._registry.jobs.values() if job.live_ranks]
        if any(uid not in (0, job.key.uid) for job in jobs):
            raise RequestError("other users have jobs on this node; drain it as root, or use `meshdog save --stop JOB`")
        return {"jobs": self._saves.start(jobs, True, request_id, uid)}

    async def _release_gpus(self, seconds: float, uid: int) -> dict[str, Any]:
        """Close NVML for `seconds`, or open it again if that is 0."""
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
                    f" wait for it to end, or first run `meshdog pause {id_of(job)}` for longer than the release"
                )
        if not await self._host.hardware.release_gpus(seconds):
            raise RequestError("the GPUs are still open, because NVML is slow or hung; try again, or else reboot")
        return {"node": self._host.node}

    def _find_jobs(self, target: str | None, uid: int, restarting_too: bool = False) -> list[JobController]:
        """Return the running jobs that `uid` may control, with the name or id `target` if one is given.

        Raise RequestError if there are none.
        """
        jobs, ended = self._registry.jobs.values(), self._host.awaits_restart if restarting_too else None
        running = [job for job in jobs if job.current.living() or job.state.others_alive or job.current is ended]
        named = [job for job in running if target in (None, job.name, job.address, id_of(job))]
        own = [job for job in named if uid in (0, job.key.uid)]
        if not named:
            what = f"no job {target!r}" if target else "no job"
            raise RequestError(f"{what} is running here; `meshdog status` lists this node's jobs")
        if not own:
            raise RequestError("that job belongs to another user; ask its owner or root")
        return own

    async def status(self, uid: int) -> dict[str, Any]:
        """Return the node's status, from roll calls that start after this call. Concurrent requests share them."""
        entries = await self._as_seen_by(uid, await self._statuses.result())
        hardware = hardware_status(self._host.hardware.report(time.monotonic()))
        return {"node": self._host.node, "jobs": entries, "troubles": self._problems.current, **hardware}

    async def overview(self, uid: int) -> dict[str, Any]:
        """Return everything that a live view shows. It is small enough to be polled."""
        jobs = await shown_jobs(self._registry.jobs.values())
        entries = await self._as_seen_by(uid, await _read_jobs(jobs, lambda job: self._overview(job).read(job)))
        latest = await self.incident_list.page(uid)
        return {
            "node": self._host.node,
            "time": time.time(),
            "jobs": entries,
            "troubles": self._problems.current,
            "machine": overview.machine(self._host.hardware.report(time.monotonic())),
            "incidents": latest["incidents"],
            "incidents_stored": latest["found"],
        }

    async def node(self, job_id: str, name: str) -> dict[str, Any]:
        """Return one node's ranks of a job, and that node's hardware. Raises RequestError."""
        job = next((job for job in self._registry.jobs.values() if id_of(job) == job_id), None)
        if job is None:
            raise RequestError("no job has that id here; api/v1/overview lists them")
        return await self._overview(job).node(job, name)

    async def incidents(self, uid: int) -> list[msgspec.Raw]:
        """Return each stored incident's JSON."""
        encoded = []
        for incident in self._store.all():
            await give_way()
            encoded.append(msgspec.Raw(msgspec.json.encode(incident.to_dict(private=uid in (0, incident.uid)))))
        return encoded

    def _overview(self, job: JobController) -> OverviewCache:
        return self._overviews.setdefault(job, OverviewCache(self._views))

    async def _read_statuses(self) -> _Entries:
        return await _read_jobs(list(self._registry.jobs.values()), partial(read_status, self._views))

    async def _as_seen_by(self, uid: int, entries: _Entries) -> list[dict[str, Any]]:
        names, shown = await self._names.of(job.key.uid for job, _ in entries), []
        for job, entry in entries:
            await give_way()
            shown.append(with_private_text(entry, job, uid) | {"owner": names[job.key.uid]})
        return shown


async def _read_jobs(
    jobs: list[JobController], read: Callable[[JobController], Awaitable[dict[str, Any] | None]]
) -> _Entries:
    """Return each job with its entry, leaving out the jobs that could not be read.

    The jobs are read concurrently, but only a few start on each pass of the event loop, so that it keeps judging.
    """
    tasks = []
    for count, job in enumerate(jobs, 1):
        tasks.append(asyncio.ensure_future(read(job)))
        if count % _JOBS_PER_YIELD == 0:
            await asyncio.sleep(0)
            await give_way()
    return [(job, entry) for job, task in zip(jobs, tasks, strict=True) if (entry := await task)]


async def _stacks(views: ShownViews, job: JobController) -> dict[str, Any]:
    view = (await views.call_roll(job, Purpose.STACKS)).view
    found = await compute_in_order_for(view.world_size, lambda: evidence.gather(with_real_progress(view)))
    return {"job": job.name, "id": id_of(job), "evidence": msgspec.to_builtins(found)}


def _kill(job: JobController, reason: str, uid: int) -> None:
    """End a job with a `manual` verdict, even in observe mode."""
    headline = f"uid {uid} ran `meshdog kill` on {job.host.node}"
    finding = Finding(Kind.MANUAL, headline, detail=fmt.printable(reason, 240), cause=Cause.OPERATOR, restart=False)
    job.condemn(finding, job.current)
