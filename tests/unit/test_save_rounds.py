"""How a daemon writes orders to one rank's memory, and what the rank does about them, as tables."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec.structs import replace

from collectors.heartbeats import save_cells
from watchdog.common import shm_layout
from watchdog.common.save_protocol import SaveState, Stage
from watchdog.core.samples import Heartbeat, LastSave
from watchdog.core.saves import orders
from watchdog.core.saves.history import SaveHistory
from watchdog.core.saves.orders import RecentRounds, SaveOrder
from watchdog.hook.saves import votes
from watchdog.hook.saves.rounds import Order, Rounds

CHECK, HOLD, CHOSEN, SAVE, CONFIRMED, FAILED, CANCELLED = Stage
ROUND, CALL = 7, 21


class Votes:
    """A store in which another rank may have voted first."""

    def __init__(self):
        self.first, self.cast, self.added, self.has_all = None, [], [], False

    def vote(self, question, choice, timeout_s):
        self.cast.append(choice)
        self.timeout_s = timeout_s
        return self.first or choice

    def has_every_rank(self, counter, add, timeout_s):
        self.added.append(add)
        return self.has_all


def order(stage, round_id=ROUND, **fields):
    fields = {"reason": "signal", "stop": True, "wait_s": 10, "timeout_s": 60} | fields
    return SaveOrder(round_id, stage, CALL if stage > HOLD else 0, **fields)


class Rank:
    """A rank at step 120 that has been given the orders of these stages."""

    def __init__(self, *stages, state=None):
        self.cells, self.votes = memoryview(bytearray(shm_layout.SIZE)).cast("q"), Votes()
        self.cells[shm_layout.SAVE_CALLS] = self.cells[shm_layout.BEATS] = CALL
        self.cells[shm_layout.STEP] = 120
        self.rounds = Rounds(self.cells, self.votes)
        for stage in stages:
            self.give(order(stage))
        if state is not None:
            self.rounds.report(ROUND, state)

    def give(self, given):
        for first, *values in orders.writes_for(given, save_cells(self.cells), busy_s=1800, now=50):
            for index, value in enumerate(values, first):
                self.cells[index] = value

    @property
    def state(self):
        return orders.state_in(save_cells(self.cells))

    def heartbeat(self, **fields):
        return Heartbeat(save=save_cells(self.cells), **fields)


@pytest.mark.parametrize(
    ("stages", "kept"),
    [
        ([CHECK], None),
        ([CHOSEN, SAVE, CONFIRMED, CANCELLED], None),
        ([HOLD, CHOSEN], CHOSEN),
        ([HOLD, SAVE, CHOSEN, HOLD], SAVE),
        ([HOLD, CANCELLED, CHOSEN], CANCELLED),
    ],
)
def test_a_rank_joins_a_round_only_at_hold_and_its_stage_only_rises(stages, kept):
    rank = Rank(*stages)
    assert rank.rounds.read_order()[:2] == ((0, 0) if kept is None else (ROUND, kept))
    assert rank.cells[shm_layout.SAVE_ORDERED] == (kept is not None)


@pytest.mark.parametrize(
    ("stage", "state", "is_free"),
    [
        (HOLD, None, False),
        (CHOSEN, SaveState.WAITING, False),
        (SAVE, SaveState.SAVING, False),
        (FAILED, SaveState.TRAINING, False),
        (CONFIRMED, SaveState.STOPPING, False),
        (CANCELLED, SaveState.WAITING, True),
        (HOLD, SaveState.DECLINED, True),
        (SAVE, SaveState.SAVED, True),
        (FAILED, SaveState.RAISED, True),
    ],
)
def test_a_rank_joins_another_round_only_when_it_has_finished_with_its_own(stage, state, is_free):
    rank = Rank(HOLD, stage, state=state)
    assert orders.rank_save(0, rank.heartbeat(), True, order(CHECK, 8)).has_order is is_free
    rank.give(order(HOLD, 8))
    answer = orders.rank_save(0, rank.heartbeat(), True, order(HOLD, 8))
    assert (answer.has_order, answer.state) == (is_free, SaveState.TRAINING)


@pytest.mark.parametrize(("stages", "stage"), [([], HOLD), ([HOLD], CHOSEN), ([HOLD, CHOSEN], SAVE)])
def test_the_stage_is_written_after_all_that_goes_with_it(stages, stage):
    written = [first for first, *_ in orders.writes_for(order(stage), save_cells(Rank(*stages).cells), 0, 0)]
    assert written[1:] == [shm_layout.SAVE_ORDER, shm_layout.SAVE_ORDERED][: 2 if stage is HOLD else 1]


def test_a_timeout_that_is_off_and_a_reason_of_a_later_release_are_written():
    rank = Rank()
    for stage in (HOLD, SAVE):
        rank.give(order(stage, timeout_s=math.inf, reason="eclipse"))
    assert rank.rounds.read_order() == Order(ROUND, SAVE, CALL, "requested", True, 10, 1e12, 300)


@pytest.mark.parametrize(
    ("before", "is_overtaken"),
    [
        ([], False),
        ([(7, CHECK), (7, HOLD)], False),
        ([(6, CHECK), (7, CHECK), (6, CANCELLED)], False),
        ([(7, CHECK), (7, CANCELLED)], True),
        ([(7, CANCELLED), (7, CHECK)], True),
        ([(7, CHECK), (8, CHECK)], True),
    ],
)
def test_a_hold_is_overtaken_by_a_later_stage_or_round(before, is_overtaken):
    recent = RecentRounds()
    assert not any(recent.is_overtaken(order(stage, round_id)) for round_id, stage in before)
    assert recent.is_overtaken(order(HOLD, 7)) is is_overtaken


@pytest.mark.parametrize(
    ("alive", "fields", "has_ended"),
    [(True, {}, False), (False, {}, True), (True, {"done": True}, True), (True, {"shutting_down": True}, True)],
)
def test_a_rank_has_ended_once_it_no_longer_trains(alive, fields, has_ended):
    for heartbeat in (Heartbeat(**fields), Rank().heartbeat(**fields)):
        assert orders.rank_save(0, heartbeat, alive, order(CHECK)).has_ended is has_ended


@pytest.mark.parametrize(
    ("last", "step", "expected"),
    [
        (FAILED, 150, None),
        (CONFIRMED, 150, LastSave(120, 8, 30)),
        (CONFIRMED, None, LastSave(120, 8, 4)),
        (CONFIRMED, 3, LastSave(120, 8, 4)),
    ],
    ids=["not confirmed", "by label", "no label", "the label began again"],
)
def test_the_steps_since_the_last_save(last, step, expected):
    rank = Rank(HOLD, SAVE)
    rank.rounds.at_call(CALL, 0)
    rank.give(order(last))
    history, heartbeat = SaveHistory(), rank.heartbeat(beats=CALL + 4, step=step)
    history.record(heartbeat.save)
    assert history.last_good(heartbeat, now=58) == expected


GO_ON, WAIT, SAVES = "go on", "wait", "saves"
FOR, AGAINST = f"{CALL} signal 1", "no"
# The stage, the call, the time waited and the first vote; then the decision, the rank's own vote and its state.
AT_A_CALL = {
    "held": (HOLD, 20, 9.9, None, WAIT, None, SaveState.WAITING),
    "held for too long": (HOLD, 20, 10, None, GO_ON, AGAINST, SaveState.DECLINED),
    "before the chosen call": (CHOSEN, 20, 0, None, GO_ON, None, SaveState.TRAINING),
    "at the chosen call": (CHOSEN, 21, 9.9, None, WAIT, None, SaveState.WAITING),
    "no order comes": (CHOSEN, 21, 10, None, GO_ON, AGAINST, SaveState.DECLINED),
    "no order comes, but another rank has saved": (CHOSEN, 21, 10, FOR, SAVES, AGAINST, SaveState.OFFERED),
    "the others save at a later call": (HOLD, 20, 10, FOR, GO_ON, AGAINST, SaveState.TRAINING),
    "ordered to save later": (SAVE, 20, 0, None, GO_ON, None, SaveState.TRAINING),
    "ordered to save": (SAVE, 21, 0, None, SAVES, FOR, SaveState.OFFERED),
    "ordered to save, but another rank has given up": (SAVE, 21, 0, AGAINST, GO_ON, FOR, SaveState.DECLINED),
    "past the chosen call": (SAVE, 22, 0, None, GO_ON, AGAINST, SaveState.DECLINED),
    "another rank's save has failed": (FAILED, 21, 0, FOR, SAVES, FOR, SaveState.OFFERED),
    "cancelled": (CANCELLED, 21, 0, None, GO_ON, None, SaveState.DECLINED),
}


@pytest.mark.parametrize("row", AT_A_CALL.values(), ids=AT_A_CALL)
def test_a_call_of_should_save(row):
    stage, call, waited_s, first, decision, vote, state = row
    rank = Rank(HOLD, stage)
    rank.votes.first = first
    expected = {GO_ON: False, WAIT: True, SAVES: Order(ROUND, stage, CALL, "signal", True, 10, 60, 300)}[decision]
    assert rank.rounds.at_call(call, waited_s) == expected
    assert (rank.votes.cast, rank.state) == ([vote] if vote else [], state)


def test_a_rank_that_missed_the_order_learns_from_the_vote_why_it_saves():
    rank = Rank(HOLD)
    rank.give(replace(order(CHOSEN), reason="requested", stop=False))
    rank.votes.first = f"{CALL} time_limit 1"
    assert rank.rounds.at_call(CALL, 10)[3:5] == ("time_limit", True)


@pytest.mark.parametrize("state", [SaveState.OFFERED, SaveState.SAVED, SaveState.DECLINED, SaveState.IGNORED])
def test_a_rank_decides_once_in_a_round(state):
    rank = Rank(HOLD, SAVE, state=state)
    assert (rank.rounds.at_call(CALL, 0), rank.state, rank.votes.cast) == (False, state, [])


def test_a_rank_gives_up_well_before_the_others_collective_times_out():
    rank = Rank(HOLD)
    rank.cells[shm_layout.COLLECTIVE_TIMEOUT_MS] = 6000
    assert [rank.rounds.at_call(20, waited_s) for waited_s in (1.9, 2)] == [True, False]


@pytest.mark.parametrize(("stage", "torch_s", "timeout_s"), [(SAVE, 0, 10), (CHOSEN, 0, 300), (CHOSEN, 600, 200)])
def test_a_rank_in_doubt_waits_longer_for_the_store(stage, torch_s, timeout_s):
    rank = Rank(HOLD, stage)
    rank.cells[shm_layout.COLLECTIVE_TIMEOUT_MS] = torch_s * 1000
    rank.rounds.at_call(CALL, 10)
    assert rank.votes.timeout_s == timeout_s


# The stage, whether the store has counted every rank, the time waited and the first vote; then whether the job stops.
AFTER_THE_SAVE = {
    "others still save": (SAVE, False, 69, None, None),
    "the leader confirms": (CONFIRMED, False, 0, None, True),
    "the store has counted every rank": (SAVE, True, 0, None, True),
    "another rank has given up": (CONFIRMED, True, 0, "no", False),
    "the round has failed": (FAILED, True, 0, None, False),
    "the round has failed, but another rank is stopping": (FAILED, False, 0, "yes", True),
    "no news comes": (SAVE, False, 70, None, False),
}


@pytest.mark.parametrize(
    ("stage", "has_all", "waited_s", "first", "stops"), AFTER_THE_SAVE.values(), ids=AFTER_THE_SAVE
)
def test_whether_a_rank_stops(stage, has_all, waited_s, first, stops):
    rank = Rank(HOLD, stage, state=SaveState.SAVING)
    rank.votes.first, rank.votes.has_all = first, has_all
    assert rank.rounds.should_stop(rank.rounds.read_order(), waited_s) is stops
    assert rank.state is {None: SaveState.WAITING_TO_STOP, True: SaveState.STOPPING, False: SaveState.SAVED}[stops]


def test_a_rank_that_waits_to_stop_counts_itself_once_and_seldom_asks_the_store():
    rank = Rank(HOLD, SAVE, state=SaveState.SAVING)
    for waited_s in (0, 0.1, 0.4, 0.6, 0.7):
        rank.rounds.should_stop(rank.rounds.read_order(), waited_s)
    assert rank.votes.added == [1, 0]


@pytest.mark.parametrize(("world_size", "has_all"), [(2, True), (4, False)])
def test_a_store_that_serves_only_part_of_the_job_never_counts_every_rank(world_size, has_all):
    c10d = SimpleNamespace(_get_default_store=lambda: SimpleNamespace(add=lambda key, add: 2))
    dist = SimpleNamespace(distributed_c10d=c10d, get_world_size=lambda: 2)
    with mock.patch.object(votes, "distributed", lambda: dist):
        assert votes.StoreVotes(lambda: world_size).has_every_rank("saved", 1, timeout_s=60) is has_all
