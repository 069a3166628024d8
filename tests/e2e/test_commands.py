"""Viewing and controlling jobs: status, explain, stacks, pause, resume, kill, HTTP and warnings."""

import json
import re
import time

from harness.daemons import meshdog
from harness.jobs import SHORT
from harness.slow_jobs import slowdown_of
from prometheus_client.parser import text_string_to_metric_families

HANG_ON_REQUEST = """
    for step in steps():
        if LAST and os.path.exists("hang"):
            mark("fault")
            wait_for("wake")
"""


def test_status_shows_the_whole_job_from_either_node_and_over_http(gloo):
    job = gloo(HANG_ON_REQUEST, name='[red]"odd"\x1b[2J name', timeouts={})
    job.name = '[red]"odd"\\x1b[2J name'
    job.watched(0), job.watched(1)
    over_http = json.loads(meshdog("status", "--host", job.nodes[0].http, "--json").stdout)
    for status in (job.nodes[0].json("status"), job.nodes[1].json("status"), over_http):
        (shown,) = [entry for entry in status["jobs"] if entry["job"] == job.name]
        assert (shown["state"], shown["world_size"], shown["ranks_seen"]) == ("running", 4, 4)
        assert shown["summary"].startswith("training at step ")
    job.touch("hang")
    job.wait(lambda: "waiting for rank 3" in job.nodes[0].status(job)["summary"], "the suspect", interval=0.2)
    text = job.nodes[0].run("status").stdout
    assert job.name in text
    assert "budget: stall, " in text
    assert "rank 3 (node1): idle" in text
    assert "ranks 0-2 (node0, node1): waiting" in text


def test_metrics_follow_a_job_and_count_its_incident(plain):
    job = plain(HANG_ON_REQUEST)
    node = job.nodes[1]

    def samples(name, **labels):
        found = (sample for family in text_string_to_metric_families(node.get("/metrics")) for sample in family.samples)
        return [sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items()]

    job.wait(lambda: min(samples("meshdog_rank_step", job_name=job.name), default=0) > 3, "steps")
    job.watched(1)
    assert node.get("/healthz") == "ok\n"
    assert samples("meshdog_rank_up", job_name=job.name) == [1, 1]
    assert samples("meshdog_job_peers", job_name=job.name) == [1]
    before = sum(samples("meshdog_incidents_total", kind="manual", action="killed"))
    node.run("kill", job.name)
    job.wait(lambda: samples("meshdog_incidents_total", kind="manual", action="killed") == [before + 1], "the count")
    assert samples("meshdog_rank_up", job_name=job.name) == [0, 0]


def test_explain_gives_every_node_the_whole_evidence_with_the_odd_stack_first(gloo):
    job = gloo("train(sleep_for_ever)")
    job.assert_ended("hang", [3])
    incident = job.verdict("hang", [3])
    for node in job.nodes:
        job.wait(lambda: len(node.evidence(incident)["stacks"]) == 2, "the other node's stacks")  # noqa: B023
        odd, rest = node.json("explain", incident["id"][:6])["evidence"]["stacks"]
        assert (odd["ranks"], odd["stack"][0][2]) == ("3", "sleep_for_ever")
        assert (rest["ranks"], rest["stack"][0][2]) == ("0-2", "all_reduce")
    from_disk = lambda: meshdog("explain", incident["id"], "--state-dir", job.nodes[0].state_dir).stdout  # noqa: E731
    job.wait(lambda: from_disk() == job.nodes[0].run("explain", incident["id"]).stdout, "the stored incident")
    assert "What to do: " in from_disk()
    assert "ranks 0-2, group 0: all_reduce #11, all_reduce #12, all_reduce #13 pending" in from_disk()


def test_an_exception_is_explained_on_the_other_node_and_kept_from_http(plain):
    job = plain("train(lambda: open('secret-path'))")
    job.assert_ended("crash", [3])
    incident, node = job.verdict("crash", [3]), job.nodes[0]
    (raised,) = job.wait(lambda: node.evidence(incident)["exceptions"], "the exception")
    assert (raised["ranks"], raised["error"]["type"]) == ("3", "FileNotFoundError")
    assert "secret-path" in node.run("incidents").stdout
    public = (
        meshdog("incidents", "--host", node.http).stdout + node.get("/api/v1/incidents") + node.get("/api/v1/status")
    )
    assert incident["id"] in public
    assert "secret-path" not in public + node.log


def test_stacks_shows_a_live_jobs_ranks_and_workers_without_waking_them(gloo):
    body = """
        def stuck_worker():
            mark("worker")
            sleep_for_ever()
        if LAST and os.fork() == 0:
            stuck_worker()
        threading.Thread(target=sleep_for_ever, name="uploader", daemon=True).start()
        warm_up()
        if LAST:
            wait_for("worker")
            mark("asleep")
            assert ctypes.PyDLL(None).sleep(8) == 0, "the sleep was cut short"
        sync()
    """
    job = gloo(body, timeouts={})
    job.read("asleep")
    job.wait(lambda: job.nodes[0].status(job).get("state") == "waiting", "the wait", interval=0.2)
    (shown,) = job.nodes[0].json("stacks", job.name)["jobs"]
    innermost = [(row["ranks"], row["stack"][0][2], "worker" in row) for row in shown["evidence"]["stacks"]]
    assert innermost == [("3", "<module>", False), ("0-2", "all_reduce", False), ("3", "sleep_for_ever", True)]
    threads = [(row["ranks"], row["name"], row["stack"][0][2]) for row in shown["evidence"]["threads"]]
    assert threads == [("0-3", "uploader", "sleep_for_ever")]  # Rank 3's comes from py-spy.
    job.assert_left_alone()


def test_a_pause_from_one_node_holds_the_whole_job_until_resume(plain):
    job = plain(HANG_ON_REQUEST)
    job.watched(0), job.watched(1)
    assert job.nodes[0].run("pause", job.name).returncode == 0
    job.wait(lambda: job.nodes[1].status(job)["state"] == "paused", "the pause to spread")
    job.touch("hang")
    time.sleep(3 * SHORT["stall"])
    assert len(job.running()) == 4
    assert job.nodes[1].run("resume", job.name).returncode == 0
    job.assert_ended("hang", [3])


def test_a_pause_expires(plain):
    job = plain(HANG_ON_REQUEST)
    job.watched()
    began = time.monotonic()
    job.nodes[0].run("pause", job.name, "--for", "3s")
    job.touch("hang")
    job.assert_ended("hang", [3])
    assert job.ended_at - began > 3


def test_kill_ends_the_named_job_on_every_node_and_asks_which_if_there_are_two(plain):
    job, other = plain(HANG_ON_REQUEST), plain(HANG_ON_REQUEST)
    job.watched(), other.watched()
    unclear, unknown = job.nodes[0].run("kill"), job.nodes[0].run("kill", "nobody")
    assert (unclear.returncode, unknown.returncode) == (1, 1)
    assert "several jobs match" in unclear.stderr
    assert "no job 'nobody' is running here" in unknown.stderr
    job.nodes[0].run("kill", job.name, "--reason", "wrong data set")
    assert "wrong data set" in job.assert_ended("manual", [])
    assert len(other.running()) == 4


def test_a_stall_warning_names_the_suspect_on_every_node_and_resolves(gloo):
    job = gloo(HANG_ON_REQUEST, timeouts=SHORT | {"stall": 8})
    job.watched()
    job.touch("hang")
    for node in job.nodes:
        (warning,) = job.wait(lambda: node.warnings(job, "stall"), "the warning")  # noqa: B023
        assert (warning["culprits"], warning["resolved"]) == ([{"rank": 3, "node": "node1"}], None)
    job.touch("wake")
    job.wait(lambda: all(node.warnings(job, "stall")[0]["resolved"] for node in job.nodes), "it to resolve")
    assert "meshdog: warning for job" in job.log(0)
    assert len(job.running()) == 4


def test_a_rank_that_is_a_fifth_slower_is_named_a_straggler_and_left_alone(gloo):
    body = """
        stop = torch.zeros(1)
        for step in steps(together=None, pace=0.12 if RANK == 2 else 0.1):
            stop += os.path.exists("finish")
            dist.all_reduce(stop)
            if stop:
                break
    """
    job = gloo(body)
    warning = job.wait(lambda: job.nodes[0].warnings(job, "straggler"), "the warning", timeout=150, interval=0.2)[0]
    assert warning["culprits"] == [{"rank": 2, "node": "node1"}]
    assert "the work of a step takes longer on rank 2" in warning["summary"]
    assert "in steps" in job.wait(lambda: re.search(r"the time goes at trainer.py:.*", job.log(0)), "the place")[0]
    for node in (0, 1):
        job.wait(lambda node=node: slowdown_of(job, "slow_rank", node), "the slowdown")
    job.touch("finish")
    job.assert_left_alone()


def test_steps_that_drift_apart_cause_a_warning(plain):
    job = plain("sync(); [0 for _ in steps(together=None, pace=0.1 if LAST else 0.02)]")
    warning = job.wait(lambda: job.nodes[0].warnings(job, "step_skew"), "the warning", interval=0.2)[0]
    assert warning["culprits"] == [{"rank": 3, "node": "node1"}]
    assert len(job.running()) == 4


def test_an_extra_collective_on_one_rank_causes_a_warning(gloo):
    job = gloo("train(sync)")
    warning = job.wait(lambda: job.nodes[0].warnings(job, "step_skew"), "the warning", interval=0.2)[0]
    assert "collective counts are drifting apart: rank 3" in warning["summary"]
    assert len(job.running()) == 4


def test_a_rank_that_never_beats_causes_one_warning(gloo):
    body = """
        watchdog.init()
        for step in range(120):
            time.sleep(0.03)
            sync()
            if not LAST:
                watchdog.beat(step)
    """
    job = gloo(body)
    job.assert_left_alone()
    assert [warning["suspects"] for warning in job.nodes[0].warnings(job, "unwatched")] == [[3]]
