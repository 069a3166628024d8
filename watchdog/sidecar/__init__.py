"""The daemon as one job's unprivileged companion: `meshdog run`, and `init(daemon=True)`."""

from watchdog.own_collectors import use_own_collectors

use_own_collectors()  # A sidecar is started with the trainer's import path.
