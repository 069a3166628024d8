"""What the views show of a late node, a long step and a pause, how jobs are ordered, and the list of incidents."""

import asyncio
import dataclasses
import json
import math
import urllib.error
import urllib.request

import pytest
from harness.live_views import MadeUpJob, large_view, serving
from harness.processes import wait_for
from msgspec.structs import replace

from watchdog.cli.views import text_views
from watchdog.cli.views.live_frame import frame
from watchdog.core.mesh.wire import MemberState
from watchdog.core.progress.rank_timers import RankTimers
from watchdog.core.report import evidence, overview
from watchdog.core.report.late_answers import LastAnswers, with_last_answers
from watchdog.core.report.shown_state import with_real_progress
from watchdog.core.samples import Error, Heartbeat, ProcessState, Snapshot, Thread, ThreadError
from watchdog.core.slowdowns.slowdown import Slowdown, Slowdowns
from watchdog.core.states import Action, Outcome
from watchdog.core.verdicts import Finding, Kind
from watchdog.daemon.api import overview_cache
from watchdog.daemon.incidents.incident_files import incident_of
from watchdog.daemon.job import roll_call

NODE = "gpu-0001"
IN_LOADER = (("/lib/python3.12/selectors.py", 1, "select"), ("/torch/utils/data/dataloader.py", 2, "_next_data"))
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def changed(view, ranks=None, **fields):
    for number in view.ranks if ranks is None else ranks:
        view.ranks[number] = replace(view.ranks[number], **fields)
    return view


def quiet_for(seconds, **fields):
    return changed(large_view(4, 3), quiet_s=seconds, beat_age_s=seconds, synced_age_s=seconds, **fields)


def entry_of(view, late=()):
    return asyncio.run(overview_cache.summarise(MadeUpJob(view, "job"), view, late)).entry


# When the node last answered, when roll calls missed it, since when gossip doubts it, and its answer's age if late.
LATE = {
    "a short stop": (0, [2], None, [2]),
    "no earlier answer": (None, [2], None, [None]),
    "no answer for long": (None, [2, 8], None, []),
    "two short stops with no roll call between": (0, [2, 9], None, [9]),
    "an answer that is too old": (0, [2, 16], None, []),
    "just suspected": (0, [4], 3, [4]),
    "suspected for long before the first roll call": (0, [9], 3, []),
}


@pytest.mark.parametrize(("answered_at", "missed_at", "doubted_at", "ages"), LATE.values(), ids=LATE)
def test_a_node_is_late_only_for_a_while(answered_at, missed_at, doubted_at, ages):
    job, last = MadeUpJob(large_view(16, 11), "job"), LastAnswers()
    view = job.answer_from(NODE)
    if answered_at is not None:
        last.record(job.answers, answered_at)
    for now in missed_at:
        last.record({}, now)
        late = last.late_nodes(view, job.state.members.by_id.values(), {NODE: doubted_at} if doubted_at else {}, now)
    assert [node.age_s for node in late] == ages
    lost = [replace(job.state.members.by_id[NODE], state=MemberState.LOST)]
    assert last.late_nodes(view, lost, {}, missed_at[0]) == []


@pytest.mark.parametrize("hung", [3, 11], ids=["the suspect is here", "the suspect is on the late node"])
def test_a_late_node_changes_neither_the_suspect_nor_the_time_left(hung):
    job, last = MadeUpJob(large_view(16, hung), "job"), LastAnswers()
    view = changed(job.answer_from(NODE), quiet_s=50, beat_age_s=50, synced_age_s=50)
    last.record(job.answers, 0)
    late = last.late_nodes(view, job.state.members.by_id.values(), {}, 3)
    entry = entry_of(with_last_answers(view, late), late)
    assert (entry["marked"], entry["budget"]) == (str(hung), {"name": "stall", "limit_s": 120, "used_s": 50})
    assert entry["late"] == {"nodes": [NODE], "count": 1, "ranks": "8-15", "age_s": 3}


@pytest.mark.parametrize("answers", [True, False], ids=["it answers soon", "it does not"])
def test_a_late_node_with_no_earlier_answer_is_asked_again_and_no_wrong_countdown_is_shown(
    answers, tmp_path, monkeypatch, capsys
):
    with serving(large_view(16, 11), tmp_path) as served:
        served.job.view = served.job.answer_from(NODE)
        replies, served.job.answers = [{}, served.job.answers if answers else {}], {}

        async def call_others(*arguments, only):
            return replies.pop(0) if replies else {}

        monkeypatch.setattr(roll_call, "call_others", call_others)
        status = served.status()
    text_views.show_status(status)
    text = capsys.readouterr().out
    assert ("waiting for rank 11" in text, "budget: stall" in text, "late: no answer" not in text) == (answers,) * 3
    assert "busy" not in text


STEPS = {
    "5 s into a step of 8 s": (quiet_for(5, step_s=8), "running"),
    "the second step": (quiet_for(5, step_s=0, beats=1), "running"),
    "the third step": (quiet_for(14, step_s=0, beats=2, earlier_beat_age_s=22), "running"),
    "a host that runs ahead": (quiet_for(5, step_s=0.1, recurring_gap_s=8), "running"),
    "over two steps": (quiet_for(17, step_s=8), "waiting"),
    "over half of the timeout": (quiet_for(70, step_s=100), "waiting"),
    "a stopped rank": (changed(quiet_for(5, step_s=8), [3], process=ProcessState(1, "stopped")), "waiting"),
}


@pytest.mark.parametrize(("view", "state"), STEPS.values(), ids=STEPS)
def test_an_ordinary_long_step_is_shown_as_running(view, state):
    assert entry_of(view)["state"] == state


@pytest.mark.parametrize(
    ("progress_at", "gap_s"),
    [((1, 1.1, 1.2, 9, 17, 17.1, 25), 8), ((1, 1.1, 61), 0), ((1, 9, *(9 + n / 2 for n in range(1, 99)), 66), 0)],
    ids=["a host that runs ahead", "one long gap", "two rare gaps"],
)
def test_gaps_recur_only_if_several_fill_most_of_the_time(progress_at, gap_s):
    timers = RankTimers(0)
    for changes, now in enumerate(progress_at):
        timers.read_heartbeat(Heartbeat(beats=1, collective_changes=changes), now)
    assert timers.report(0, progress_at[-1] + 100).recurring_gap_s == gap_s


def test_a_paused_job_shows_what_its_ranks_really_do():
    view = changed(large_view(4, 3), quiet_s=0, activity_age_s=math.inf)  # A pause keeps restarting the timers.
    view = dataclasses.replace(changed(view, [2], process=ProcessState(1, "stopped")), paused_s=60)
    assert entry_of(with_real_progress(view))["grid"] == {"stopped": "2", "idle": "3", "waiting": "0-1"}
    healthy = dataclasses.replace(large_view(4, None), paused_s=60)
    assert entry_of(with_real_progress(healthy))["grid"] == {"running": "0-3"}


def test_troubled_jobs_come_first():
    jobs = [
        {"state": "waiting", "marked": "3"},
        {"state": "running", "warnings": [{"kind": "nonfinite"}]},
        {"state": "ended", "verdict": "hang"},
        {"state": "running", "late": {"count": 1}},
        {"state": "ended", "verdict": "preempted"},
    ]
    assert [overview.urgency({"warnings": []} | job) for job in jobs] == [0, 1, 2, 3, 4]


def test_the_terminal_shows_a_counted_step_a_loader_a_killed_stall_and_only_to_the_owner_a_place(tmp_path):
    view = changed(large_view(4, 3), automatic=True)
    changed(view, [3], snapshot=Snapshot(IN_LOADER, False, view.ranks[3].snapshot.groups))
    stall = incident_of("0123456789", Finding(Kind.STALL, "no progress"), Action.WARNED, "gpu-0000", 1207)
    with serving(view, tmp_path) as served:
        served.add(stall.close(stall.time, Outcome.KILLED))
        served.job.slowdowns[served.job.current] = Slowdowns((Slowdown("input", (3,), 0.12, "", place="a.py:4"),))
        answers = [served.wait(served.commands.overview(uid)) for uid in (1207, 1208)]
    owners, others = ("\n".join(line.plain for line in frame(answer, 120, 40, "utf-8")) for answer in answers)
    for part in ("18,251 steps since launch", "on gpu-0000, waiting for its DataLoader", "ended in a kill stall"):
        assert part in others
    assert "12% input (rank 3) at a.py:4" in owners
    assert "12% input (rank 3)\n" in others


def test_the_incidents_routes_page_search_and_show_nothing_private(tmp_path):
    view = changed(large_view(4, 3), command_line="train.py --token secret")
    changed(
        view,
        [3],
        snapshot=Snapshot(IN_LOADER, False, ()),
        workers=(ProcessState(7, "stopped", command="pt_data_worker"), ProcessState(8, "running", program="secret")),
        threads=(Thread(name="secret", stack=(("/secret/torch/serialization.py", 1, "save"),)),),
        thread_errors=(ThreadError("secret", Error("SecretError", "secret")),),
    )
    hang = incident_of("f" * 10, Finding(Kind.HANG, "rank 3 hung", detail="secret"), Action.KILLED, "gpu-0000", 0)
    others = [replace(hang, id=f"{n:010x}", job=f"job{n % 2}", time=n) for n in range(44)]
    with serving(view, tmp_path) as served:
        served.add(*others, replace(hang, evidence=evidence.gather(view, [3])))

        def get(path):
            try:
                return json.load(DIRECT.open(f"http://{served.http}/api/v1/{path}"))
            except urllib.error.HTTPError as error:
                return error.code

        pages = [get(f"history?page={number}") for number in (3, 2, 1)]
        assert [item["id"] for page in pages for item in page["incidents"]] == [item.id for item in (*others, hang)]
        assert get("history?page=999") == pages[0]
        assert [get(f"history?find={words}")["found"] for words in ("JOB1+hang+root", "secret")] == [22, 0]
        refused = ["history?page=0", "history?page=x", f"history?find={'x' * 201}", "incident", "incident?id=00"]
        assert list(map(get, refused)) == [400, 400, 400, 400, 404]
        wait_for(lambda: get("incident?id=fff")["evidence"], "the evidence")
        shown = get("incident?id=fff")
    assert "secret" not in json.dumps(shown).lower()
    assert {finding["text"] for finding in shown["evidence"]["findings"]} == {
        "waiting for its DataLoader",
        "1 DataLoader worker, stopped",
        "1 child process, running",
        "a thread was writing a checkpoint",
        "another thread had raised an exception",
    }
