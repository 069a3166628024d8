"""Prometheus metrics of alert delivery."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.daemon.alerts.outbox import OUTCOMES, Outbox
from watchdog.daemon.base.tasks import clock


class AlertMetrics(Collector):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def collect(self) -> Iterator[Metric]:
        outbox, by_target = self._outbox, ["target"]
        alerts = CounterMetricFamily("meshdog_alerts", "Alerts, by how they ended.", labels=["target", "outcome"])
        retries = CounterMetricFamily("meshdog_alert_retries", "Tries that failed, and are repeated.", labels=by_target)
        pending = GaugeMetricFamily("meshdog_alerts_pending", "Alerts that have yet to be sent.", labels=by_target)
        delay = GaugeMetricFamily("meshdog_alert_delay_seconds", "How long one has been failing.", labels=by_target)
        addressed = [(outbox.target_of(each.parcel), each) for each in outbox.waiting if not each.parcel.refresh]
        for target in outbox.targets:
            waiting = [delivery for its, delivery in addressed if its is target]
            failing = (clock() - each.failing_since for each in waiting if each.failing_since is not None)
            for outcome in OUTCOMES:
                alerts.add_metric([target.name, outcome], outbox.outcomes[target.name, outcome])
            retries.add_metric([target.name], outbox.retries[target.name])
            pending.add_metric([target.name], len(waiting))
            delay.add_metric([target.name], max(failing, default=0))
        yield from (alerts, retries, pending, delay)
