"""The part of the callbacks' saving that needs no framework."""

from datetime import timedelta

import pytest

import watchdog
from watchdog.integrations.saves import SaveCalls


@pytest.mark.parametrize(
    ("save_every", "save_on_request", "message"),
    [
        ("soon", True, "save_every of MeshdogCallback: 'soon' is not a duration"),
        (True, True, "save_every of MeshdogCallback: True is not a duration"),
        (-5, True, "save_every of MeshdogCallback: -5 is not a duration"),
        (timedelta(0), True, "0 leaves no time to train"),
        ("15m", False, "needs save_on_request=True"),
        (None, "no", "save_on_request of MeshdogCallback: 'no' is neither True nor False"),
    ],
)
def test_a_bad_argument_is_refused(save_every, save_on_request, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SaveCalls(save_every, save_on_request)


def test_steps_that_would_not_resume_exactly_are_skipped_unless_there_are_no_others(monkeypatch):
    monkeypatch.setattr(watchdog, "should_save", lambda: True)
    saves = SaveCalls("off", True)
    asked = [saves.after_step(resumes_exactly=mark == "+") for mark in "+-+--+----+-"]
    assert "".join("+" if request else "-" for request in asked) == "+-+--+--+++-"
