"""What a user reads about a job: its name while it runs, the messages in its output, and `explain` afterwards."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from harness.daemons import meshdog
from harness.incidents import verdict
from harness.jobs import SHORT, UNTIL_TOLD, Job
from harness.processes import clean_env
from harness.sidecars import RUN, Launch

from watchdog.daemon.incidents import incident_files

TIME = r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+\]"
BAR = 'import sys; print("\\r 42%|####  |", end="", file=sys.stderr, flush=True)'


def test_jobs_are_named_after_rank_0s_script_and_told_apart_by_their_address(folder, nodes):
    options = {"size": 2, "timeouts": SHORT | {"stall": 60, "uneven": 60}, "env": {"MESHDOG_JOB": ""}, "ranks": []}
    first, second = jobs = [Job(folder, nodes, UNTIL_TOLD, **options) for _ in range(2)]
    addresses = [f"127.0.0.1:{job.port}" for job in jobs]
    name = f"train-{folder.name}.py"  # The daemons also have other tests' jobs.
    for job in jobs:
        for rank, script in enumerate((name, "helper.py")):
            (job.folder / script).write_text((job.folder / "train.py").read_text())
            job.start([rank], python=(sys.executable, script))

    def is_named(node):
        shown = {job["job_address"]: (job["job"], job["ranks_seen"]) for job in node.ask("status")["jobs"]}
        return [shown.get(address) for address in addresses] == [(name, 2)] * 2

    first.wait(lambda: all(map(is_named, nodes)), "both nodes to name both jobs", interval=0.1)
    keys = re.findall(rf'^meshdog_job_world_size{{job_key="(\w+)",job_name="{name}"', nodes[1].get("/metrics"), re.M)
    assert len(keys) == len(set(keys)) == 2
    assert "several jobs match" in nodes[1].run("kill", name).stderr
    assert nodes[1].run("kill", addresses[0]).stdout.startswith(f"Ending job {name}.")
    first.statuses()
    assert f"meshdog: ending job {name}: " in first.log(1)
    assert second.running() == second.processes
    assert [incident["job"] for incident in nodes[1].json("incidents", "--job", addresses[0])] == [name]


@pytest.mark.parametrize(("end", "outcome"), [("kill", "killed"), ("signal", "job_ended")])
def test_a_stall_that_lasts_until_the_job_is_ended_is_not_resolved(folder, nodes, end, outcome):
    # A debugger that nobody can reach is warned of at once, and ends the job only after the `busy` timeout.
    body = f"import os; os.dup2(os.pipe()[0], 0); watchdog.beat(1); watchdog.beat(2); {BAR}; breakpoint()"
    job, node = Job(folder, nodes[:1], body, size=1), nodes[0]
    job.wait(lambda: "(stall)" in job.log(), "the warning")
    assert re.search(rf"^meshdog: warning for job {job.name} \(stall\): .*{TIME}$", job.log(), re.M), job.log()
    if end == "kill":
        node.run("kill", job.name)
    else:
        job.processes[0].send_signal(signal.SIGTERM)
    (stall,) = job.wait(lambda: [one for one in node.warnings(job, "stall") if one["closed"]], "it to be closed")
    assert (stall["resolved"], stall["outcome"]) == (None, outcome)
    assert stall["ended_by"] == (job.wait(lambda: node.verdicts(job), "the verdict")[0]["id"] if end == "kill" else "")


@pytest.mark.parametrize("output", ["file", "pipe", "terminal"])
def test_each_message_has_a_time_and_begins_a_line_after_a_progress_bar(folder, output):
    script = f"import tqdm, watchdog; bar = tqdm.tqdm(total=9); watchdog.beat(1); {BAR}; watchdog.init(rank='x')\n"
    launch = Launch(folder, f"{script}import time; time.sleep(0.3); {BAR}; watchdog.abort('bad loss')", {})
    reader, writer = {"pipe": os.pipe, "terminal": os.openpty}.get(output, lambda: opened(folder / "log"))()
    with os.fdopen(reader, "rb", buffering=0) as file:
        command, env = [*RUN, sys.executable, "train.py"], clean_env(**launch.env)
        status = subprocess.run(command, cwd=launch.folder, env=env, stderr=writer, timeout=120).returncode
        os.write(writer, b"THE END")
        text = b""
        while not text.endswith(b"THE END"):
            text += file.read(65536)
    os.close(writer)
    lines = [line.rstrip("\r") for line in text.decode().split("\n") if "meshdog:" in line]
    assert status == 75
    for words in ("this rank aborts the job", "ending job", "the evidence is in"):  # The hook, the daemon, the sidecar.
        assert any(line.startswith(f"meshdog: {words}") for line in lines), text
    assert [line for line in lines if not re.fullmatch(f"meshdog: .*{TIME}", line)] == []


def test_a_step_that_was_counted_before_the_scripts_first_beat_does_not_become_its_step(folder):
    script = """
        import torch, watchdog
        optimizer = torch.optim.SGD([torch.ones(2, requires_grad=True)], lr=0.1)
        for _ in range(5):
            optimizer.step(), watchdog.beat()
        raise OverflowError
    """
    launch = Launch(folder, script, SHORT | {"stall": 60}).start(*RUN, sys.executable, "train.py")
    assert launch.assert_ended("crash", [0])["headline"].endswith("crashed after 6 beats")


def opened(path):
    writer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    return os.open(path, os.O_RDONLY), writer


def test_explain_gives_the_latest_incident_while_an_older_sidecar_runs_and_a_colleague_can_open_it(folder):
    shared = {"MESHDOG_STATE_DIR": folder / "home/nodes/node0"}
    incident_files.write(str(folder / "home/nodes/node0/incidents"), verdict("node0", uid=os.geteuid()))
    running, socket = Launch(folder), folder / "running.sock"
    running.start(*RUN[:-1], "--socket", socket, "--", "sh", "-c", "echo started; sleep 600", **shared)
    running.wait(running.log, "the command")
    env = clean_env(MESHDOG_STATE_DIR=folder / "home", MESHDOG_SOCKET=socket)
    assert "run `meshdog incidents`" in meshdog("status", env=env).stdout
    crashing = Launch(folder, "import watchdog; watchdog.beat(1); raise OverflowError")
    assert crashing.start(*RUN, sys.executable, "train.py", **shared).statuses() == [75]
    saved = meshdog("explain", "--json", env=env).stdout
    assert "OverflowError" in json.loads(saved)["summary"]
    assert meshdog("explain", "-", input=saved).stdout == meshdog("explain", env=env).stdout
