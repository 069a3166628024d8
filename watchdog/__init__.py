"""meshdog's trainer API: call `watchdog.beat(step)` once a step.

The names come from `api.py`, because installing PyPI's file-watching `watchdog` overwrites this file.
"""

from watchdog.api import abort, beat, done, init, log_loss, phase, should_save, watch

__all__ = ["abort", "beat", "done", "init", "log_loss", "phase", "should_save", "watch"]
