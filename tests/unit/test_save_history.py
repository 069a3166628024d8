"""Which save is the last good one, and what follows a job that trains wrongly, as tables."""

import pytest
from msgspec.structs import replace

from collectors.heartbeats import save_cells
from watchdog.common import shm_layout
from watchdog.common.save_protocol import Stage, pack
from watchdog.core.checks.bad_saves import BadSaves
from watchdog.core.checks.warnings import CheckWarning
from watchdog.core.samples import Heartbeat, LastSave
from watchdog.core.saves.history import SaveHistory
from watchdog.core.verdicts import Finding, Kind

CELLS = save_cells([1] * shm_layout.CELLS)


def confirmed(call, /, **fields):
    """Return the cells after a save at this call, whose step, beats and time are the same number."""
    saved = {"confirmed_step": call, "confirmed_beats": call, "confirmed_at": call, "step": call, "beats": call}
    return replace(CELLS, **saved | {"calls": call + 3, "call": call, "order": pack(7, Stage.CONFIRMED)} | fields)


def warning(good, kind="nonfinite", number=0, **fields):
    return CheckWarning(f"{number:010}", Finding(Kind.STEP_SKEW, "", new_kind=kind), good_save_calls=good, **fields)


def resolved(good, last=25, number=0):
    return warning(good, number=number, is_resolved=True, last_bad_save_call=last)


# A number is a save at that call. A pair is a warning, and the calls by the time that this node learns of it.
# Then come the last good save, and the number of bad ones after it.
STORIES = {
    "no warning": ([10, 20], (20, 0)),
    "a save before the fault": ([10, (warning(15), 16)], (10, 0)),
    "a save that a good reading followed at once": ([10, 15, (warning(15), 16)], (15, 0)),
    "saves between the fault and the warning": ([10, 16, 20, (warning(15), 25)], (10, 2)),
    "saves after the warning": ([10, (warning(15), 16), 20, 30], (10, 2)),
    "more bad saves than are kept": ([10, (warning(15), 16), *range(20, 520)], (10, 500)),
    "no good save": ([(warning(0), 3), 10], None),
    "same_data spoils no save": ([10, (warning(None, "same_data"), 12), 20], (20, 0)),
    "a bad save stays bad": ([10, (warning(15), 16), 20, (resolved(15), 25)], (10, 1)),
    "a save after the recovery": ([10, (warning(15), 16), 20, (resolved(15), 25), 30], (30, 0)),
    "a node that learns of the recovery late": ([10, 20, 30, (resolved(15), 50)], (30, 0)),
    "a node that has missed a recovery": ([10, (warning(15), 16), 20, (resolved(22, number=1), 26), 30], (30, 0)),
    "a warning that is corrected": ([10, 14, (warning(15), 16), (warning(12, serial=1), 17), 20], (10, 2)),
    "a corrected warning is resolved": ([(warning(5), 6), (warning(4, serial=1), 7), (resolved(4), 25), 30], (30, 0)),
    "another kind is still open": (
        [10, (warning(15), 16), (warning(12, "diverged"), 17), (resolved(15), 25), 30],
        (10, 1),
    ),
    "a second fault": ([10, (warning(15), 16), 20, (resolved(15), 25), 30, 40, (warning(35, number=1), 45)], (30, 1)),
    "a warning that reaches further back": (
        [10, 20, (warning(25), 26), 30, (resolved(25, last=35), 35), 40, (warning(15, "diverged"), 45)],
        (10, 3),
    ),
}


@pytest.mark.parametrize(("events", "expected"), STORIES.values(), ids=STORIES)
def test_the_last_good_save(events, expected):
    history, bad = SaveHistory(), BadSaves()
    for event in events:
        for _ in range(2):  # A daemon sees the same cells at every sample.
            history.record(confirmed(event)) if isinstance(event, int) else bad.record(*event)
            history.mark(bad)
    last_good = history.last_good(Heartbeat(beats=1000, step=1000), now=1000)
    assert last_good == (expected and LastSave(expected[0], 1000 - expected[0], 1000 - expected[0], expected[1]))
    assert bool(history.bad_kind) == (expected is None or expected[1] > 0)


@pytest.mark.parametrize(
    "later_round",
    [{"order": pack(8, Stage.CANCELLED), "call": 0}, {"call": 30, "beats": 30}],
    ids=["cancelled", "a stop"],
)
def test_a_save_whose_call_a_later_round_has_replaced_is_taken_to_be_at_the_latest_call(later_round):
    (history := SaveHistory()).record(confirmed(10, calls=33, **later_round))
    assert history.newest_call == 33


def test_a_stop_counts_once_when_its_confirmation_follows():
    history, bad = SaveHistory(), BadSaves()
    bad.record(warning(15), 16)
    history.record(confirmed(10))
    history.record_stop(confirmed(10, calls=20, step=20, beats=20), now=19.5)
    history.record(confirmed(20))
    history.mark(bad)
    assert history.last_good(Heartbeat(beats=20, step=20), now=20) == LastSave(10, 10, 10, 1)
