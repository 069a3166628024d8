"""The sidecar: an unprivileged daemon for a single job, started by `meshdog run` or by `init(daemon=True)`."""

from watchdog.own_collectors import use_own_collectors

use_own_collectors()  # A sidecar has the trainer's import path, which may hold another `collectors`.
