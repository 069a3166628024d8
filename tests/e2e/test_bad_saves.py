"""A save that may hold NaN weights is made and confirmed, but does not count as the last good one."""

import itertools
import signal
from pathlib import Path

import msgspec
from harness.daemons import start_nodes
from harness.jobs import Job
from harness.losses import SAVES_AND_NAN_WHEN_TOLD, open_kinds, wait_for_warning
from harness.saves import PATIENT, ask_to_save, common_saves, saves_of, training

TIMEOUTS = PATIENT | {"stall": 60, "uneven": 60}
BAD = "that save may hold bad weights, because of the nonfinite warning"


def last_save(node, job):
    """Return the step of the last good save, and how many bad ones follow it."""
    save = node.status(job).get("last_save")
    return save and (save["step"], save["bad_saves_since"])


def test_the_last_good_save_is_the_one_before_the_fault_until_the_job_has_recovered(folder):
    nodes = start_nodes(folder)
    job = training(Job(folder, nodes, SAVES_AND_NAN_WHEN_TOLD, size=2, timeouts=TIMEOUTS))

    def wait_for_last_save(*expected):
        job.wait(lambda: all(last_save(node, job) == expected for node in nodes), f"the last save {expected}")

    good = ask_to_save(nodes[0], job)
    assert (good["caution"], good["stderr"]) == (None, "")
    job.advance(3)
    job.touch("quiet")
    job.advance(3)
    before_the_warning = ask_to_save(nodes[0], job)["step"]
    wait_for_last_save(before_the_warning, 0)
    job.touch("nan")
    warning = wait_for_warning(job, "nonfinite")
    assert (warning["last_save"]["step"], warning["last_save"]["bad_saves_since"]) == (good["step"], 1)
    job.wait(lambda: f"since the last good save, at step {good['step']}," in job.log(1), "the save in the warning")

    bad, caution = ask_to_save(nodes[1], job), f"{BAD}; the last good save is at step {good['step']}"
    assert (bad["status"], bad["saved"], bad["caution"]) == (0, True, caution)
    assert caution in bad["stderr"]
    job.wait(lambda: f"saved at step {bad['step']} (reason: requested), but {caution}" in job.log(), "the caution")
    wait_for_last_save(good["step"], 2)
    assert [node.metric("meshdog_job_last_save_step") for node in nodes] == [good["step"]] * 2
    assert "2 later saves may hold bad weights" in nodes[1].run("status").stdout

    (job.folder / "quiet").unlink()
    (job.folder / "nan").unlink()
    job.wait(lambda: not any("nonfinite" in open_kinds(node, job) for node in nodes), "the recovery", interval=0.2)
    wait_for_last_save(good["step"], 2)
    job.advance(3)
    recovered = ask_to_save(nodes[0], job)
    assert recovered["caution"] is None
    wait_for_last_save(recovered["step"], 0)

    job.advance(3)
    job.touch("nan")
    wait_for_warning(job, "nonfinite")
    stop = ask_to_save(nodes[1], job, "--stop")
    assert job.statuses() == [75, 75], job.log()
    assert common_saves(job)[-1] == (stop["step"], "requested", True)
    assert (stop["stopped"], stop["caution"]) == (True, f"{BAD}; the last good save is at step {recovered['step']}")
    verdict = job.verdict("preempted", [])
    assert verdict["summary"] == f"every rank saved at step {stop['step']}, to stop on request, but {stop['caution']}"
    assert verdict["last_save"]["step"] == recovered["step"]
    wait_for_last_save(recovered["step"], 1)


def test_the_last_good_save_outlasts_the_daemon_and_is_in_a_later_verdict(folder):
    [node] = start_nodes(folder, 1)
    job = training(Job(folder, [node], SAVES_AND_NAN_WHEN_TOLD, size=2, timeouts=TIMEOUTS))
    good = ask_to_save(node, job)["step"]
    job.advance(3)
    job.touch("nan")
    wait_for_warning(job, "nonfinite")
    assert ask_to_save(node, job)["caution"]

    def saved_counts():
        stored = msgspec.msgpack.decode(Path(f"{node.socket}.ranks").read_bytes())
        return [len(rank["saves"]) for rank in stored["ranks"]]

    job.wait(lambda: saved_counts() == [2, 2], "the daemon to write the saves down", interval=0.1)
    node.process.kill()
    node.restart()
    wait_for_warning(job, "nonfinite")
    assert last_save(node, job) == (good, 1)
    job.signal(signal.SIGKILL, [0])
    assert job.verdict("crash", [0])["last_save"]["step"] == good
    assert "since the last good save)" in node.run("incidents", "--kind", "crash").stdout


def test_a_job_with_no_good_save_keeps_to_its_interval_and_is_told_once(plain, nodes):
    body = f"Path('nan').touch()\n{SAVES_AND_NAN_WHEN_TOLD}"
    job = training(plain(body, size=2, timeouts=TIMEOUTS, env={"EVERY": 0.5}))
    wait_for_warning(job, "nonfinite")
    made = len(saves_of(job, 0))
    job.wait(lambda: len(saves_of(job, 0)) >= made + 4, "more saves", interval=0.1)
    times = [float(line) for line in job.read("times-0").split("\n")[:-1]]
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) > 0.49
    assert job.log(0).count(f"(reason: interval), but {BAD}; no save of this attempt is known to be good") == 1
    status = nodes[1].status(job)
    assert (status["last_save"], status["has_bad_save"]) == (None, True)
    assert "no save of this attempt is known to be good" in nodes[1].run("status").stdout
    assert nodes[1].metric("meshdog_job_last_save_age_seconds", job_name=job.name) == 0

    stop = ask_to_save(nodes[0], job, "--stop")
    assert job.statuses() == [75, 75], job.log()
    assert common_saves(job)[-1][0] == stop["step"]
    verdict = job.verdict("preempted", [])
    assert (verdict["last_save"], verdict["failure"]["signature"]) == (None, "bad_save")
