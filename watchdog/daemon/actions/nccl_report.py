"""Queries NCCL's RAS diagnostic service once before a job is killed, if the job's settings ask for that."""

import asyncio
import time

from collectors import ras
from watchdog.core.hardware import Absent, CollectorState, RasReport
from watchdog.core.verdicts import Finding, Trait
from watchdog.core.view import View
from watchdog.daemon.base.tasks import in_thread
from watchdog.daemon.net import connectivity
from watchdog.daemon.ranks.rank import Host, Rank

QUERY_S = ras.FETCH_S  # The longest that a query may delay the kill.
_DEFAULT_PORT = 28028


def is_wanted(finding: Finding, view: View | None, ranks: list[Rank]) -> bool:
    """Return whether to query RAS. A query can crash a rank, so never query while one is in a protected phase."""
    if view is None or not finding.kind.has(Trait.ASK_NCCL):
        return False
    protected = any(rank.phase is not None and rank.phase.protected for rank in view.live)
    return not protected and any(rank.wants_ras for rank in ranks)


async def query(ranks: list[Rank], world_size: int, host: Host) -> RasReport:
    """Return the RAS report of these ranks' job, or a report that says why there is none."""
    began = time.monotonic()
    try:
        report = await asyncio.wait_for(_fetch([rank for rank in ranks if rank.alive], world_size), QUERY_S)
    except asyncio.TimeoutError:
        report = RasReport(failure=f"it gave no report within {QUERY_S:.0f} s")
    except (Absent, OSError, ValueError) as error:
        report = RasReport(failure=str(error))
    took_s = time.monotonic() - began
    host.hardware.collectors.record(CollectorState("nccl_ras", "failed" if report.failure else "ok", took_s))
    return report


async def _fetch(ranks: list[Rank], world_size: int) -> RasReport:
    port = await _ras_port(ranks[0]) if ranks else _DEFAULT_PORT
    address = await in_thread(lambda: ras.own_listener(port, [rank.process for rank in ranks]))
    report = await ras.fetch(address, world_size)
    return await in_thread(lambda: ras.parse(report))


async def _ras_port(rank: Rank) -> int:
    """Return the port in the rank's NCCL_RAS_ADDR, from its environment or its nccl.conf, or else the default."""
    variables = rank.hook.identity.variables
    conf = await connectivity.read_conf(rank.process.pid, rank.uid, variables, rank.hook.identity.versions)
    given = ((conf or {}) | variables).get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    return int(given) if given.isdecimal() else _DEFAULT_PORT
