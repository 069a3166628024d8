"""Answers `meshdog save` and `meshdog drain`. A save outlasts one answer, so the command asks again by its id."""

from typing import Any

from watchdog.daemon.api.status import id_of
from watchdog.daemon.base.errors import RequestError
from watchdog.daemon.base.tasks import until
from watchdog.daemon.control.job_controller import JobController
from watchdog.daemon.saves.requests import SaveRequest

_ANSWER_WITHIN_S = 2  # Well within the command's own timeout.
_MAX_COMMANDS = 256  # For each user. Older ones are forgotten.


class SaveCommands:
    """The requests that each recent command has made."""

    def __init__(self) -> None:
        self._made: dict[int, dict[str, list[tuple[dict[str, str], SaveRequest]]]] = {}  # By uid, then by id.

    def start(self, jobs: list[JobController], stop: bool, command_id: str, uid: int) -> list[dict[str, Any]]:
        made = self._made.setdefault(uid, {})
        names = [{"job": job.name, "id": id_of(job)} for job in jobs]
        made[command_id] = list(zip(names, (job.saves.requests.add("requested", stop) for job in jobs), strict=True))
        if len(made) > _MAX_COMMANDS:
            del made[next(iter(made))]
        return _describe(made[command_id])

    async def results(self, command_id: str, uid: int) -> list[dict[str, Any]]:
        if (requests := self._made.get(uid, {}).get(command_id)) is None:
            raise RequestError("the daemon has been restarted; `meshdog status` shows the last save")
        await until(lambda: all(request.result for _, request in requests), _ANSWER_WITHIN_S, slowest_s=0.02)
        return _describe(requests)


def _describe(requests: list[tuple[dict[str, str], SaveRequest]]) -> list[dict[str, Any]]:
    return [
        {
            **name,
            "pending": result is None,
            "saved": result is not None and not result.problem,
            "step": result and result.step,
            "stopped": result is not None and result.stopped,
            "problem": (result and result.problem) or None,
            "caution": request.caution or None,
        }
        for name, request, result in ((name, request, request.result) for name, request in requests)
    ]
