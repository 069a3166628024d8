"""A new node collector needs only its class and a line in the list. The daemon and the doctor give it the rest."""

import asyncio
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from watchdog.core.hardware import Absent
from watchdog.core.report.job_entries import hardware_status
from watchdog.daemon.base.tasks import clock, until
from watchdog.daemon.config.settings import Settings
from watchdog.daemon.hardware import monitor as monitor_module
from watchdog.daemon.hardware.node_collector import MetricSample, NodeCollector
from watchdog.daemon.metrics.hardware import HardwareMetrics
from watchdog.doctor import checks

SETTINGS = Settings(nvml=False, kernel_log=None, infiniband=None, collect_interval=0.01, collect_timeout=0.2)


class Fans(NodeCollector):
    """A collector whose first runs raise `errors`, or hang for a None among them."""

    name, errors, is_on = "fans", (), True

    def __init__(self, settings, state):
        super().__init__(settings, state)
        self.enabled, self.runs, self.rpm = self.is_on, 0, None

    async def collect(self):
        self.runs += 1
        if self.runs <= len(self.errors):
            raise self.errors[self.runs - 1] or await asyncio.Future()
        self.rpm = 1200

    def metrics(self, now):
        if self.rpm is not None:
            yield MetricSample("meshdog_fan_rpm", "The fan's speed.", self.rpm, {"fan": "0"})
            yield MetricSample("meshdog_fan_stops_total", "Times that a fan stopped.", 2)


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setattr(monitor_module, "NODE_COLLECTORS", [*monitor_module.NODE_COLLECTORS, Fans])


def run_until(state):
    """Run a monitor until `Fans` is in this state. Return its entry in `status --json`, a scrape, and its runs."""

    async def run():
        monitor, registry = monitor_module.HardwareMonitor(SETTINGS), CollectorRegistry()
        registry.register(HardwareMetrics(monitor, SimpleNamespace(jobs={})))
        running = asyncio.ensure_future(monitor.run())

        def entry():
            entries = hardware_status(monitor.report(clock()))["collectors"]
            return next((entry for entry in entries if (entry["name"], entry["state"]) == ("fans", state)), None)

        assert await until(entry, 10), monitor.collectors.states
        running.cancel()
        return entry(), generate_latest(registry).decode(), monitor.node_collectors[-1].runs

    return asyncio.run(run())


def states_in(scrape):
    return re.findall(r'meshdog_collector_state{collector="fans",state="(\w+)"} 1.0', scrape)


def test_its_metrics_and_its_success_are_exported():
    scrape = run_until("ok")[1].splitlines()
    assert {"# TYPE meshdog_fan_rpm gauge", 'meshdog_fan_rpm{fan="0"} 1200.0'} <= set(scrape)
    assert {"# TYPE meshdog_fan_stops_total counter", "meshdog_fan_stops_total 2.0"} <= set(scrape)
    assert 'meshdog_collector_success{collector="fans"} 1.0' in scrape


@pytest.mark.parametrize(
    ("errors", "state", "detail", "has_failed"),
    [
        ([OSError("no sensor")] * 100, "failed", "no sensor", True),
        ([None], "hung", "it has not answered in time", True),
        ([Absent("there are no fans")], "absent", "there are no fans", False),
    ],
)
def test_status_and_the_metrics_show_why_it_gives_no_sample(monkeypatch, errors, state, detail, has_failed):
    monkeypatch.setattr(Fans, "errors", errors)
    entry, scrape, runs = run_until(state)
    assert entry["detail"] == detail
    assert ('meshdog_collector_success{collector="fans"} 0.0' in scrape) == has_failed
    assert states_in(scrape) == [state]
    assert "meshdog_fan_rpm" not in scrape
    assert runs == 1 or state == "failed"


def test_it_is_retried_after_a_failure(monkeypatch):
    monkeypatch.setattr(Fans, "errors", [OSError("no sensor")] * 2)
    assert "meshdog_fan_rpm" in run_until("ok")[1]


def test_it_is_never_run_if_it_is_not_enabled(monkeypatch):
    monkeypatch.setattr(Fans, "is_on", False)
    _, scrape, runs = run_until("off")
    assert (runs, states_in(scrape)) == (0, ["off"])
    assert all(line.startswith("meshdog_collector_state") for line in scrape.splitlines() if "fan" in line)


@pytest.mark.parametrize(
    ("errors", "level", "ending"),
    [((), "ok", "fans ok"), ([None], "note", "fans hung; fans: it has not answered in time")],
)
def test_the_doctor_waits_for_it_and_lists_it(monkeypatch, tmp_path, errors, level, ending):
    monkeypatch.setattr(Fans, "errors", errors)
    found = asyncio.run(checks.examine(SETTINGS, str(tmp_path / "no-daemon")))
    [check] = [check for check in found if check.topic == "collectors"]
    assert (check.level, check.text) == (level, f"nvml off, kernel_log off, infiniband off, addresses ok, {ending}")


def test_the_collectors_do_not_import_prometheus_client():
    script = "import sys, watchdog.daemon.hardware.monitor; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
