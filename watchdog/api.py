"""meshdog's trainer API: call `watchdog.beat(step)` once a step."""

from watchdog.hook.calls import abort, beat, done, init, phase, should_save

__all__ = ["abort", "beat", "done", "init", "phase", "should_save"]
