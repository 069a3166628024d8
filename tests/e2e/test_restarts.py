"""torchrun's restarts and resizes: only the old attempt is ended."""

import signal
import sys

import pytest
from harness.daemons import start_nodes
from harness.jobs import SHORT
from harness.processes import free_port

# torchrun's store outlives an attempt, so each gets a file of its own to meet by.
RESTARTING = """
    first = not os.path.exists("fault")
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting-{first}", rank=RANK, world_size=WORLD)
    for step in steps(10**9 if first else 100):
        if first and faulty(step):
            sleep_for_ever()
    mark(f"finished-{RANK}")
    dist.destroy_process_group()  # Or gloo's thread may abort the process as Python ends.
"""
RESIZED = """
    for step in steps(together=None):
        mark(f"world-{WORLD}")
        if os.path.exists("finish"):
            break
"""

# A stand-in for a torchrun that is always quicker to restart its rank than meshdog's SIGTERM is to arrive.
QUICK_TORCHRUN = """
import os, signal, subprocess, sys, time
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
subprocess.run([sys.executable, "train.py"])
restarted = subprocess.Popen([sys.executable, "train.py", "restarted"])
while not (signals and os.path.exists("restarted")):
    time.sleep(0.02)
restarted.terminate()
sys.exit(restarted.wait())
"""


def c10d():
    return ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize("rendezvous", [list, c10d], ids=["static", "c10d"])
def test_the_attempt_that_torchrun_starts_after_a_verdict_runs_to_its_end(gloo, rendezvous):
    job = gloo(RESTARTING, size=2, torchrun=["--max-restarts=3", *rendezvous()], env={"TEST_OWN_GROUP": 1})
    assert job.statuses() == [0, 0], job.log()
    assert all((job.folder / f"finished-{rank}").exists() for rank in range(2))
    for node in job.nodes:
        assert [(each["kind"], [c["rank"] for c in each["culprits"]]) for each in node.verdicts(job)] == [("hang", [1])]
        history = node.ended_report(job)["history"]
        assert [(each["kind"], each["first_step"], each["last_step"]) for each in history][1:] == [("", 0, 99)]
        assert (history[0]["kind"], history[0]["redone_steps"]) == ("hang", 12)


def test_an_elastic_job_that_grows_is_left_alone(plain, folder):
    nodes = start_nodes(folder)
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}  # Or torchrun itself hangs as it grows.
    job = plain(RESIZED, nodes=nodes, size=4, ranks=[], timeouts=SHORT | {"node_lost": 2}, env=env)
    flags = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-conf=last_call_timeout=1", *c10d()]
    for index, world in enumerate((2, 4)):
        job.processes.append(job.torchrun(index, flags))
        job.read(f"world-{world}")
    job.wait(lambda: any(each["ranks_seen"] == 4 for each in nodes[1].json("status")["jobs"]), "the grown job")
    job.advance(100, node=1)
    job.touch("finish")
    job.assert_left_alone()


def test_a_frozen_node_that_wakes_after_it_was_replaced_ends_only_its_own_ranks(plain, folder):
    first, frozen, spare = start_nodes(folder, 3)
    body = "for step in steps(together=None): os.path.exists('finish') and sys.exit(0)"
    timeouts = SHORT | {"node_lost": 2, "uneven": 60}
    old = plain(body, nodes=[first, frozen], size=2, timeouts=timeouts)
    old.watched(0), old.watched(1)
    frozen.process.send_signal(signal.SIGSTOP)
    old.signal(signal.SIGSTOP, [1])
    old.signal(signal.SIGTERM, [0])
    old.wait(lambda: old.processes[0].poll(), "the launcher's own clean-up")
    new = plain(body, nodes=[first, spare], size=2, timeouts=timeouts, name=old.name, port=old.port)
    new.watched(1)
    frozen.process.send_signal(signal.SIGCONT)
    old.wait(lambda: old.processes[1].poll(), "the leftover to be ended")
    new.advance(30, node=1)
    new.touch("finish")
    assert new.statuses() == [0, 0]
    assert "ending job" not in new.log()


def test_kill_during_the_grace_of_another_verdict_still_stops_the_restart(plain):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: mark("terminated"))
        if os.path.exists("fault"):
            mark("restarted")
        train(sleep_for_ever, together=None)
    """
    job = plain(body, size=2, torchrun=["--max-restarts=1"], timeouts=SHORT | {"grace": 4})
    job.read("terminated")
    assert job.nodes[0].run("kill", job.name).returncode == 0
    assert 0 not in job.statuses()
    assert not (job.folder / "restarted").exists()


def test_a_rank_that_a_launcher_restarted_just_before_it_was_ended_is_no_new_failure(folder, plain, nodes):
    body = """
        if "restarted" not in sys.argv:
            train(lambda: watchdog.abort("NaN", restart=False))
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        warm_up()
        mark("restarted")
        sleep_for_ever()
    """
    (folder / "torchrun").write_text(QUICK_TORCHRUN)
    job = plain(body, nodes=nodes[:1], size=1, python=(sys.executable, folder / "torchrun"), timeouts={"stall": 600})
    job.statuses()
    assert "ZeroDivisionError" in job.log()
    statuses = [status for status in nodes[0].ask("status")["jobs"] if status["job"] == job.name]
    assert [status["verdict"] for status in statuses if status["verdict"]] == ["abort"]


def test_a_pause_does_not_outlast_the_run_that_it_was_given_for(plain):
    job = plain("for step in steps(together=None): pass", size=2)
    job.watched(0), job.watched(1)
    assert job.nodes[0].run("pause", job.name).returncode == 0
    job.signal(signal.SIGKILL)
    job.statuses()
    job.start()
    job.wait(lambda: job.nodes[1].status(job)["attempt"] == 2 and job.watched(1)["state"] == "running", "the next run")
    job.processes[-1].kill()
    job.statuses()
    # A node may hear of the pause's end before the next run, and then records the first run's deaths too.
    for node in job.nodes:
        (second,) = job.wait(
            lambda node=node: [each for each in node.verdicts(job) if each["attempt"] == 2], "a verdict"
        )
        assert (second["kind"], second["culprits"]) == ("crash", [{"rank": 1, "node": "node1"}])
