"""Which ranks the live views mark, how often they cause a roll call, and how the terminal view fits the screen."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from harness.live_views import MadeUpJob, large_view, serving
from msgspec.structs import replace

from watchdog.cli.views.live_frame import frame
from watchdog.cli.views.live_source import from_status
from watchdog.core.mesh.wire import Purpose
from watchdog.core.report import overview
from watchdog.core.samples import Exit, LastSave, Phase
from watchdog.core.saves import preemption
from watchdog.core.states import Action
from watchdog.core.verdicts import Culprit, Finding, Kind
from watchdog.daemon.api import overview_cache, shown_view
from watchdog.daemon.api.commands import ANYBODY
from watchdog.daemon.incidents.incident_files import incident_of


def hang(size=4, all_ranks=None, **last):
    """Return a job whose last rank hangs. `all_ranks` changes every rank's report, and `last` the last rank's."""
    view = large_view(size, hung=size - 1)
    view.ranks.update({number: replace(rank, **all_ranks or {}) for number, rank in view.ranks.items()})
    view.ranks[size - 1] = replace(view.ranks[size - 1], **last)
    return view


def entry_of(view, warned=False):
    job = MadeUpJob(view, "job")
    job.warnings.active = [SimpleNamespace(finding=Finding(Kind.STALL, "no progress"))] if warned else []
    return asyncio.run(overview_cache.summarise(job, view)).entry


def lines_of(answer, width=100, height=40, encoding="utf-8"):
    return frame(answer, width, height, encoding)


def text_of(*arguments, **options):
    return "\n".join(line.plain for line in lines_of(*arguments, **options))


CASES = {
    "a job that runs": (large_view(4, None), "", {"running": "0-3"}),
    "a wait as long as a usual step": (hang(all_ranks={"step_s": 40}), "", {"running": "0-3"}),
    "a declared phase": (hang(phase=Phase("save")), "", {"phase": "3", "waiting": "0-2"}),
    "a rank at work": (hang(work_age_s=0, activity_age_s=0), "", {"working": "3", "waiting": "0-2"}),
    "a hang": (hang(), "3", {"idle": "3", "waiting": "0-2"}),
    "a crash": (hang(alive=False, exit=Exit(-9)), "3", {"dead": "3", "waiting": "0-2"}),
    "silent and unwatched ranks": (
        large_view(24, None, silent=range(8, 16), unwatched=[20]),
        "",
        {"silent": "8-15", "unseen": "20", "running": "0-7,16-19,21-23"},
    ),
}


@pytest.mark.parametrize(("view", "marked", "grid"), CASES.values(), ids=CASES)
def test_a_suspect_is_marked_only_once_the_job_really_waits_and_every_rank_has_a_cell(view, marked, grid):
    entry = entry_of(view)
    assert (entry["marked"], entry["grid"]) == (marked, grid)


def test_a_rank_in_a_phase_is_marked_once_there_is_a_stall_warning():
    assert entry_of(hang(phase=Phase("save")), warned=True)["marked"] == "3"


def test_a_job_that_has_stopped_shows_the_save_that_it_stopped_with_and_no_dead_rank():
    view = hang(all_ranks={"alive": False, "exit": Exit(75)})
    job, stop = MadeUpJob(view, "job"), replace(preemption.stopped("signal", 150), last_save=LastSave(150, 0, 0))
    job.state.last_save = LastSave(120, 250, 30)  # The ranks exited before the stop's save was written for them.
    job.endings[job.current] = SimpleNamespace(
        finding=stop, verdict=SimpleNamespace(finding=stop), observed=False, began=0
    )
    entry = asyncio.run(overview_cache.summarise(job, view)).entry
    assert (entry["verdict"], entry["marked"], entry["grid"]) == ("preempted", "", {"done": "0-3"})
    assert (entry["last_save"]["step"], entry["last_save"]["steps_since"]) == (150, 0)


def test_no_rank_is_marked_if_every_rank_is_a_suspect():
    assert (overview.marked_ranks([], (0, 1, 2), 3), overview.marked_ranks([], (0, 1), 3)) == (set(), {0, 1})


def test_status_names_the_culprit_and_the_unwatched_ranks(tmp_path):
    with serving(hang(), tmp_path) as served:
        (job,) = served.wait(served.commands.status(ANYBODY))["jobs"]
        assert (job["culprits"], job["suspects"]) == ([{"rank": 3, "node": "gpu-0000"}], [])
        assert job["scheduler_job"] == "881204"
        served.job.view = large_view(4, None, silent=[2], unwatched=[3])
        (job,) = served.wait(served.commands.status(ANYBODY))["jobs"]
        assert (job["culprits"], job["unseen_ranks"], job["silent_ranks"]) == ([], "2-3", "2")


@pytest.mark.parametrize(
    ("view", "cpu_s", "interval_s"),
    [(large_view(4, None), 0, 1), (hang(), 0, 5), (large_view(3200, None), 0, 2), (large_view(4, None), 1, 9)],
    ids=["a moving job", "ranks that stand still", "400 nodes", "a second of work"],
)
def test_more_viewers_do_not_cause_more_roll_calls(view, cpu_s, interval_s, tmp_path, monkeypatch):
    with serving(view, tmp_path) as served:
        clock = SimpleNamespace(monotonic=lambda: now, process_time=lambda: served.roll_calls * cpu_s)
        monkeypatch.setattr(overview_cache, "time", clock)

        async def ask():
            await asyncio.gather(*(served.commands.overview(ANYBODY) for _ in range(20)))
            return served.roll_calls

        calls = []
        for now in (100, 100 + interval_s * 0.9, 100 + interval_s * 1.1):  # noqa: B007
            calls.append(served.wait(ask()))
        assert calls == [1, 1, 2]


def test_the_roll_calls_of_a_large_jobs_views_wait_for_the_judges_and_for_each_other(monkeypatch):
    job, views, events = MadeUpJob(large_view(512), "job"), shown_view.ShownViews(), []

    async def call_roll(job, purpose):
        events.append("begin")
        await asyncio.sleep(0)
        events.append("end")

    async def ask():
        job.judge_loop.is_calling = True
        calls = asyncio.gather(*(views.call_roll(job, purpose) for purpose in (Purpose.STATUS, Purpose.STACKS)))
        await asyncio.sleep(0.01)
        events.append("judged")
        job.judge_loop.is_calling = False
        await calls

    monkeypatch.setattr(shown_view, "_JUDGE_WAIT_S", 600)
    monkeypatch.setattr(shown_view.roll_call, "call_roll", call_roll)
    asyncio.run(ask())
    assert events == ["judged", "begin", "end", "begin", "end"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    with serving(large_view(silent=range(800, 808), hot=3021), tmp_path_factory.mktemp("large")) as served:
        all_ranks = tuple(Culprit(number, None) for number in range(16384))
        finding = Finding(Kind.STARTUP, "ranks never started", all_ranks, detail="a secret", advice="Look there.")

        async def ask():
            for number in range(30):
                served.store.put(incident_of(f"{number:010x}", finding, Action.KILLED, "gpu-0000", 1207))
                served.store._unsaved.clear()
            return await served.commands.overview(ANYBODY)

        answer = served.wait(ask())
    answer["jobs"][0]["marked"] = "9137"
    return answer


def test_the_overview_of_16384_ranks_is_small_and_lists_the_worst_nodes_and_the_latest_incidents(large):
    text = json.dumps(large)
    assert len(text) < 80_000
    assert "secret" not in text
    assert [node["node"] for node in large["jobs"][0]["nodes"][:4]] == ["gpu-0100", "gpu-0377", "gpu-1142", "gpu-0000"]
    assert [incident["id"] for incident in large["incidents"]] == [f"{number:010x}" for number in range(10, 30)]


@pytest.mark.parametrize(("width", "height"), [(1, 1), (20, 4), (40, 10), (80, 24), (300, 90)])
def test_the_terminal_view_fits_any_size_and_keeps_the_suspect(large, width, height):
    calm = large["jobs"][0] | {"job": "日本語" * 50, "marked": ""}
    lines = lines_of(large | {"jobs": [calm, *large["jobs"]]}, width, height)
    assert 0 < len(lines) <= height
    assert max(line.cell_len for line in lines) <= width
    assert any("SUSPECT" in line.plain for line in lines) == (height > 1)


def test_a_folded_cell_shows_the_worst_of_its_ranks(large):
    text = text_of(large, 80, 24, "ascii")
    rows = {int(words[0]): words[1] for words in map(str.split, text.splitlines()) if words[1:] and "---" in words[1]}
    assert "a cell is the worst of 32 ranks" in text
    assert rows[0] == "-" * 25 + "/" + "-" * 38
    assert rows[8192] == "-" * 29 + "X" + "-" * 34
    for part in ("2,048 nodes, 1 silent", "GPU 0 100% 71/80 GiB 58 C", "000000001d killed startup"):
        assert part in text
    assert text.isascii()


def test_control_characters_and_markup_in_any_text_stay_text(large):
    evil = "[red]\x1b[2J\n\x9b"
    job = large["jobs"][0] | {"job": evil, "summary": evil, "scheduler_job": evil}
    incident = large["incidents"][0] | {"job": evil, "summary": evil, "advice": evil}
    lines = lines_of(large | {"node": evil, "jobs": [job], "troubles": [evil], "incidents": [incident]}, 200, 60)
    assert all(line.plain.isprintable() for line in lines)
    assert sum(line.plain.count(r"[red]\x1b[2J\n\x9b") for line in lines) == 9


def test_the_oldest_status_with_no_node_details_is_shown_with_the_suspect_from_its_warning():
    job = {
        "job": "old",
        "id": "abcdef0123",
        "state": "waiting",
        "summary": "no progress",
        "world_size": 4,
        "ranks_seen": 3,
        "step": 7,
        "attempt": 1,
        "mode": "enforce",
        "nodes": ["a"],
        "budget": {"name": "stall", "limit_s": None, "used_s": 12},
        "warnings": [{"kind": "stall", "summary": "no progress"}],
        "ranks": [{"ranks": "0-1", "state": "waiting"}, {"ranks": "2", "state": "in a debugger"}],
    }
    warning = incident_of("0123456789", Finding(Kind.STALL, "no progress", (Culprit(2, "a"),)), Action.WARNED, "a", 0)
    text = text_of(from_status({"node": "a", "jobs": [job]}, [replace(warning, job="old").to_dict()]))
    for part in ("SUSPECT  rank 2", "1 □ waiting", "2 X stopped", "3 ? unseen", "12.0s of no limit"):
        assert part in text
