"""A hardware fault raises one warning for a job, however many ticks it lasts."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from watchdog.core.hardware import Fault, FaultSeverity
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.control.hardware_warnings import HardwareWarnings
from watchdog.daemon.hardware.monitor import HardwareMonitor
from watchdog.daemon.incidents.incident_files import incident_of


def rank(pid, alive):
    fields = {"assignment": SimpleNamespace(started_at=0), "gpus": SimpleNamespace(uuids=())}
    return SimpleNamespace(
        process=SimpleNamespace(pid=pid), alive=alive, hook=SimpleNamespace(stderr_fd=None), **fields
    )


def test_an_xid_that_names_a_rank_that_has_exited_warns_once():
    hardware, recorder, job = HardwareMonitor(Settings()), mock.Mock(), mock.Mock()
    job.ranks_of.return_value = [rank(71, alive=False), rank(72, alive=True)]
    job.live_ranks = job.ranks_of.return_value[1:]
    job.new_incident = lambda incident_id, finding, action, attempt: incident_of(incident_id, finding, action, "n", 0)
    hardware.fault_log.record_event("xid", Fault("gpu", FaultSeverity.PROCESS, "Xid 94", pids=(71,)), 1, 2, 60)
    warnings = HardwareWarnings(SimpleNamespace(node="n", hardware=hardware), recorder)

    async def tick_for_a_while():
        for now in range(3, 13):
            warnings.update([job], now)

    asyncio.run(tick_for_a_while())
    assert (recorder.record.call_count, recorder.resolve.call_count) == (1, 0)
