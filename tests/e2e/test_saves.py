"""`should_save()` with the node service: requests, intervals, stops, and every misuse."""

import json
import signal
import subprocess
import sys

import pytest
from harness.daemons import MESHDOG, start_nodes
from harness.processes import clean_env
from harness.saves import PATIENT, ask_to_save, common_saves, saves_of, training

IMPATIENT = PATIENT | {"deadlock": 1.5}


def assert_trains_on(job):
    job.advance(5)
    assert job.running() == job.processes, job.log()
    assert all(node.verdicts(job) == [] for node in job.nodes)


@pytest.mark.parametrize(
    ("uses_torch", "body"),
    [
        (True, "train_and_save()"),
        (False, "train_and_save()"),
        (True, "time.sleep(0.3 * RANK); train_and_save(together=None)"),
    ],
    ids=["gloo", "no torch", "ranks that run apart"],
)
def test_every_rank_saves_at_one_call_whichever_node_is_asked(plain, gloo, nodes, uses_torch, body):
    job = training((gloo if uses_torch else plain)(body, timeouts=PATIENT))
    answers = [ask_to_save(node, job) for node in (*nodes, *nodes)]
    assert [(answer["status"], answer["saved"], answer["stopped"]) for answer in answers] == [(0, True, False)] * 4
    assert common_saves(job) == [(answer["step"], "requested", False) for answer in answers]
    for node in nodes:
        job.wait(lambda node=node: node.status(job)["last_save"]["step"] == answers[-1]["step"], "the last save")
    assert nodes[1].run("save", job.name).stdout == f"Job {job.name} saved at step {common_saves(job)[-1][0]}.\n"
    assert_trains_on(job)


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_stop_ends_every_rank_with_75_and_blames_nobody(gloo, nodes, mode):
    job = training(gloo("train_and_save()", timeouts=PATIENT, env={"MESHDOG_MODE": mode}))
    answer = ask_to_save(nodes[1], job, "--stop")
    assert (answer["status"], answer["stopped"]) == (0, True), answer
    assert job.statuses() == [75] * 4, job.log()
    assert common_saves(job) == [(answer["step"], "requested", True)]
    verdict = job.verdict("preempted", [])
    assert (verdict["severity"], verdict["last_save"]["step"]) == ("silent", answer["step"])
    assert "Traceback" not in job.log()


def test_an_interval_saves_again_and_again(gloo):
    job = gloo("train_and_save(every='0.3s')", timeouts=PATIENT)
    job.wait(lambda: len(saves_of(job, 3)) >= 3, "three saves")
    first = [saves_of(job, rank)[:2] for rank in range(4)]
    assert first == [first[0]] * 4
    assert {reason for _, reason, _ in first[0]} == {"interval"}


def test_an_interval_that_passes_as_the_job_finishes_gives_no_warning(plain, nodes):
    body = """
    for step in steps(5):
        save_if_asked(step)
    if LAST:
        watchdog.done()
        mark("done")
    wait_for("done")
    save_if_asked(5, every=0.01)
    with watchdog.phase("upload"):
        time.sleep(2)
    """
    job = plain(body, timeouts=PATIENT, size=2)
    assert job.statuses() == [0, 0]
    assert "no save was confirmed" not in job.log()


def test_a_verdict_says_how_many_steps_are_lost(gloo, nodes):
    body = """
    for step in steps():
        save_if_asked(step)
        Path(f"socket-{RANK}").write_text(os.environ["MESHDOG_SOCKET"]) if step == 3 else None
        if LAST and os.path.exists("strike"):
            Path("struck").write_text(str(step - 1))
            raise ValueError("broken")
    """
    job = training(gloo(body, timeouts=PATIENT))
    step = ask_to_save(nodes[0], job)["step"]
    job.advance(5)
    job.touch("strike")
    report = job.assert_ended("crash", [3])
    assert f"{int(job.read('struck')) - step} steps since the last save, at step {step}," in report


def test_drain_stops_the_jobs_that_can_save_and_leaves_the_others(folder, plain):
    nodes = start_nodes(folder)
    saving = [training(plain("train_and_save()", nodes=nodes, timeouts=PATIENT, size=2)) for _ in range(2)]
    other = plain("for _ in steps(): pass", nodes=nodes, timeouts=PATIENT, size=2)
    other.watched(1)
    done = nodes[1].run("drain", "--json")
    stopped = {job["job"]: job["stopped"] for job in json.loads(done.stdout)["jobs"]}
    assert (done.returncode, stopped) == (1, {saving[0].name: True, saving[1].name: True, other.name: False})
    assert f"job {other.name} confirmed no save: ranks 0-1 never called should_save()" in done.stderr
    assert [job.statuses() for job in saving] == [[75, 75]] * 2
    assert_trains_on(other)


def test_a_grave_gpu_warning_saves_and_the_job_goes_on(on_gpus, machines):
    job = training(on_gpus("train_and_save()", timeouts=PATIENT))
    machines[1].xid(1, 119)
    job.wait(lambda: all(saves_of(job, rank) for rank in range(4)), "a save")
    assert common_saves(job)[0][1:] == ("hardware", False)
    assert_trains_on(job)


LOOP = """
    for step in steps():
        {}
        if step == 8:
            Path(f"socket-{{RANK}}").write_text(os.environ["MESHDOG_SOCKET"])
"""
MISUSES = {
    "only some ranks call": ("RANK < 3 and save_if_asked(step)", "rank 3 never called should_save(); call it once"),
    "different counts": (
        "[save_if_asked(step) for _ in range(1 + LAST)]",
        "ranks may call should_save() different numbers of times",
    ),
    "never entered": ("watchdog.should_save() if LAST else save_if_asked(step)", "rank 3 never entered the request"),
    "raises": (
        "with __import__('contextlib').suppress(ZeroDivisionError): save_if_asked(step, save=lambda: 1 / (RANK - 2))",
        "the save raised an exception on rank 2",
    ),
}


@pytest.mark.parametrize("stop", [(), ("--stop",)], ids=["save", "stop"])
@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_gets_a_message_and_the_job_trains_on(gloo, nodes, misuse, stop):
    line, message = MISUSES[misuse]
    job = gloo(LOOP.format(line), timeouts=IMPATIENT)
    job.read("socket-0"), job.read("socket-3"), job.watched(0), job.watched(1)
    answer = ask_to_save(nodes[1], job, *stop)
    assert (answer["status"], answer["saved"], answer["stopped"]) == (1, False, False)
    assert message in answer["problem"]
    assert message in answer["stderr"]
    assert_trains_on(job)
    assert nodes[0].status(job)["last_save"] is None
    assert [message in warning["summary"] for warning in nodes[0].warnings(job, "save_warning")] == [True]
    if misuse in ("only some ranks call", "different counts"):
        assert common_saves(job) == []


def test_a_save_that_never_ends_is_reported_and_then_ended_as_a_hang(gloo, nodes):
    body = "train_and_save(save=lambda: LAST and sleep_for_ever())"
    job = training(gloo(body, timeouts=IMPATIENT | {"save": 4, "busy": 6}))
    problem = ask_to_save(nodes[0], job)["problem"]
    assert problem == "rank 3 did not finish saving within 4.0s; if a save takes longer, raise MESHDOG_TIMEOUT_SAVE"
    assert "save" in job.assert_ended("hang", [3])


def test_a_save_may_take_longer_than_a_stall(gloo, nodes):
    job = training(
        gloo("train_and_save(save=lambda: RANK == 0 and time.sleep(LONG))", timeouts=IMPATIENT | {"stall": 1})
    )
    assert ask_to_save(nodes[1], job)["saved"]
    assert_trains_on(job)


def test_a_frozen_daemon_fails_the_request_and_a_later_one_succeeds(folder, gloo):
    nodes = start_nodes(folder)
    job = training(gloo("train_and_save()", nodes=nodes, timeouts=IMPATIENT))
    nodes[1].process.send_signal(signal.SIGSTOP)
    assert "no daemon answers for ranks 2-3" in ask_to_save(nodes[0], job)["problem"]
    nodes[1].process.send_signal(signal.SIGCONT)
    training(job)
    answer = ask_to_save(nodes[0], job)
    assert common_saves(job) == [(answer["step"], "requested", False)]
    job.wait(lambda: nodes[0].status(job)["warnings"] == [], "the warning to be resolved")


def test_a_stop_needs_no_daemon_once_the_ranks_are_saving(folder, gloo):
    nodes = start_nodes(folder)
    body = """
    try:
        train_and_save(save=lambda: (mark(f"saving-{RANK}"), wait_for("go"), time.sleep(0.2 * (RANK == 0))))
    except SystemExit as stop:
        os._exit(stop.code)  # So rank 0, which is the last to save, takes torch's store with it at once.
    """
    job = training(gloo(body, nodes=nodes, timeouts=PATIENT))
    command = [*MESHDOG, "save", "--stop", "--socket", nodes[0].socket]
    asking = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=clean_env())
    for rank in range(4):
        job.read(f"saving-{rank}")
    for node in nodes:
        node.process.kill()
    job.touch("go")
    assert job.statuses() == [75] * 4, job.log()
    assert len(common_saves(job)) == 1
    assert (asking.wait(), "lost contact" in asking.stderr.read()) == (1, True)


@pytest.mark.parametrize("every", ["'soon'", "-1", "0", "[]", "float('nan')"])
def test_a_bad_interval_gives_one_notice_and_requests_still_work(plain, nodes, every):
    job = training(plain(f"train_and_save(every={every}, together=None)", timeouts=PATIENT, size=1, nodes=nodes[:1]))
    answer = ask_to_save(nodes[0], job)
    assert common_saves(job) == [(answer["step"], "requested", False)]
    assert job.log().count("meshdog: every= of should_save(): ") == 1, job.log()


def test_with_no_daemon_it_is_false_after_one_notice(folder):
    script = "import time, watchdog\nfor _ in range(30): time.sleep(0.01); assert not watchdog.should_save(0.01)"
    env = clean_env(MESHDOG_SOCKET=folder / "none.sock")
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("meshdog:"), "nor asked to save" in done.stderr) == (0, 1, True)
