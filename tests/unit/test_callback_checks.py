"""The part of the callbacks' checks that needs no framework."""

import pytest

import watchdog
from watchdog.integrations.checks import CheckCalls


def test_a_bad_argument_is_refused():
    with pytest.raises(TypeError, match="log_loss of MeshdogCallback: 'no' is neither True nor False"):
        CheckCalls("no")


def test_a_model_is_watched_only_if_there_are_other_ranks(monkeypatch):
    monkeypatch.setattr(watchdog, "watch", (watched := []).append)
    for world_size in (1, 2):
        CheckCalls(log_loss=True).begin(f"a model on {world_size}", world_size)
    assert watched == ["a model on 2"]
