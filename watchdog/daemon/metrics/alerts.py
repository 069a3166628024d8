"""Prometheus metrics of alert delivery."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from watchdog.daemon.alerts.outbox import OUTCOMES, Outbox
from watchdog.daemon.base.tasks import clock


class AlertMetrics(Collector):
    """Exports the outcomes, retries and queue of each webhook and command."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def collect(self) -> Iterator[Metric]:
        outbox, by_target = self._outbox, ["target"]
        alerts = CounterMetricFamily("meshdog_alerts", "Alerts, by outcome.", labels=["target", "outcome"])
        retries = CounterMetricFamily("meshdog_alert_retries", "Deliveries that were retried.", labels=by_target)
        pending = GaugeMetricFamily("meshdog_alerts_pending", "Alerts waiting to be sent.", labels=by_target)
        delay = GaugeMetricFamily("meshdog_alert_delay_seconds", "Longest time spent retrying.", labels=by_target)
        deliveries = outbox.pending()
        for target in outbox.targets:
            waiting = [delivery for delivery, its_target in deliveries if its_target is target]
            failing_s = (clock() - late.failing_since for late in waiting if late.failing_since is not None)
            for outcome in OUTCOMES:
                alerts.add_metric([target.name, outcome], outbox.outcomes[target.name, outcome])
            retries.add_metric([target.name], outbox.retries[target.name])
            pending.add_metric([target.name], len(waiting))
            delay.add_metric([target.name], max(failing_s, default=0))
        yield from (alerts, retries, pending, delay)
