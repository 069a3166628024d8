"""Stands in for `watchdog.should_save()` in the checks of a callback that run in one process."""

import watchdog


class Requests:
    """Returns itself as a request at one call, and records how its block ended: "saved" or "failed"."""

    reason = "requested"

    def __init__(self, monkeypatch, at_call=None, stop=False):
        self.at_call, self.stop, self.calls, self.results = at_call, stop, 0, []
        monkeypatch.setattr(watchdog, "should_save", self._should_save)

    def _should_save(self):
        self.calls += 1
        return self.calls == self.at_call and self

    def __enter__(self):
        return self

    def __exit__(self, kind=None, *details):
        self.results.append("failed" if kind else "saved")
        if self.stop and not kind:
            raise SystemExit(75)
