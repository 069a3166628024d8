"""What counts as work, and how a rank's waits are timed."""

import pytest

from watchdog.core.limits import Limits
from watchdog.core.progress.node_status import summarise_ranks
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.samples import Activity, Heartbeat, NodeStatus, Phase, Usage


@pytest.mark.parametrize(
    ("field", "rate", "is_work"),
    [
        ("cpu_s", 1, True),
        ("cpu_s", 0.15, True),
        ("cpu_s", 0.02, False),
        ("file_bytes", 20_000, True),
        ("file_bytes", 500, False),
        ("socket_bytes", 20_000, True),
        ("socket_bytes", 100, False),
        ("major_faults", 200, True),
        ("runnable_s", 1, True),
        ("runnable_s", 0.3, False),
    ],
)
@pytest.mark.parametrize("stall", [1, 120])
def test_steady_use_is_work_only_above_the_rate_of_polling_and_logging(field, rate, is_work, stall):
    timers, longest_idle = RankTimers(0), 0
    for tenth in range(stall * 30):
        timers.record_usage(Usage(**{field: rate * tenth / 10}), Limits(stall=stall), tenth / 10)
        longest_idle = max(longest_idle, tenth / 10 - max(timers.work.worked_at, 0))
    assert (longest_idle < stall) == is_work


def test_a_monitor_threads_short_bursts_do_not_hide_a_hang():
    timers = RankTimers(0)
    for second in range(300):
        timers.record_usage(Usage(cpu_s=second // 10 * 0.3), Limits(), second)
    assert timers.work.worked_at < 0


def test_the_first_beats_after_a_shared_pause_do_not_count_the_pause_against_a_laggard():
    timers = RankTimers(0)
    timers.read_heartbeat(Heartbeat(beats=1), 0)
    for now in (0.1, 1000, 1001, 1002):
        timers.record_others_beat(now)
    assert timers.behind_s == pytest.approx(2)
    timers.read_heartbeat(Heartbeat(beats=2), 1003)
    assert timers.behind_s == 0


def test_neither_a_freeze_of_the_daemon_nor_a_suspension_counts_against_a_rank():
    timers = RankTimers(0)
    timers.skip_freeze(100, now=103)
    assert timers.progress_at == 100
    timers.set_stopped(True, 104)
    timers.set_stopped(False, 500)
    assert timers.progress_at == 500


def stepped(step_s):
    timers = RankTimers(-4 * step_s)
    for beats in range(1, 5):
        timers.read_heartbeat(Heartbeat(beats=beats), (beats - 4) * step_s)
    return timers


@pytest.mark.parametrize(
    ("step_s", "quiet_s", "cpu_s", "activity"),
    [
        (0.1, 0.4, 0, Activity.MOVING),
        (0.1, 0.6, 0, Activity.BUSY),
        (8, 7, 7, Activity.MOVING),
        (600, 16, 16, Activity.BUSY),
        (0.1, 11, 0, Activity.IDLE),
        (0.1, 11, 1, Activity.BUSY),
    ],
)
def test_a_node_is_moving_only_within_a_usual_step_and_idle_only_when_sure(step_s, quiet_s, cpu_s, activity):
    timers = stepped(step_s)
    timers.record_usage(Usage(), Limits(), 0)
    timers.record_usage(Usage(cpu_s=cpu_s), Limits(), quiet_s)
    assert summarise_ranks([timers], Limits(), quiet_s) == NodeStatus(activity)


def test_a_node_status_has_the_longest_phase_and_does_not_count_old_beats_as_moving():
    ranks = [RankTimers(0) for _ in range(3)]
    ranks[0].read_heartbeat(Heartbeat(beats=500), 0)
    assert summarise_ranks(ranks, Limits(), 0) == NodeStatus(Activity.BUSY)
    for timers, budget_s in zip(ranks, (60, 7200, None), strict=True):
        timers.read_heartbeat(Heartbeat(phase=Phase("save", budget_s)), 0)
    assert summarise_ranks(ranks, Limits(), 0).phase == Phase("save", 7200)


def test_a_hook_is_silent_only_once_a_reading_has_shown_it_to_be():
    timers = RankTimers(0)
    timers.read_heartbeat(Heartbeat(ticks=1), 100)
    timers.read_heartbeat(Heartbeat(ticks=1), 100.4)
    assert timers.hook_is_ticking()
    timers.read_heartbeat(Heartbeat(ticks=1), 100.6)
    assert not timers.hook_is_ticking()


def test_a_failed_reading_counts_as_work():
    timers = RankTimers(0)
    timers.record_unknown_usage(100)
    assert timers.report(0, 101).idle_s == 1


def test_the_end_of_a_parents_last_child_gives_it_full_budgets():
    timers = RankTimers(0)
    timers.set_parent(True, 1)
    timers.set_parent(False, 900)
    timers.set_parent(False, 901)
    assert timers.report(0, 902).quiet_s == 2


def test_waiting_for_the_disk_is_a_wait_outside_the_job_and_no_work():
    timers = RankTimers(0)
    for now in range(200):
        timers.record_usage(Usage(kernel_io_s=now), Limits(), now)
    report = timers.report(0, 200)
    assert (report.idle_s, report.outside_age_s < 10) == (200, True)


RESTARTS = {
    "it has hung throughout": (Heartbeat(beats=5, ticks=1100), 0, 110, 110),
    "it has beaten since": (Heartbeat(beats=6, ticks=1100), 0, 0, 0),
    "it was suspended in between": (Heartbeat(beats=5, ticks=1000), 0, 100, 100),
    "it was suspended for half of that time": (Heartbeat(beats=5, ticks=1050), 0, 105, 105),
    "it worked until the daemon exited": (Heartbeat(beats=5, ticks=1100), 1, 110, 0),
}


@pytest.mark.parametrize(("heartbeat", "cpu_share", "quiet_s", "idle_s"), RESTARTS.values(), ids=RESTARTS)
def test_a_restarted_daemon_counts_only_the_time_that_it_is_sure_of(heartbeat, cpu_share, quiet_s, idle_s):
    earlier, later = RankTimers(0), RankTimers(110)
    earlier.read_heartbeat(Heartbeat(beats=5), 0)
    earlier.read_heartbeat(Heartbeat(beats=5, ticks=1000), 100)
    for now in range(101):
        earlier.record_usage(Usage(cpu_s=cpu_share * now), Limits(), now)
    later.read_heartbeat(heartbeat, 110)
    later.restore(earlier.save(100), Limits(), 110)
    report = later.report(0, 110)
    assert (report.quiet_s, report.idle_s) == (quiet_s, idle_s)


@pytest.mark.parametrize(("ticks", "quiet_s"), [(7, 100), (8, 0)], ids=["it is still stopped", "it was continued"])
def test_a_restarted_daemon_keeps_a_stopped_ranks_timers_only_while_it_stays_stopped(ticks, quiet_s):
    earlier, later = RankTimers(0), RankTimers(110)
    earlier.read_heartbeat(Heartbeat(beats=5, ticks=7), 0)
    earlier.set_stopped(True, 1)
    earlier.record_usage(Usage(), Limits(), 100)
    later.read_heartbeat(Heartbeat(beats=5, ticks=ticks), 110)
    later.restore(earlier.save(100), Limits(), 110)
    assert later.report(0, 110).quiet_s == quiet_s


@pytest.mark.parametrize(
    ("reading", "now", "progress_at"),
    [
        (Heartbeat(beats=2, progress_seen_at=100.1), 100.3, 100.1),
        (Heartbeat(beats=1, collective_changes=1, progress_seen_at=100.1), 100.3, 100.1),
        (Heartbeat(beats=2), 100.3, 100.3),
        (Heartbeat(beats=2, progress_seen_at=40), 100.3, 100.3),
        (Heartbeat(beats=2, progress_seen_at=900), 100.3, 100.3),
        (Heartbeat(beats=2, done=True, progress_seen_at=100.1), 100.3, 100.3),
        (Heartbeat(beats=2, progress_seen_at=100.1), 3700, 3700),
        (Heartbeat(beats=1, progress_seen_at=100.1), 100.3, 100),
    ],
    ids=[
        "a beat",
        "a collective",
        "the hook has not seen it, or is too old to say",
        "the hook's clock is behind",
        "the hook's clock is ahead",
        "the hook's time says nothing of done()",
        "the whole job may have been suspended",
        "no progress",
    ],
)
def test_progress_dates_from_when_the_hook_saw_it_only_if_that_time_can_be_trusted(reading, now, progress_at):
    timers = RankTimers(0)
    timers.read_heartbeat(Heartbeat(beats=1), 100)
    timers.read_heartbeat(reading, now)
    assert timers.progress_at == progress_at


def test_a_short_freeze_of_the_daemon_does_not_count_against_progress_that_came_before_it():
    timers = RankTimers(0)
    timers.read_heartbeat(Heartbeat(beats=1), 50)
    timers.read_heartbeat(Heartbeat(beats=1), 100)
    timers.skip_freeze(1.5, 101.5)
    timers.read_heartbeat(Heartbeat(beats=2, progress_seen_at=100.1), 101.5)
    assert timers.progress_at == 101.5


def test_a_wait_on_a_socket_before_the_last_progress_is_not_taken_for_one_after_it():
    timers = RankTimers(0)
    timers.read_heartbeat(Heartbeat(beats=1), 100)
    timers.read_heartbeat(Heartbeat(beats=2, socket_ticks=1, progress_seen_at=100.2), 100.3)
    assert not timers.report(0, 110).has_waited_outside
    assert summarise_ranks([timers], Limits(), 120).activity is Activity.IDLE
    timers.read_heartbeat(Heartbeat(beats=2, socket_ticks=2, progress_seen_at=100.2), 100.6)
    assert timers.report(0, 110).has_waited_outside
