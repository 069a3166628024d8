"""Which runs `meshdog report` takes for attempts of one job, and which job it shows."""

import pytest
from harness.run_records import Attempt, one_after_another
from msgspec.structs import replace

from watchdog.core.runs import commands, lineage

DAY = 86400
SLURM, NAMED = {"scheduler_job": "7"}, {"is_named": True}


def run(first=None, last=None, outcome="failed", **fields):
    """Return an attempt with these labels, or with counted steps if there are none."""
    attempt = Attempt(labels=first is not None).train(range(first or 0, (last or 50) + 1))
    return attempt.end(outcome, **fields)


def typed(line, folder="/b"):
    """Return the fields that a record has for this command."""
    plain, place = commands.describe(["python", *line.split()], folder)
    return {"command": line, "plain_command": plain, "folder": place}


B, B_RESUMED = typed("train.py --config b"), typed("train.py --config b --resume ck/50")
A, A_ELSEWHERE, B_ELSEWHERE = typed("train.py --config a"), typed("train.py -a", "/a"), typed(B["command"], "/a")
LAUNCHER = {"launchers": ("a",)}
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
    "a resume with a changed setting": (run(0, 90, **A), run(50, 200, **B), 4, "resumed"),
    "a resume in a new folder": (run(0, 90, **B_ELSEWHERE), run(50, 200, **B_RESUMED), 4, "resumed"),
    "another command in another folder": (run(0, 90, **A_ELSEWHERE), run(50, 200, **B), 4, None),
    "another script of that name": (run(0, 90, **typed("a/train.py")), run(50, 99, **typed("b/train.py")), 4, None),
    "two commands from one pretrained step": (run(5000, 5090, **A), run(5000, 5200, **B), 4, None),
    "two folders from one pretrained step": (run(5000, 5090, **B_ELSEWHERE), run(5000, 5200, **B), 4, None),
    "but --resume is no difference": (run(50, 60, **B), run(50, 200, **B_RESUMED), 4, "resumed"),
    "and a chosen name is enough": (run(50, 60, **A_ELSEWHERE, **NAMED), run(50, 99, **B, **NAMED), 4, "resumed"),
    "the next trial of a sweep": (run(0, 90, **A, **LAUNCHER), run(0, 90, **B, **LAUNCHER), 4, None),
    "a restart with other arguments": (run(0, 9, **A, **LAUNCHER), run(0, 9, **B, **LAUNCHER, launch=2), 4, "launcher"),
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


@pytest.mark.parametrize("other", [A, A_ELSEWHERE, B_ELSEWHERE])
@pytest.mark.parametrize("resumed", [B, B_RESUMED])
def test_a_resume_continues_its_own_attempt_and_not_a_later_job_of_that_name(other, resumed):
    first, between, second = records = one_after_another(run(0, 55, **B), run(0, 249, **other), run(50, 99, **resumed))
    assert [lineage.find_job(records, each.id) for each in records] == [[first, second], [between], [first, second]]


def test_a_launcher_is_better_evidence_than_an_older_run_with_the_same_command():
    records = one_after_another(run(0, 90, **B), run(0, 90, **A, **LAUNCHER), run(50, 99, **B, **LAUNCHER))
    assert lineage.find_job(records, None) == records[1:]


@pytest.mark.parametrize(
    ("more", "is_same"),
    [
        ("--resume", True),
        ("--resume_from_checkpoint ck/50", True),
        ("--ckpt_path=ck/50", True),
        ("+trainer.resume=true", True),
        ("--local-rank=3", True),
        ("--resume --seed 2", False),
        ("--resume=ck other.yaml", False),
        ("--data resumes.json", False),
    ],
)
def test_which_arguments_leave_a_command_the_same(more, is_same):
    plain, other = (typed(line)["plain_command"] for line in ("train.py --lr 1", f"-u train.py {more} --lr 1"))
    assert (plain == other) == is_same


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
    (best,) = lineage.one_for_each_attempt([lost, replace(whole, first_rank=16), whole])
    assert (replace(best, other_nodes={}), set(best.other_nodes)) == (whole, {0, 16})
