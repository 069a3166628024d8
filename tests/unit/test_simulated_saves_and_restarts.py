"""Jobs that both save and restart, in the seeded simulator."""

from unittest import mock

import pytest
from simulator import seeds
from simulator.save_restart_stories import OLD_ORDER
from simulator.save_stories import SPLIT

from watchdog.core.mesh.attempts import Attempts
from watchdog.hook.saves.rounds import Rounds
from watchdog.sidecar.child_command import ChildCommand

pytestmark = pytest.mark.slow
KIND = "saves-and-restarts"


def test_saves_meet_faults_votes_and_the_next_attempt():
    missing = {"faults during a save", "disturbances during a save", "votes during a save", "asked during a restart"}
    missing |= {"stops", "saves by every rank, after a restart", "old orders and requests that reached a new attempt"}
    missing |= {"seeds in which a request went through a relay"}
    for seed in range(100):
        result = seeds.run(seed, KIND)
        assert not result.violations, "\n".join(result.log)
        if not (missing := {what for what in missing if not result.total(what)}):
            return
    pytest.fail(f"no seed had {missing}")


def vote_alone(rounds, order, call, choice, timeout_s, vote=Rounds._vote):
    with mock.patch.object(rounds, "_votes", mock.Mock(vote=lambda question, choice, timeout_s: choice)):
        return vote(rounds, order, call, choice, timeout_s)


@pytest.mark.parametrize(
    ("owner", "name", "flaw", "rule"),
    [
        (Attempts, "find", lambda attempts, random_id: attempts.current, OLD_ORDER),
        (Rounds, "_vote", vote_alone, SPLIT),
        (ChildCommand, "add_signal", lambda *_: None, "safety: a node restarted after SIGTERM"),
    ],
    ids=["every request is about the current attempt", "a rank decides without the store", "a signal is forgotten"],
)
def test_a_planted_flaw_is_found(owner, name, flaw, rule):
    with mock.patch.object(owner, name, flaw):
        assert any(rule in seeds.run(seed, KIND).violations for seed in range(300))
