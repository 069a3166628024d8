"""The page that `meshdog report --html` writes, read without a browser."""

import re
import time
from html.parser import HTMLParser

import pytest
from harness.incidents import verdict
from harness.reports import HOSTILE, STARTED, as_explained, made_up
from msgspec.structs import replace

from watchdog.cli.html_report import charts, render
from watchdog.core import states
from watchdog.core.runs.report import AttemptSummary, Report, Seconds, Span, StepTimePoint


class Page(HTMLParser):
    """A page's text, and its tags with the names of their attributes."""

    def __init__(self, report, incidents=()):
        super().__init__()
        self.html, self.tags, self._texts = render(report, incidents), [], []
        self.feed(self.html)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, *(name for name, _ in attributes)))

    def handle_data(self, data):
        self._texts.append(data)


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    """Returns a function that sets the local time zone, which is UTC at first."""

    def choose(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    choose("UTC")
    yield choose
    monkeypatch.undo()
    time.tzset()


def report_of(wall_s=3600, attempts=(), **fields):
    """Return a report of 8 GPUs. An attempt is its outcome and kind, and a part's name gives its seconds."""
    parts = {part: fields.pop(part) for part in Seconds.__struct_fields__ if part in fields}
    history = tuple(AttemptSummary(number, 0, 1, *attempt) for number, attempt in enumerate(attempts, 1))
    usual = {"job": "j", "attempts": len(history) or 1, "world_size": 8, "gpus": 8, "started": STARTED}
    outcome = {"outcome": history[-1].outcome} if history else {}
    seconds = Seconds(training=wall_s - sum(parts.values()), **parts)
    return Report(wall_s=wall_s, seconds=seconds, history=history, **usual | outcome | fields)


HANG, PREEMPTED, FINISHED = ("failed", "hang"), ("stopped", "preempted"), ("finished",)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (report_of(attempts=[FINISHED]), "Lost to failures0%nothing stalled"),
        (report_of(attempts=[HANG, FINISHED], lost_s=450, redone_steps=9), "failures12%1.0 GPU hours, 9 steps"),
        (report_of(attempts=[FINISHED], lost_s=60, stalled=60, gpus=0), "Lost to failures1.7%8.0 rank minutes"),
        (report_of(attempts=[PREEMPTED, FINISHED], lost_s=1860, queued_s=1800), "Lost to restarts52%8.0 GPU minutes"),
        (report_of(lost_s=60, stalled=60, gpus=0, world_size=1), "Lost to failures1.7%1m00s"),
        (report_of(queued_s=1800), "Wall time1h00m4.0 GPU hours"),
        (report_of(), "slow steps?not measured"),
        (report_of(slowdown_steps=50), "slow steps0%no cause found"),
    ],
)
def test_the_large_numbers_give_the_cost_without_the_time_in_a_queue(report, expected):
    assert expected in Page(report).text


def test_the_page_has_every_part_of_the_report_and_of_the_evidence():
    page = Page(*made_up(text="llama"))
    for words in (
        "A hang cost 8m00s, or 32.0 GPU minutes.",
        "Attempt 1 ended at 21:54:00: rank 3 (llama) made no progress",
        "redonesteps that were trained, and then lost 5m00s5.3%",
        "median 1.5 s",
        "Waiting for inputrank 312% of training",
        "Llama is late. The time goes at llama.py:7.",
        "That could win back 9m36s, or 38.4 GPU minutes.",
        "MESHDOG_TIMEOUT_STALL=30s",
        "/srv/llama/model.py:3 in llama",
        'thread "llama" of rank 2 save.py:9 in write',
        "OSError llama upload.py:7 in upload",
        "rank 2: python llama",
        "after 30 steps (counted since launch)",
        "ended in a kill",
    ):
        assert words in page.text
    assert "Call <code>gc.freeze()</code>." in page.html
    assert "resolved" not in page.text
    targets = re.findall(r'href="([^"]*)"', page.html)
    assert (
        {*targets} == {"#incident-1", "#incident-2"} == {f"#{id}" for id in re.findall(r'id="(incident-\d)', page.html)}
    )


def test_users_text_adds_no_tag_or_attribute_and_can_be_encoded():
    plain, hostile = Page(*made_up(text="llama")), Page(*made_up(text=HOSTILE))
    assert hostile.tags == plain.tags
    assert hostile.text.count("<img src=x onerror=alert(1)>") > 30
    assert not re.search("[\x1b\u202e]", hostile.html.encode().decode())


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [(None, "still open"), ("resolved", "resolved, 1m30s later"), ("job_ended", "lasted until the job ended")],
)
def test_a_warning_says_how_it_ended(outcome, expected):
    stall = verdict("node0", kind="stall", action="warned", time=STARTED)
    stall = stall.close(STARTED + 90, states.Outcome(outcome)) if outcome else stall
    assert expected in Page(report_of(), [as_explained(stall)]).text


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (report_of(wall_s=0), "The job had no verdict and no warning."),
        (report_of(wall_s=0, timeline=(Span("startup", 1, 0, 0),)), "compared no steps"),
        (report_of(slowdown_steps=50), "over 50 steps, and found no time to win back"),
        (report_of(incidents=("a", "b")), "Not shown: 2 incidents"),
        (report_of(timeline=(Span("training", 1, 0, 3600),), step_times=(StepTimePoint(1, 1, 0, 0),)), "median 0 s"),
    ],
)
def test_a_report_with_little_in_it_says_what_is_missing(report, expected):
    assert expected in Page(report).text


def test_an_incident_without_its_private_parts_is_shown():
    report, _ = made_up()
    public = verdict("node0", summary="secret", headline="rank 1 crashed", time=STARTED).to_dict(private=False)
    text = Page(report, [public]).text
    assert "rank 1 crashed" in text
    assert "Evidence" not in text


def test_a_lane_of_many_spans_keeps_each_parts_share_and_brief_spans_stay_visible():
    spans = [
        Span(part, 1, 10 * n + a, 10 * n + b)
        for n in range(360)
        for part, a, b in [("training", 0, 8), ("saving", 8, 10)]
    ]
    (lane,) = charts.lanes(report_of(timeline=tuple(spans)))
    assert [box.height for box in lane.boxes] == pytest.approx([80, 20] * 120)
    spans = [Span("saving", 1, 0, 0.1), Span("training", 1, 0.1, 3599.9), Span("stalled", 1, 3599.9, 3600)]
    (lane,) = charts.lanes(report_of(timeline=tuple(spans)))
    assert [box[:3] for box in lane.boxes[1:]] == [("saving", 0, 0.12), ("stalled", 99.75, 0.25)]


def test_one_very_slow_step_does_not_flatten_the_graph():
    points = [StepTimePoint(at_s, 1, None, 600 if at_s == 7 else 0.3) for at_s in range(100)]
    report = report_of(timeline=(Span("training", 1, 0, 3600),), step_times=tuple(points))
    assert [tick.text for tick in charts.step_chart(report).ticks] == ["0 s", "200 ms", "400 ms", "600 ms"]
    assert "cuts off 1 higher value, up to 10m00s" in Page(report).text


@pytest.mark.parametrize(
    ("name", "wall_s", "expected"),
    [
        ("UTC", 50, ["21:03:10", "21:03:20", "21:03:30", "21:03:40"]),
        ("UTC", 5 * 3600, ["22:00", "23:00", "Jan 02", "01:00"]),
        ("IST-5:30", 3 * 3600, ["03:00", "03:30", "04:00", "04:30", "05:00"]),
        ("A0B,J3/2,J300", 4 * 86400, ["Jan 02", "Jan 03", "Jan 04", "Jan 05"]),  # The clocks change on January 3.
    ],
)
def test_the_time_axis_has_round_local_times(zone, name, wall_s, expected):
    zone(name)
    assert [tick.text for tick in charts.time_ticks(replace(report_of(), wall_s=wall_s))] == expected
