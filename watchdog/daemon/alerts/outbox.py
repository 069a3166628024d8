"""Alerts on their way: each waits for this node's turn, and is tried until it arrives, is refused or is too old."""

import asyncio
import contextlib
import logging
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from watchdog.core.verdicts import SEVERITIES
from watchdog.daemon.alerts import transport
from watchdog.daemon.alerts.alert import user_name
from watchdog.daemon.alerts.sender_election import SenderElection, Turn
from watchdog.daemon.alerts.spool import Notification
from watchdog.daemon.alerts.transport import Reply
from watchdog.daemon.base.tasks import clock, in_thread, spawn
from watchdog.daemon.config.alert_targets import AlertTarget, Command

log = logging.getLogger(__name__)
MAX_WAITING = 1000
OUTCOMES = ("delivered", "by_peer", "failed", "dropped")
_KEPT_S, _COMMAND_KEPT_S = 86400, 900  # A drain that comes hours late would hit a node that has been mended.
_LONGEST_HOLD_S = 6 * 3600
_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 300.0
_SPACING_S = {"slack": 1.0, "discord": 0.5, "teams": 0.25}
_LOOK_UP_S, _NO_TARGET_S = 2, 600


@dataclass(eq=False)
class Delivery:
    parcel: Notification
    turn: Turn
    due: float
    inherited: bool = False  # From an earlier run.
    tries: int = 0
    is_under_way: bool = False
    failing_since: float | None = None
    task: asyncio.Task[None] = field(init=False)

    @property
    def is_held(self) -> bool:
        """Back, for a restart loop's window or for Alertmanager's next repeat."""
        return not self.tries and clock() < self.due


@dataclass
class _Gate:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    opens_at: float = 0
    gone: bool = False


class Outbox:
    def __init__(
        self, turns: SenderElection, changed: Callable[[], None], sent: Callable[[Notification], None]
    ) -> None:
        self.targets: tuple[AlertTarget, ...] = ()
        self.waiting: list[Delivery] = []
        self.outcomes: Counter[tuple[str, str]] = Counter()
        self.retries: Counter[str] = Counter()
        self.problems: dict[str, str] = {}  # By target, until its next success.
        self._turns, self._changed, self._sent = turns, changed, sent
        self._gates: dict[str, _Gate] = defaultdict(_Gate)

    def configure(self, targets: Iterable[AlertTarget]) -> None:
        before, self.targets = {each.entry: each for each in self.targets}, tuple(targets)
        self.problems.clear()
        for gate in self._gates.values():
            gate.gone = False
        for delivery in self.waiting:
            if (target := self.target_of(delivery.parcel)) is not None and target != before.get(target.entry):
                self._readdress(delivery, target)
                delivery.due = delivery.due if delivery.is_held else clock()
                delivery.turn.woken.set()

    def target_of(self, parcel: Notification) -> AlertTarget | None:
        kind, severity = parcel.alert.kind, parcel.alert.severity
        same_place = (each for each in self.targets if each.id == parcel.targets[-1])
        same_entry = (each for each in self.targets if each.entry == parcel.entry and each.takes(kind, severity))
        return min(same_place, key=lambda each: each.entry != parcel.entry, default=None) or next(same_entry, None)

    def _readdress(self, delivery: Delivery, target: AlertTarget) -> None:
        if target.id != delivery.parcel.targets[-1]:
            delivery.parcel = replace(delivery.parcel, targets=(*delivery.parcel.targets, target.id))
            delivery.turn.keys, delivery.turn.holding = delivery.parcel.keys, False

    def add(self, parcel: Notification, inherited: bool = False) -> None:
        if any(each.parcel.keys == parcel.keys for each in self.waiting):
            return
        due = clock() + min(max(0, parcel.not_before - time.time()), _LONGEST_HOLD_S)
        delivery = Delivery(parcel, Turn(parcel.keys, parcel.line), due, inherited)
        if (target := self.target_of(parcel)) is not None:
            self._readdress(delivery, target)
        earlier = [each.task for each in self.waiting if _subject(each.parcel) == _subject(parcel)]
        delivery.task = spawn(self._deliver(delivery, earlier))
        self.waiting.append(delivery)
        self._turns.own.add(delivery.turn)
        if len(self.waiting) > MAX_WAITING:
            least = max(self.waiting, key=lambda each: SEVERITIES.index(each.parcel.alert.severity))
            self._conclude(least, "dropped", f"over {MAX_WAITING} alerts are waiting")
            self.withdraw(least)
        self._changed()

    def withdraw(self, delivery: Delivery) -> None:
        delivery.task.cancel()
        self._forget(delivery)

    def _forget(self, delivery: Delivery) -> None:
        with contextlib.suppress(ValueError):
            self.waiting.remove(delivery)
        self._turns.own.discard(delivery.turn)
        self._changed()

    def hurry(self) -> None:
        """Restart loops are told now."""
        for delivery in self.waiting:
            if delivery.is_held and not (delivery.inherited or delivery.parcel.refresh):
                delivery.due = clock()
                delivery.turn.woken.set()

    async def _deliver(self, delivery: Delivery, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:  # A warning's end comes after its beginning.
            await asyncio.wait(earlier)
        await self._rest(delivery)
        delivery.turn.since = clock()
        while (outcome := await self._advance_or_put_off(delivery)) is None:
            await self._rest(delivery)
        self._conclude(delivery, *outcome)
        if outcome[0] in ("delivered", "failed"):
            self._turns.note_done(delivery.turn.keys)
            self._changed()
            try:
                await self._turns.tell_done(delivery.turn)
            except Exception:  # The others learn of it when they next ask.
                log.exception("internal error")
        self._forget(delivery)
        self._sent(delivery.parcel)

    async def _rest(self, delivery: Delivery) -> None:
        while clock() < delivery.due and not self._turns.is_done(delivery.turn):
            await self._turns.rest(delivery.turn, delivery.due - clock())

    async def _advance_or_put_off(self, delivery: Delivery) -> tuple[str, str] | None:
        """Like `_advance`, but after an unexpected error another node gets its turn, and this one tries later."""
        tries = delivery.tries
        try:
            return await self._advance(delivery)
        except Exception as error:
            if delivery.failing_since is None:
                log.exception("internal error")
            delivery.turn.claiming, delivery.tries = False, tries + 1
            reply = Reply("unreachable", f"the daemon failed with {type(error).__name__}; read its log")
            if (target := self.target_of(delivery.parcel)) is None:
                return "failed", reply.why
            self._put_off(delivery, target, reply)
            return None

    async def _advance(self, delivery: Delivery) -> tuple[str, str] | None:
        """The outcome and its reason, or None to go round again."""
        alert, turn, target = delivery.parcel.alert, delivery.turn, self.target_of(delivery.parcel)
        if self._turns.is_done(turn):
            return "by_peer", ""
        age_s = time.time() - max(alert.resolved or alert.time, delivery.parcel.not_before)
        if age_s > (_COMMAND_KEPT_S if isinstance(target, Command) else _KEPT_S):
            return "dropped", "it has waited too long"
        if target is None:  # It may come back with the next reload.
            turn.holding, delivery.due = False, clock() + _NO_TARGET_S
            return None
        if not await self._turns.take(turn):
            return "by_peer", ""
        gate = self._gates[target.id]
        async with gate.lock:
            await asyncio.sleep(gate.opens_at - clock())
            if not turn.holding or self._turns.is_done(turn) or target not in self.targets:
                return None
            if gate.gone:
                return "failed", "it has answered 410 Gone, so nothing is sent until a reload"
            delivery.is_under_way = True
            reply = await self._try(delivery, target)
            spacing_s = _SPACING_S.get(getattr(target, "format", ""), 0)
            gate.opens_at, gate.gone = clock() + max(spacing_s, reply.retry_after_s), reply.outcome == "gone"
        if reply.output:
            log.info("%s, for incident %s: %s", target.name, alert.id, reply.output)
        if reply.outcome not in ("retry", "unreachable"):
            return "delivered" if reply.outcome == "delivered" else "failed", reply.why
        self._put_off(delivery, target, reply)
        return None

    async def _try(self, delivery: Delivery, target: AlertTarget) -> Reply:
        alert = delivery.parcel.alert
        with contextlib.suppress(asyncio.TimeoutError, OSError):
            name = alert.user or await asyncio.wait_for(in_thread(partial(user_name, alert.uid)), _LOOK_UP_S)
            alert = replace(alert, user=name)
        call = partial(transport.send, replace(alert, user=alert.user or str(alert.uid)), target)
        is_command = isinstance(target, Command)
        started = in_thread(call)
        try:  # The call's own limit covers neither a name look-up nor an answer that drips.
            return await asyncio.wait_for(started, getattr(target, "timeout", 0) + 2 * transport.TIMEOUT_S)
        except asyncio.TimeoutError:
            return Reply("refused" if is_command else "retry", "it hangs")
        except OSError as error:  # Nothing has been sent or started.
            return Reply("unreachable", f"{error.strerror}; check the daemon's limits on open files and processes")
        except Exception:
            if not is_command:
                raise
            log.exception("internal error")
            return Reply("refused", "the daemon failed as it ran it; read its log")  # It may have done half its work.
        finally:
            delivery.tries += 1

    def _put_off(self, delivery: Delivery, target: AlertTarget, reply: Reply) -> None:
        backoff_s = min(_FIRST_RETRY_S * 2 ** min(delivery.tries - 1, 16), _LAST_RETRY_S) * random.uniform(0.8, 1.2)
        delivery.due = clock() + max(backoff_s, reply.retry_after_s)
        delivery.failing_since, delivery.is_under_way = delivery.failing_since or clock(), False
        if reply.outcome == "unreachable":
            delivery.turn.give_way()
        self.retries[target.name] += 1
        self.problems[target.name] = f"alerts to {target.name} are failing, and will be tried again: {reply.why}"
        if reply.retry_after_s:
            delivery.parcel = replace(delivery.parcel, not_before=time.time() + reply.retry_after_s)
            self._changed()

    def _conclude(self, delivery: Delivery, outcome: str, why: str) -> None:
        alert, target = delivery.parcel.alert, self.target_of(delivery.parcel)
        name = target.name if target else "a target that is no longer in the config"
        if target is not None and not delivery.parcel.refresh:
            self.outcomes[name, outcome] += 1
        if why:
            log.error("the alert for incident %s did not reach %s: %s", alert.id, name, why)
            self.problems |= {name: f"the last alert to {name} failed: {why}"} if target else {}
        elif outcome == "delivered" or delivery.failing_since:
            self.problems.pop(name, None)
        if outcome == "delivered" and not delivery.parcel.refresh:
            log.info("told %s of incident %s (%s)", name, alert.id, alert.status)


def _subject(parcel: Notification) -> tuple[str, str]:
    return parcel.alert.id, parcel.entry
