"""What one node stores about one attempt of a job. `meshdog report` is made from these records."""

import math

from msgspec import Struct, field

from watchdog.core.limits import Limits
from watchdog.core.runs.bounds import Count, Duration, Integer, Timeout, UnixTime
from watchdog.core.runs.meter import Meter, Stretch
from watchdog.core.runs.report import Outcome
from watchdog.core.slowdowns.slowdown import Slowdowns

FORMAT = 1
MAX_INCIDENTS = 32  # Of one attempt. Its verdict is always kept.


class Pauses(Struct, frozen=True):
    """The longest times in one node's record that a shorter timeout could have cut short."""

    idle_s: Duration  # What `stall` may have judged.
    busy_s: Duration  # What `busy` may have judged.
    lag_s: Duration  # What `external` may have judged, while the other ranks ran on.
    saw_the_end: bool


class RunRecord(Struct, kw_only=True, omit_defaults=True):
    """One attempt, as one node saw it."""

    format: int
    id: str  # The attempt's id, which is the same on all of its nodes.
    aliases: tuple[str, ...] = ()  # Ids that it had before.
    job: str
    address: str = ""  # The job's second name, such as HOST:PORT.
    is_named: bool = False  # The user gave the job its name.
    uid: int = 0
    node: str = ""
    first_rank: Count = 0  # The lowest on this node.
    world_size: Count = 1
    nodes: Count = 1
    gpus: Count = 0  # Of the whole job, if its other nodes have as many for each rank as this one.
    scheduler_job: str = ""
    requeues: Integer = 0  # How often the scheduler had requeued the job.
    command: str = ""  # A hash of the ranks' command line.
    plain_command: str = ""  # A hash of it without options such as `--resume PATH`.
    folder: str = ""  # A hash of their working folder and their script's path.
    launch: Count = 0  # How often `meshdog run` had started its command.
    # Ids of whatever may start the job again: its launcher, its `meshdog run`, and its daemon's entry for it.
    launchers: tuple[str, ...] = ()
    process: str = ""  # Identifies the process of `first_rank`, and the boot in which it ran.
    daemon: tuple[str, int, int] = ("", 0, 0)  # The machine, pid and start time of the daemon that writes the record.
    started: UnixTime  # When the first rank here started, in Unix time.
    launch_s: Duration = 0  # How long before that `meshdog run` started its command.
    timeouts: dict[str, Timeout] = {}  # Those for a pause, by name. One that is off is left out.
    meter: Meter = field(default_factory=Meter)
    outcome: str = Outcome.RUNNING
    is_exiting: bool = False  # Training is over.
    verdict: str = ""  # The id of its verdict.
    kind: str = ""
    headline: str = ""
    is_stall: bool = False  # The verdict ended a wait, or a `stall` warning is open.
    incidents: tuple[str, ...] = ()  # The ids of its warnings and verdicts, oldest first.
    slowdowns: Slowdowns = Slowdowns()
    # From the other nodes' records of this attempt, by their `first_rank`. It is added when they are read.
    other_nodes: dict[int, Pauses] = {}

    @property
    def ended(self) -> float:
        """When its last rank here exited, or else when it was last seen."""
        return self.started + self.meter.last.at_s

    @property
    def training_ended(self) -> float:
        """When it got its verdict, or else `ended`."""
        return self.ended - (self.meter.after_verdict.total_s if self.meter.after_verdict else 0)

    @property
    def stride(self) -> float:
        """How much the script's label rises with each step."""
        meter = self.meter
        if meter.first_label is None or meter.label is None:
            return 1
        rise, steps = meter.label - meter.first_label[0], meter.steps - meter.first_label[2]
        return rise / steps if steps and rise != steps else 1

    @property
    def labels(self) -> tuple[int, int] | None:
        """The labels of its first and last steps, or None unless the script gives labels that keep rising."""
        meter = self.meter
        if meter.first_label is None or meter.label is None or meter.labels_repeat or not self.stride:
            return None
        label, beats, _ = meter.first_label
        return label - round((beats - 1) * self.stride), meter.label

    @property
    def ending(self) -> Stretch:
        """The time since its last step. It is empty if that was a stall, and the attempt failed of it."""
        is_a_fault = self.is_stall and self.outcome == Outcome.FAILED
        return self.meter.gap if self.meter.gap and not is_a_fault else Stretch()

    @property
    def pauses(self) -> Pauses:
        """Upper bounds, since a record does not say whether a rank was idle, or which timeout a phase had."""
        meter = self.meter
        idle_s = max(meter.longest_pause_s, meter.longest_quiet_s, self.ending.training if meter.steps else 0)
        ending_s = self.ending.total_s + (meter.after_verdict.saving if meter.after_verdict else 0)
        busy_s = max(meter.longest_phase_s, meter.startup_s, meter.longest_lag_s, ending_s)
        return Pauses(idle_s, busy_s, meter.longest_lag_s, self.outcome not in (Outcome.RUNNING, Outcome.UNKNOWN))

    def was_cut_short(self, is_last: bool) -> bool:
        """Return whether it was ended before its training was over. If another follows, it did not just run on."""
        is_killed = self.outcome in (Outcome.UNKNOWN, Outcome.RUNNING) and not is_last
        return (is_killed or self.outcome in (Outcome.FAILED, Outcome.STOPPED)) and not self.is_exiting

    def timeout_s(self, name: str) -> float:
        return self.timeouts.get(name, math.inf)

    def set_timeouts(self, limits: Limits) -> None:
        timeouts = {"stall": limits.stall, "uneven": limits.uneven, "busy": limits.busy, "external": limits.external_s}
        self.timeouts = {name: seconds for name, seconds in timeouts.items() if seconds < math.inf}

    def answers_to(self, name: str) -> bool:
        """Return whether `meshdog report NAME` may mean this record's job."""
        ids = (self.id, *self.aliases, *self.incidents)
        is_an_id = len(name) >= 4 and any(each.startswith(name) for each in ids)
        return is_an_id or name in (self.job, self.address, self.scheduler_job)


def write_interval_s(age_s: float) -> float:
    """Return the time between writes of a running attempt's record. A daemon that is killed loses no more than that."""
    return min(max(0.5, age_s / 100), 60)
