"""From incidents to alerts: which targets hear of each, and when."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from watchdog.core.mesh.members import SenderOrder
from watchdog.core.verdicts import SETTLE_S
from watchdog.core import restart_loops
from watchdog.daemon.alerts import transport
from watchdog.daemon.alerts.alert import alert_of, nodes_blamed
from watchdog.daemon.alerts.formats import REFRESH_S
from watchdog.daemon.alerts.outbox import Delivery, Outbox
from watchdog.daemon.alerts.sender_election import SenderElection
from watchdog.daemon.alerts.spool import Contents, Notification, Spool
from watchdog.daemon.base.tasks import clock, in_thread, in_thread_when_possible, spawn, until
from watchdog.daemon.config.alert_targets import AlertTarget, Command, Webhook
from watchdog.daemon.incidents.incident_files import Incident
from watchdog.daemon.net.mesh_transport import MeshTransport

log = logging.getLogger(__name__)
_REVISED_FOR_S = 120
_SAVED_IN_LINE, _SAVED_DONE = 32, 512
_SAVE_AGAIN_S, _DISK_S = 2, 2
_INHERITED_S = 5
_QUIET_WAIT_S = 5


@dataclass(eq=False)
class _Case:
    incident: Incident
    line: Callable[[], SenderOrder]
    settled: bool = False
    told: dict[str, Notification] = field(default_factory=dict)  # By the target's entry.


class Dispatcher:
    def __init__(self, state_dir: str, mesh: MeshTransport, history: Callable[[], list[Incident]]) -> None:
        self.turns = SenderElection(mesh, self._is_still_open)
        self.outbox = Outbox(self.turns, self._changed, self._keep_alive)
        self.is_abandoned = False  # A person does not want to wait for `deliver_all`.
        self._history, self._spool = history, Spool(state_dir)
        self._cases: dict[str, _Case] = {}
        self._saving: asyncio.Task[None] | None = None
        self._is_saved, self._inheriting = True, False
        self._began = clock()

    def configure(self, targets: Iterable[AlertTarget]) -> None:
        self.outbox.configure(targets)
        if self.outbox.targets and (self._saving is None or self._saving.done()):
            self._inheriting = True
            self._saving = spawn(self._inherit())

    def tell(self, incident: Incident, line: Callable[[], SenderOrder] = SenderOrder) -> None:
        """Of an incident that is new, revised or resolved. It returns at once."""
        names = [name for name in (incident.id, *incident.aliases) if name in self._cases]
        if names:
            case = self._cases[incident.id] = self._cases.pop(names[0])
            case.incident = incident
            if incident.resolved is not None:
                self._resolve(self._cases.pop(incident.id))
            elif case.settled:
                self._release(case)  # A graver cause may concern more targets.
        elif self.outbox.targets and incident.resolved is None:
            case = self._cases[incident.id] = _Case(incident, line)
            spawn(self._settle(case))
        else:
            return
        self._changed()

    async def _settle(self, case: _Case) -> None:
        """A verdict's kind and culprits may yet change, and a warning may be over before anybody could read it."""
        await asyncio.sleep(SETTLE_S)
        case.settled = True
        if case.incident.resolved is None:
            self._release(case)
        if not case.incident.is_warning:
            await asyncio.sleep(_REVISED_FOR_S)
            self._cases.pop(case.incident.id, None)

    def _release(self, case: _Case) -> None:
        for parcel in list(self._parcels(case)):
            case.told[parcel.entry] = parcel
            for earlier in list(self.outbox.waiting):
                if (earlier.parcel.alert.group, earlier.parcel.entry) == (parcel.alert.group, parcel.entry):
                    self._withdraw_if_held(earlier)  # This one speaks for it.
            self.outbox.add(parcel)

    def _withdraw_if_held(self, delivery: Delivery) -> None:
        if delivery.is_held:
            self.outbox.withdraw(delivery)

    def _parcels(self, case: _Case) -> Iterator[Notification]:
        incident = case.incident
        takers = [each for each in self.outbox.targets if each.takes(incident.kind, incident.severity)]
        alert = alert_of(incident)
        told = {entry for entry, each in case.told.items() if each.alert.event in (alert.event, "critical")}
        if not (takers := [each for each in takers if each.entry not in told]):
            return
        line, history = case.line(), self._history()
        for target in takers:
            parcel = Notification(alert, (target.id,), target.entry, line, incident.aliases)
            if isinstance(target, Command):
                if target.where == "once":
                    yield parcel
                elif target.where == "everywhere" or incident.node in nodes_blamed(incident):
                    yield replace(parcel, line=SenderOrder())
            elif isinstance(target, Webhook) and not alert.is_warning:
                loop = restart_loops.loop_of(incident, history, target.group_for)
                held_s = restart_loops.held_s(loop, target.group_for)
                grouped = replace(alert, group=loop[0].id, repeats=len(loop))
                yield replace(parcel, alert=grouped, not_before=held_s and incident.time + held_s)
            elif isinstance(target, Webhook) and not restart_loops.foretells_a_repeat(
                incident, history, target.group_for
            ):
                yield parcel

    def _resolutions(self, case: _Case) -> Iterator[Notification]:
        # A grave fault's warning also ends with its job or its daemon, neither of which mends a GPU.
        for parcel in case.told.values() if case.incident.severity == "warning" else ():
            if not isinstance(self.outbox.target_of(parcel), Command):
                yield replace(parcel, alert=replace(parcel.alert, status="resolved", resolved=case.incident.resolved))

    def _resolve(self, case: _Case) -> None:
        for delivery in list(self.outbox.waiting):
            if delivery.parcel.alert.id == case.incident.id and delivery.parcel.refresh:
                self.outbox.withdraw(delivery)
        for parcel in self._resolutions(case):
            self.outbox.add(replace(parcel, line=case.line()))

    def _is_still_open(self, keys: Sequence[str]) -> bool:
        case = self._cases.get(keys[0].partition("/")[0])
        return case is not None and any(not set(keys).isdisjoint(each.keys) for each in self._resolutions(case))

    def _keep_alive(self, parcel: Notification) -> None:
        case, alert = self._cases.get(parcel.alert.id), parcel.alert
        forgets = getattr(self.outbox.target_of(parcel), "format", "") == "alertmanager"
        if case is not None and forgets and alert.is_warning and alert.status == "firing":
            # Counted from the warning's start, so that all nodes give a repeat the same number.
            refresh = max(parcel.refresh + 1, round((time.time() - alert.time) / REFRESH_S))
            self.outbox.add(replace(parcel, line=case.line(), refresh=refresh, not_before=time.time() + REFRESH_S))

    async def _inherit(self) -> None:
        try:
            for contents in await in_thread_when_possible(self._spool.take_over):
                self.turns.note_done(contents.done)
                for parcel in contents.parcels:
                    if parcel.alert.status == "resolved" and parcel.alert.resolved is None:
                        parcel = replace(parcel, alert=replace(parcel.alert, resolved=time.time()))
                    if not any(key in self.turns.done for key in parcel.keys):
                        self.outbox.add(parcel, inherited=True)
                self._is_saved = False
        finally:
            self._inheriting = False
        await self._save()

    def _changed(self) -> None:
        self._is_saved = False
        if self._saving is None or self._saving.done():
            self._saving = spawn(self._save())

    def _contents(self) -> Contents:
        """What the next daemon should send, were this one killed now. To that one, an open warning is over."""
        parcels = [each.parcel for each in self.outbox.waiting if not each.parcel.refresh]
        for case in self._cases.values():
            is_due = not case.settled and not case.incident.is_warning
            parcels += self._parcels(case) if is_due else self._resolutions(case)
        short = (replace(each, line=replace(each.line, others=each.line.others[:_SAVED_IN_LINE])) for each in parcels)
        return Contents(parcels=tuple(short), done=tuple(self.turns.done)[-_SAVED_DONE:])

    async def _save(self) -> None:
        failing = False
        while not self._is_saved:
            self._is_saved = True
            try:
                await in_thread(partial(self._spool.save, self._contents()))
            except OSError as error:
                if not failing:
                    log.error("cannot save alerts in %s: %s; keeping them in memory", self._spool.folder, error)
                failing, self._is_saved = True, False
                await asyncio.sleep(_SAVE_AGAIN_S)

    def _owed(self) -> list[Delivery]:
        """An earlier run's alerts get one try, and do not hold this one up."""
        fresh = clock() - self._began < _INHERITED_S
        addressed = [
            each for each in self.outbox.waiting if self.outbox.target_of(each.parcel) and not each.parcel.refresh
        ]
        return [each for each in addressed if not each.inherited or (fresh and not (each.tries or each.is_held))]

    async def deliver_all(self, patience_s: float) -> None:
        """For a sidecar, which may have no next run. What another node has taken on is left to that one."""

        def is_finished() -> bool:
            self.outbox.hurry()
            return not (self._inheriting or self._owed()) and all(case.settled for case in self._cases.values())

        def runs_a_command() -> bool:
            return any(isinstance(self.outbox.target_of(each.parcel), Command) for each in self._owed())

        if not await until(lambda: self.is_abandoned or is_finished(), min(_QUIET_WAIT_S, patience_s)):
            log.error("waiting to deliver an alert; Ctrl-C leaves it for the next run")
            await until(lambda: self.is_abandoned or is_finished(), patience_s - _QUIET_WAIT_S)
        limits_s = (each.timeout for each in self.outbox.targets if isinstance(each, Command))
        await until(lambda: self.is_abandoned or not runs_a_command(), max(limits_s, default=0))
        for delivery in self._owed():
            if self.turns.is_anothers(delivery.turn):
                self.outbox.withdraw(delivery)
            elif not delivery.inherited and not self.turns.is_done(delivery.turn):
                name = getattr(self.outbox.target_of(delivery.parcel), "name", "")
                why = self.outbox.problems.get(name, f"{name} has not answered")
                log.error("%s. The alert waits in %s for the next run here.", why, self._spool.folder)
                delivery.inherited = True

    async def close(self) -> None:
        await until(lambda: not any(each.is_under_way for each in self.outbox.waiting), _DISK_S)
        for delivery in self.outbox.waiting:
            delivery.task.cancel()
        transport.end_commands()
        if await until(lambda: self._saving is None or self._saving.done(), _DISK_S):
            self._spool.close()
