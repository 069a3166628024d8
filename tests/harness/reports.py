"""Made-up reports and incidents, for the page that `meshdog report --html` writes."""

import dataclasses
import json
import random
from collections import Counter

from msgspec.structs import replace

from harness.incidents import verdict
from harness.live_views import large_view, node_of
from watchdog.core import states
from watchdog.core.report import evidence
from watchdog.core.runs.report import Advice, AttemptSummary, Outcome, Report, Seconds, Span, StepTimePoint
from watchdog.core.samples import Error, Phase, Thread, ThreadError
from watchdog.core.slowdowns.slowdown import Slowdown

STARTED = 1_767_301_380  # 2026-01-01 21:03 UTC.
HOSTILE = "</title></style></pre><script>alert(1)</script><img src=x onerror=alert(1)>\"'{{7*7}}\u202e\x1b[31m\ud800"


def as_explained(incident):
    return json.loads(json.dumps(incident.to_dict(evidence=True)))


def hang_evidence(size, text, odd_ranks=1):
    """Return the evidence of a hang. The last ranks each have their own stack, and `text` wherever users can put it."""
    view = large_view(size, hung=size - 1)
    ranks = dict(view.ranks)
    for number in range(size - odd_ranks, size):
        stack = tuple((f"/srv/{text}/model.py", number + depth, text) for depth in range(min(3 * odd_ranks, 40)))
        snapshot = replace(ranks[number].snapshot, stack=stack)
        ranks[number] = replace(ranks[number], node=text, snapshot=snapshot, phase=Phase(text, 47))
    error = Error("OSError", text, (("upload.py", 7, "upload"),))
    threads = {"threads": (Thread((("save.py", 9, "write"),), text),), "thread_errors": (ThreadError(text, error),)}
    ranks[size - 2] = replace(ranks[size - 2], command_line=f"python {text}", **threads)
    ranks[0] = replace(ranks[0], automatic=True, step=29)
    return evidence.gather(dataclasses.replace(view, ranks=ranks), [size - 1])


def made_up(size=4, attempts=2, text="train", odd_ranks=1, rounds=4):
    """Return a report and its incidents. Each attempt saves `rounds` times, and all but the last then hang.

    An attempt starts in 120 s. A round is 600 s of training and 30 s of saving. A hang loses 300 s of steps, and takes
    120 s to be judged and 60 s to be restarted.
    """
    noise, spans, points, history, incidents = random.Random(0), [], [], [], []
    found = hang_evidence(size, text, odd_ranks)

    def add(part, seconds):
        start_s = spans[-1].end_s if spans else 0
        spans.append(Span(part, number, start_s, start_s + seconds))
        if part in ("training", "redone"):
            every_s = 30 * (1 + attempts * rounds // 30)
            moments = range(start_s + -start_s % every_s, start_s + seconds, every_s)
            points.extend(StepTimePoint(at_s, number, None, noise.gauss(1.5, 0.05)) for at_s in moments)

    for number in range(1, attempts + 1):
        add("startup", 120) if number == 1 else add("restarting", 60)
        first_step = (number - 1) * rounds * 400
        attempt = AttemptSummary(number, spans[-1].start_s, 0, Outcome.FINISHED, first_step=first_step)
        for _ in range(rounds):
            add("training", 600)
            add("saving", 30)
        if number < attempts:
            add("redone", 300)
            add("stalled", 120)
            headline = f"rank {size - 1} ({text}) made no progress for 2m00s in phase {text}"
            said = {"job": text, "headline": headline, "summary": headline, "time": STARTED + spans[-1].end_s}
            more = {"notes": (f"rank 0 waits in {text}",), "advice": f"Look at `{text}`.", "evidence": found}
            hang = verdict(node_of(size - 1), size - 1, kind="hang", **said | more)
            stall = verdict(text, kind="stall", action="warned", **said | {"time": hang.time - 60})
            incidents += [stall.close(hang.time, states.Outcome.KILLED, hang.id), hang]
            attempt = replace(attempt, outcome=Outcome.FAILED, kind="hang", incident=hang.id, headline=headline)
            attempt = replace(attempt, redone_steps=200)
        steps = rounds * 400 + attempt.redone_steps
        history.append(replace(attempt, end_s=spans[-1].end_s, steps=steps, last_step=first_step + steps))
    seconds = Counter()
    for span in spans:
        seconds[span.part] += span.end_s - span.start_s
    report = Report(
        job=text,
        id="5d1c09ab",
        wall_s=spans[-1].end_s,
        attempts=attempts,
        seconds=Seconds(**seconds),
        slowdowns=(
            Slowdown("input", (size - 1,), 0.12, f"Give {text} more workers.", f"{text} is late.", f"{text}.py:7", 1),
            Slowdown("garbage_collection", (0, 1, 2), 0.03, "Call `gc.freeze()`.", rank_count=size),
        ),
        slowdown_steps=1000,
        outcome=Outcome.FINISHED,
        started=STARTED,
        world_size=size,
        nodes=-(-size // 8),
        gpus=size,
        scheduler_job=text,
        steps=sum(attempt.steps for attempt in history),
        lost_s=480 * (attempts - 1),
        redone_steps=200 * (attempts - 1),
        saves=attempts * rounds,
        history=tuple(history[-200:]),
        timeline=tuple(spans),
        step_times=tuple(points),
        incidents=tuple(incident.id for incident in incidents),
        advice=(Advice("timeouts", f"Its longest pause was in {text}.", f"MESHDOG_TIMEOUT_STALL=30s # {text}"),),
        notes=(f"The steps of {text} were counted.",),
    )
    return report, [as_explained(incident) for incident in incidents[-50:]]
