"""Which runs `meshdog report` takes for attempts of one job, and which job it shows."""

import pytest
from harness.run_records import Attempt, one_after_another
from msgspec.structs import replace

from watchdog.core.runs import lineage

DAY = 86400
SLURM, NAMED = {"scheduler_job": "7"}, {"is_named": True}


def run(first=None, last=None, outcome="failed", **fields):
    """Return an attempt with these labels, or with counted steps if there are none."""
    attempt = Attempt(labels=first is not None).train(range(first or 0, (last or 50) + 1))
    return attempt.end(outcome, **fields)


LINKS = {
    "a launcher's restart": (run(0, 90, launchers=("a",)), run(0, 90, launchers=("b", "a")), 4, "launcher"),
    "the next stage of a command": (run(0, 90, "finished", launchers=("a",)), run(0, 90, launchers=("a",)), 4, None),
    "a requeue": (run(**SLURM), run(**SLURM, requeues=1), DAY, "scheduler"),
    "a requeue after a clean exit": (run(outcome="finished", **SLURM), run(**SLURM, requeues=1), 60, "scheduler"),
    "a requeue off a dead node": (run(outcome="running", **SLURM), run(**SLURM, requeues=1), 9, "scheduler"),
    "a retry in a batch script": (run(**SLURM), run(**SLURM), 4, "scheduler"),
    "a new run in one allocation": (run(0, 90, **SLURM), run(0, 90, **SLURM), 4, None),
    "a scheduler's id that is reused": (run(**SLURM), run(**SLURM, requeues=1), 90 * DAY, None),
    "a resume": (run(0, 90), run(50, 200, command="with --resume"), DAY, "resumed"),
    "a resume from the same save again": (run(50, 60), run(50, 200), 4, "resumed"),
    "more steps for a finished job": (run(0, 90, "finished"), run(91, 200), 4, "resumed"),
    "a branch from a finished job": (run(0, 90, "finished"), run(50, 200), 4, None),
    "a resume from a step never reached": (run(0, 90), run(500, 600), 4, None),
    "unless its daemon was killed": (run(0, 90, "unknown"), run(500, 600), 60, "resumed"),
    "a resume weeks later": (run(0, 90), run(50, 200), 30 * DAY, None),
    "a rerun from the start": (run(0, 90, **NAMED), run(1, 90, **NAMED), 4, None),
    "another name": (run(0, 90), run(50, 200, job="other"), 4, None),
    "another user": (run(0, 90), run(50, 200, uid=5), 4, None),
    "at the same time": (run(0, 90), run(50, 200), -8, None),
    "while the first still runs": (run(0, 90, "running"), run(50, 200), 4, None),
    "counted steps, and a script's name": (run(), run(), 4, None),
    "counted steps, and a chosen name": (run(**NAMED), run(**NAMED), 4, "name"),
    "but another command": (run(**NAMED), run(**NAMED, command="other"), 4, None),
    "but the next day": (run(**NAMED), run(**NAMED), DAY, None),
    "but the first had finished": (run(outcome="finished", **NAMED), run(**NAMED), 4, None),
}


@pytest.mark.parametrize(("earlier", "later", "wait_s", "link"), LINKS.values(), ids=LINKS)
def test_what_makes_a_run_the_next_attempt(earlier, later, wait_s, link):
    records = one_after_another(earlier, later, wait_s=wait_s)
    assert lineage.link(earlier, later) == link
    assert lineage.find_job(records, later.id) == (records if link else [later])


def test_each_run_of_a_sweep_continues_its_own_attempt():
    firsts = [run(0, 90, command=command, started=1000 + index) for index, command in enumerate("abc")]
    seconds = [run(50, 99, command=command, started=1100 + index) for index, command in enumerate("abc")]
    for pair in zip(firsts, seconds, strict=True):
        assert lineage.find_job([*seconds, *firsts], pair[1].id) == list(pair)


def test_a_job_is_found_by_any_of_its_names_and_the_default_is_the_latest():
    old = one_after_another(run(0, 90, kind="hang", address="host:1", **SLURM), run(50, 99, "finished"))
    newer, other = run(0, 9, started=2000), run(0, 9, job="other", started=3000)
    records = [*old, newer, other]
    assert [lineage.find_job(records, name) for name in ("7", "host:1", old[0].verdict, old[1].id)] == [old] * 4
    assert [lineage.find_job(records, name) for name in (None, "train.py", "train")] == [[other], [newer], []]
    running = run(0, 9, "running", started=900)
    assert lineage.find_job([*records, running], None) == [running]


def test_of_the_nodes_copies_the_best_has_seen_the_end_and_has_the_lowest_rank():
    whole = run(0, 90, kind="node_lost", first_rank=8, aliases=("first",))
    lost = replace(whole, id="first", aliases=(), first_rank=0, kind="", outcome="unknown")
    assert lineage.one_for_each_attempt([lost, replace(whole, first_rank=16), whole]) == [whole]
