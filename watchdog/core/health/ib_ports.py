"""Finds faults of a node's InfiniBand and RoCE ports. Unused ports are always down, so only changes count."""

from collections.abc import Sequence

from watchdog.core.hardware import PORT_ERRORS, Fault, FaultSeverity, IbPort
from watchdog.core.health.fault_log import FaultLog

# These counters raise a warning. Congestion counters are left out because they rise in healthy jobs, and counters of
# failed requests because they rise whenever a job is ended.
_ERRORS = (*PORT_ERRORS, "local_ack_timeout_err")
_ERRORS_OPEN_S = 300  # An error has no end of its own. Errors within this time of each other make one warning.
_ADVICE = "Check that port's cable, transceiver and switch port."


class IbPortHealth:
    """Compares each port with its earlier samples, and records faults in the fault log."""

    def __init__(self, fault_log: FaultLog) -> None:
        self._fault_log = fault_log
        self._best_rates: dict[str, float] = {}  # The highest speed of each port that has been seen active.
        self._counters: dict[tuple[str, str], int] = {}
        self._read_at = 0.0

    def update(self, ports: Sequence[IbPort], now: float) -> None:
        after, self._read_at = self._read_at, now
        for name in self._best_rates.keys() - {port.name for port in ports}:
            self._fault_log.record_condition((name, "state"), _fault_of(name, "has vanished"), after, now)
        for port in ports:
            if port.state:
                self._fault_log.record_condition((port.name, "state"), self._state_fault(port), after, now)
            if rises := self._new_errors(port):
                fault = _fault_of(port.name, f"has new errors: {', '.join(rises)}")
                self._fault_log.record_event((port.name, "errors"), fault, after, now, _ERRORS_OPEN_S)

    def _state_fault(self, port: IbPort) -> Fault | None:
        if port.state != "active":
            how = ", ".join(filter(None, (port.state, port.physical_state)))
            return _fault_of(port.name, f"went down ({how})") if port.name in self._best_rates else None
        best = self._best_rates[port.name] = max(port.rate_gbps or 0, self._best_rates.get(port.name, 0))
        if port.rate_gbps is not None and port.rate_gbps < best:
            return _fault_of(port.name, f"has slowed from {best:g} to {port.rate_gbps:g} Gb/s")
        return None

    def _new_errors(self, port: IbPort) -> list[str]:
        rises = []
        for name in (name for name in _ERRORS if name in port.counters):
            count = port.counters[name]
            if (rise := count - self._counters.get((port.name, name), count)) > 0:
                rises.append(f"{name} +{rise}")
            self._counters[port.name, name] = count
        return rises


def _fault_of(name: str, text: str) -> Fault:
    return Fault("link", FaultSeverity.WARNING, f"link {name} {text}", _ADVICE)
