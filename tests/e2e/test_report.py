"""`meshdog report` on a job under the node's service. The tests of restarts and requeues check its other cases."""

import json

import pytest
from harness.daemons import meshdog, start_nodes
from harness.jobs import SHORT, Job

# The first run waits after step 29, and crashes after step 39. A run that finds a checkpoint resumes from it.
RESUMING = """
    import contextlib
    first = int(Path("checkpoint").read_text()) if os.path.exists("checkpoint") else 0
    for step in range(first, 60):
        time.sleep(0.03)
        if (first, step) == (0, 30):
            mark("waiting"), wait_for("go on")
        if (first, step) == (0, 40):
            mark(f"at-40-{RANK}"), wait_for(f"at-40-{1 - RANK}")
            1 / 0 if LAST else sleep_for_ever()
        watchdog.beat(step)
        if step == 19:
            with watchdog.phase("save", protect=True), watchdog.phase("its last part", protect=True):
                Path("saved").write_text("20")
        if step == 24:
            with contextlib.suppress(OSError), watchdog.phase("a save that fails", protect=True):
                raise OSError
"""


def stored_report(node):
    return json.loads(meshdog("report", "--json", "--state-dir", node.state_dir).stdout or "{}")


def test_a_job_is_accounted_for_across_a_killed_daemon_and_a_rerun_and_apart_from_a_new_run(folder):
    nodes = start_nodes(folder)
    job = Job(folder, nodes, RESUMING, size=2, timeouts=SHORT | {"stall": 600, "uneven": 600})
    job.read("waiting")
    job.wait(lambda: stored_report(nodes[0]).get("steps") == 30, "the record to be stored")
    job.wait(lambda: stored_report(nodes[1]), "the other node's")
    assert [node.json("report")["outcome"] for node in nodes] == ["running"] * 2
    nodes[0].process.kill(), nodes[0].process.wait()
    found = stored_report(nodes[0])
    assert (found["outcome"], found["steps"], "A daemon stopped" in found["notes"][0]) == ("unknown", 30, True)

    nodes[0].restart()
    job.watched(), job.watched(1)
    job.touch("go on")
    crash = job.verdict("crash", [1])
    job.statuses()
    (job.folder / "saved").rename(job.folder / "checkpoint")
    job.port += 1  # Only its steps show that this is the same job. These ranks never use the port.
    job.start()
    job.statuses()
    for node in nodes:
        found = node.ended_report(job)
        keys = ("outcome", "incident", "first_step", "last_step", "redone_steps")
        assert [tuple(attempt[key] for key in keys) for attempt in found["history"]] == [
            ("failed", crash["id"], 0, 39, 20),
            ("finished", "", 20, 59, 0),
        ]
        assert (found["saves"], sum(found["seconds"].values())) == (1, pytest.approx(found["wall_s"]))
        job.wait(lambda node=node: len(list((node.state_dir / "runs").iterdir())) == 2, "one file for each attempt")

    unrelated = Job(folder, nodes, "warm_up(5, None)", size=2, name=job.name)
    unrelated.statuses()
    job.wait(lambda: nodes[1].ended_report(job)["attempts"] == 1, "the report on the new run alone")
    assert nodes[1].run("report", crash["id"], "--html", folder / "page.html").returncode == 0
    assert "ZeroDivisionError" in (folder / "page.html").read_text()
