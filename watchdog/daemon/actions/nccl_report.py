"""The one query of NCCL's RAS that a condemned job may have asked for."""

import asyncio
import time

from collectors import ras
from watchdog.core.hardware import Absent, CollectorState, RasReport
from watchdog.core.verdicts import Finding, Trait
from watchdog.core.view import View
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.net import connectivity
from watchdog.daemon.ranks.rank import Host, Rank

QUERY_S = ras.FETCH_S
_DEFAULT_PORT = 28028


def is_wanted(finding: Finding, view: View | None, ranks: list[Rank]) -> bool:
    """Only of a job that stands still, and never while a rank may yet finish a protected phase."""
    if view is None or not finding.kind.has(Trait.ASK_NCCL):
        return False
    protected = any(rank.phase is not None and rank.phase.protected for rank in view.live)
    return not protected and any(rank.wants_ras for rank in ranks)


async def query(ranks: list[Rank], world_size: int, host: Host) -> RasReport:
    began = time.monotonic()
    try:
        report = await asyncio.wait_for(_ask([rank for rank in ranks if rank.alive], world_size), QUERY_S)
    except asyncio.TimeoutError:
        report = RasReport(failure=f"it gave no report within {QUERY_S:.0f} s")
    except (Absent, OSError, ValueError) as error:
        report = RasReport(failure=str(error))
    took_s = time.monotonic() - began
    host.hardware.collectors.record(CollectorState("nccl_ras", "failed" if report.failure else "ok", took_s))
    return report


async def _ask(ranks: list[Rank], world_size: int) -> RasReport:
    port = await _port(ranks[0]) if ranks else _DEFAULT_PORT
    address = await in_thread(lambda: ras.own_listener(port, [rank.process for rank in ranks]))
    report = await ras.fetch(address, world_size)
    return await in_thread(lambda: ras.parse(report))


async def _port(rank: Rank) -> int:
    variables = rank.hook.identity.variables
    conf = await connectivity.read_conf(rank.process.pid, rank.uid, variables, rank.hook.identity.versions)
    given = ((conf or {}) | variables).get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    return int(given) if given.isdecimal() else _DEFAULT_PORT
