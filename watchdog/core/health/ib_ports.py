"""What is wrong with a node's InfiniBand and RoCE ports. Unused ports are always down, so only changes count."""

from collections.abc import Sequence

from watchdog.core.hardware import PORT_ERRORS, Fault, IbPort, Severity
from watchdog.core.health.fault_log import FaultLog

# Not those of congestion, which rise in healthy jobs, nor of failed requests, which rise whenever a job is ended.
_ERRORS = (*PORT_ERRORS, "local_ack_timeout_err")
_ERRORS_OPEN_S = 300
_ADVICE = "Check that port's cable, transceiver and switch port."


class IbPortHealth:
    def __init__(self, fault_log: FaultLog) -> None:
        self._fault_log = fault_log
        self._best_rates: dict[str, float] = {}  # Of the ports that have been seen active.
        self._counters: dict[tuple[str, str], int] = {}
        self._read_at = 0.0

    def update(self, links: Sequence[IbPort], now: float) -> None:
        after, self._read_at = self._read_at, now
        for name in self._best_rates.keys() - {link.name for link in links}:
            self._fault_log.record_condition((name, "state"), _fault_of(name, "has vanished"), after, now)
        for link in links:
            if link.state:
                self._fault_log.record_condition((link.name, "state"), self._state(link), after, now)
            if rises := self._rises(link):
                fault = _fault_of(link.name, f"has new errors: {', '.join(rises)}")
                self._fault_log.record_event((link.name, "errors"), fault, after, now, _ERRORS_OPEN_S)

    def _state(self, link: IbPort) -> Fault | None:
        if link.state != "active":
            how = ", ".join(filter(None, (link.state, link.physical_state)))
            return _fault_of(link.name, f"went down ({how})") if link.name in self._best_rates else None
        best = self._best_rates[link.name] = max(link.rate_gbps or 0, self._best_rates.get(link.name, 0))
        if link.rate_gbps is not None and link.rate_gbps < best:
            return _fault_of(link.name, f"has slowed from {best:g} to {link.rate_gbps:g} Gb/s")
        return None

    def _rises(self, link: IbPort) -> list[str]:
        rises = []
        for name in (each for each in _ERRORS if each in link.counters):
            count = link.counters[name]
            if (rise := count - self._counters.get((link.name, name), count)) > 0:
                rises.append(f"{name} +{rise}")
            self._counters[link.name, name] = count
        return rises


def _fault_of(name: str, text: str) -> Fault:
    return Fault("link", Severity.WARNING, f"link {name} {text}", _ADVICE)
