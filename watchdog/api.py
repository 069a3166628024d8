"""meshdog's trainer API: call `watchdog.beat(step)` once a step."""

from watchdog.hook.calls import abort, beat, done, init, phase, should_save
from watchdog.hook.check_calls import log_loss, watch

__all__ = ["abort", "beat", "done", "init", "log_loss", "phase", "should_save", "watch"]
