"""Whether a sidecar whose ranks have all exited is still needed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExitedJob:
    """A job whose ranks on this node have all exited."""

    all_done: bool = False  # Every rank here called `done()`, or the current attempt had no rank here.
    has_verdict: bool = False
    has_error: bool = False  # A rank here reported an exception.
    has_bad_exit: bool = False
    never_met_peers: bool = False  # The job has other nodes, but none was found, and no rank here has beaten.
    has_lost_peer: bool = False  # A peer that had live ranks has stopped answering.
    others_alive: bool = False  # A peer has live ranks.


def is_sidecar_needed(job: ExitedJob) -> bool:
    """Return whether a verdict may still come, or has yet to reach nodes that this one has not met."""
    if job.all_done:
        return False
    if job.has_verdict:
        return job.never_met_peers
    return job.has_error or (job.has_lost_peer and job.has_bad_exit) or job.others_alive
