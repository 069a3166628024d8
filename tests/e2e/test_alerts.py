"""Real daemons send alerts for real incidents."""

import json
import os
import pwd
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
from harness.daemons import Daemon, meshdog, start_nodes
from harness.hardware import Machine, take_gpus
from harness.jobs import SHORT, Job
from harness.processes import free_port, wait_for
from harness.receivers import SECRET, TOKEN, Alertmanager, Receiver, needs_alertmanager, toml
from harness.sidecars import RUN, Launch
from harness.slurm import Slurm, needs_slurm
from standardwebhooks import Webhook as Verifier

HANG = "train(sleep_for_ever)"
CRASH = "train(lambda: 1 / 0)"
BEATS = """
import os, signal, threading, time, watchdog
rank = os.environ["RANK"]
if os.environ.get("GO_ON"):
    signal.signal(signal.SIGTERM, lambda *_: threading.Timer(0.5, lambda: open("went-on", "w").write("1")).start())
for step in range(10**9):
    time.sleep(0.03)
    if step == 30:
        open(f"pid-{rank}", "w").write(str(os.getpid()))
    if rank == "1" and os.path.exists("strike"):
        raise ValueError("<!channel>")
    while rank == "0" and os.path.exists("wait"):
        time.sleep(1)
    watchdog.beat(int(time.monotonic()))  # Nothing else keeps these ranks in step.
"""


@pytest.fixture
def receiver(folder):
    with Receiver() as started:
        yield started
    for log in (*folder.glob("*.log"), *folder.glob("*/log*")):
        assert TOKEN not in log.read_text()


def configured(folder, *tables):
    (folder / "meshdog.toml").write_text("".join(tables))
    return ["--config", folder / "meshdog.toml"]


def wait_for_outcomes(nodes, target, count):
    def counted():
        return sum(node.metric("meshdog_alerts_total", target=target) for node in nodes)

    wait_for(lambda: counted() == count, lambda: f"{count} outcomes, with {counted()}", timeout=40, interval=0.1)


@needs_alertmanager
def test_a_hang_on_four_nodes_is_one_alert_in_each_service_and_a_lost_node_pages(folder, forks, receiver):
    alertmanager, chats = Alertmanager(folder), ("slack", "teams", "discord")
    tables = [receiver.hook("json", secret=SECRET, kinds=["hang"]), receiver.hook("pagerduty")]
    tables += [receiver.hook(name, kinds=["hang"]) for name in chats]
    flags = configured(folder, *tables, toml("webhooks", url=alertmanager.url, format="alertmanager"))
    nodes = start_nodes(folder, 4, flags=flags)
    array_task = {"SLURM_JOB_ID": 4711, "SLURM_ARRAY_JOB_ID": 4700, "SLURM_ARRAY_TASK_ID": 3}
    job = Job(folder, nodes, HANG, forks=forks, env=array_task)
    job.assert_ended("hang", [3])
    for target in ("json", *chats):
        wait_for_outcomes(nodes, target, 4)
        assert len(receiver.requests[target]) == 1
    (request,) = receiver.requests["json"]
    alert, user = Verifier(SECRET).verify(request.raw, dict(request.headers))["data"], pwd.getpwuid(os.geteuid())[0]
    assert (alert["id"], alert["severity"]) == (nodes[0].verdicts(job)[0]["id"], "info")
    assert (alert["user"], alert["scheduler_job"], alert["culprit_nodes"]) == (user, "4711", ["node3"])
    assert alert["array_task"] == "4700_3"
    assert b"Scheduler job: 4700_3" in receiver.requests["slack"][0].raw
    assert "MESHDOG_TIMEOUT_STALL" in alert["next_action"]
    assert receiver.requests["discord"][0].path.endswith("?wait=true")
    wait_for(lambda: not any(node.metric("meshdog_alerts_pending") for node in nodes), "the queues", interval=0.1)
    assert [(alert["labels"]["alertname"], alert["labels"]["incident"]) for alert in alertmanager.alerts()] == [
        ("MeshdogHang", alert["id"])
    ]
    assert receiver.requests["pagerduty"] == []

    job = Job(folder, nodes, "train_until_told()", forks=forks, timeouts=SHORT | {"stall": 60, "node_lost": 2})
    job.watched()
    job.advance(30)
    nodes[0].process.send_signal(signal.SIGSTOP)
    job.signal(signal.SIGSTOP, [0])
    wait_for_outcomes(nodes[1:], "pagerduty", 3)
    (page,) = (body["payload"] for body in receiver.accepted("pagerduty"))
    assert (page["class"], page["severity"], page["source"]) == ("node_lost", "critical", "node0")


def test_another_node_sends_when_the_sender_is_lost_and_that_one_does_not_on_its_return(folder, receiver):
    receiver.answer("json", 503)
    nodes = start_nodes(folder, flags=configured(folder, receiver.hook("json")))
    Job(folder, nodes, CRASH, size=2).assert_ended("crash", [1])
    first = receiver.wait(lambda: receiver.requests["json"])[0]
    (sender,), (other,) = ([n for n in nodes if (n.name == first.body["data"]["node"]) == is_it] for is_it in (1, 0))
    wait_for(lambda: "HTTP status 503" in sender.troubles(), "the setup problem")
    assert sender.metric("meshdog_alert_delay_seconds") > 0
    sender.process.kill()
    receiver.answer("json", 200)
    wait_for_outcomes([other], "json", 1)
    wait_for_outcomes([sender.restart()], "json", 1)
    assert [alert["node"] for alert in receiver.alerts()] == [other.name]
    assert {request.headers["webhook-id"] for request in receiver.requests["json"]} == {first.headers["webhook-id"]}


def test_a_webhook_that_hangs_delays_no_kill_and_its_alerts_outlive_the_daemon(folder, receiver):
    released = threading.Event()
    receiver.replies["json"] = lambda request: (released.wait(), (500, {}, ""))[1]
    node = Daemon(folder, "node0", flags=configured(folder, receiver.hook("json"))).ready()
    Job(folder, [node], CRASH, size=2).assert_ended("crash", [1])
    receiver.wait(lambda: receiver.requests["json"])
    second = Job(folder, [node], CRASH, size=2)
    second.assert_ended("crash", [1])
    assert [request.status for request in receiver.requests["json"]] == [None]
    wait_for(lambda: any(second.name in path.read_text() for path in node.state_dir.glob("alerts/*.json")), "the disk")
    node.process.kill()
    receiver.answer("json", 200)
    released.set()
    wait_for_outcomes([node.restart()], "json", 2)
    assert len({alert["job"] for alert in receiver.alerts()}) == 2


@needs_alertmanager
def test_a_stall_is_announced_once_and_resolved_once(folder, receiver):
    alertmanager = Alertmanager(folder)
    tables = receiver.hook("json"), toml("webhooks", url=alertmanager.url, format="alertmanager")
    nodes = start_nodes(folder, flags=configured(folder, *tables))
    body = """
        for step in steps():
            if faulty(step):
                with watchdog.phase("wait", timeout=16):
                    wait_for("go")
    """
    job = Job(folder, nodes, body, size=2)
    wait_for(lambda: receiver.alerts() and alertmanager.alerts(), "the warning", interval=0.05)
    job.touch("go")
    wait_for_outcomes(nodes, "json", 4)
    wait_for(lambda: alertmanager.alerts() == [], "Alertmanager to drop it", interval=0.05)
    assert [(alert["kind"], alert["status"]) for alert in receiver.alerts()] == [
        ("stall", "firing"),
        ("stall", "resolved"),
    ]
    assert nodes[0].verdicts(job) == []


@needs_slurm
def test_a_gpu_fault_pages_and_the_example_drains_that_node(folder, receiver, nvml_library):
    slurm, example = Slurm(folder), Path(__file__).parents[2] / "examples/drain_slurm_node.py"
    run = [*slurm.inside, "env", f"SLURM_CONF={slurm.env['SLURM_CONF']}", str(example)]
    flags = configured(folder, receiver.hook("pagerduty"), toml("commands", run=run, kinds=["gpu_fault"]))
    machines = [Machine(folder, "n0", nvml_library).start(flags=flags)]
    machines.append(Machine(folder, "n1.example.org", nvml_library).start([machines[0].daemon], flags=flags))
    nodes = [machine.ready().daemon for machine in machines]
    assert "nothing drained" in meshdog("alert-test", "command", *flags).stdout
    job = take_gpus(Job(folder, nodes, "warm_up(10**9)", size=2, timeouts=SHORT | {"stall": 60}), machines)
    machines[1].xid(0, 79)
    job.assert_ended("gpu_fault", [1])
    wait_for_outcomes(nodes, "command", 2)
    states = slurm.ask("sinfo", "-hN", "-o", "%N %t %100E").splitlines()
    reason = f"meshdog: gpu_fault, see meshdog explain {nodes[0].verdicts(job)[0]['id']}"
    assert [state.strip() for state in states] == ["n0 idle none", f"n1 drain {reason}"]
    page = receiver.wait(lambda: receiver.accepted("pagerduty"))[0]["payload"]
    assert (page["source"], page["severity"]) == ("n1.example.org", "critical")
    assert "reboot" in page["custom_details"]["next_action"]


def sidecars(folder, *tables, **env):
    config = configured(folder, *tables)[1]
    launch = Launch(folder, BEATS, SHORT | {"stall": 60, "node_lost": 2}, MESHDOG_CONFIG=config)
    launch.rank(0).rank(1, **env)
    for rank in range(2):
        launch.read(f"pid-{rank}")
    return launch


def test_run_delivers_before_it_exits(folder, receiver):
    receiver.answer("slack", 500, 500, 200)
    launch = sidecars(folder, receiver.hook("slack"))
    (launch.folder / "strike").touch()
    launch.assert_ended("crash", [1])
    assert len(messages := receiver.accepted("slack")) == 1, messages
    assert "ValueError: &lt;!channel&gt;" in messages[0]["text"]


def test_ctrl_c_ends_the_wait_for_a_failing_webhook_and_the_next_run_delivers(folder, receiver):
    receiver.answer("json", 503)
    launch = Launch(
        folder, "import watchdog; watchdog.beat(); 1 / 0", MESHDOG_CONFIG=configured(folder, receiver.hook("json"))[1]
    )
    launch.start(*RUN, sys.executable, "train.py", node="same")
    launch.wait(lambda: "Ctrl-C leaves it" in launch.log(), "the notice")
    launch.processes[0].send_signal(signal.SIGINT)
    assert launch.statuses() == [75]
    assert "HTTP status 503. The alert waits in" in launch.log()
    assert len(receiver.requests["json"]) < 5, "it went on trying"
    receiver.answer("json", 200)
    assert launch.start(*RUN, "true", node="same").statuses() == [75, 0]
    assert [alert["kind"] for alert in receiver.alerts()] == ["crash"]


def test_a_launcher_that_dies_before_any_rank_is_one_alert(folder, receiver):
    launch = Launch(folder, MESHDOG_CONFIG=configured(folder, receiver.hook("json"))[1], PET_NNODES=3)
    for place, command in enumerate(["sleep 999", "sleep 999", "exit 3"]):
        launch.rank(place, command=[*RUN, "sh", "-c", command], PET_NODE_RANK=place)
    launch.assert_ended("crash", [2])
    assert [alert["culprit_nodes"] for alert in receiver.alerts()] == [["node2"]]


def test_a_launcher_that_starts_after_the_alert_does_not_send_it_again(folder, receiver):
    config = configured(folder, receiver.hook("json"))[1]
    launch = Launch(folder, timeouts=SHORT | {"deadlock": 27}, MESHDOG_CONFIG=config, PET_NNODES=2)
    launch.rank(0, command=[*RUN, "sh", "-c", "exit 3"], PET_NODE_RANK=0)
    launch.wait(receiver.alerts, "the alert")
    launch.rank(1, command=[*RUN, "sh", "-c", "sleep 999"], PET_NODE_RANK=1)
    launch.assert_ended("crash", [0])
    assert [alert["culprit_nodes"] for alert in receiver.alerts()] == [["node0"]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "scancel"])
def test_a_job_that_is_cancelled_is_sent_only_to_a_webhook_that_takes_silent_alerts(folder, receiver, number):
    silent = receiver.hook("silent", format="json", severities=["silent"])
    nodes = start_nodes(folder, flags=configured(folder, receiver.hook("json"), receiver.hook("pagerduty"), silent))
    job = Job(folder, nodes, "warm_up(10**9)", size=2)
    job.watched()
    job.signal(number, [1])
    job.assert_ended(*(("preempted", []) if number == signal.SIGTERM else ("crash", [1])))
    wait_for_outcomes(nodes, "silent", 2)
    assert [name for name, requests in receiver.requests.items() if requests] == ["silent"]


def test_a_pod_that_is_evicted_and_then_killed_whole_does_not_page_as_a_lost_node(folder, receiver):
    silent = receiver.hook("silent", format="json", severities=["silent"])
    launch = sidecars(folder, receiver.hook("pagerduty"), silent, GO_ON=1)
    pod = [supervisor := psutil.Process(launch.processes[1].pid), *supervisor.children(recursive=True)]
    launch.processes[1].terminate()
    launch.read("went-on")
    (launch.folder / "wait").touch()
    for process in pod:
        process.kill()
    assert launch.statuses()[0] == 75
    assert [(alert["kind"], alert["severity"]) for alert in receiver.alerts("silent")] == [("preempted", "silent")]
    assert receiver.requests["pagerduty"] == []


def test_alert_test_sends_a_sample_to_each_webhook_and_says_which_failed(folder, receiver):
    names = ("json", "slack", "pagerduty", "alertmanager", "teams", "discord")
    closed = toml("webhooks", name="closed", url=f"http://127.0.0.1:{free_port()}/{TOKEN}")
    command = toml("commands", run=[sys.executable, "-c", "raise SystemExit('it ran')"])
    flags = configured(folder, *map(receiver.hook, names), closed, command)
    done = meshdog("alert-test", *flags)
    assert done.stdout.splitlines() == [*(f"{name}: delivered" for name in names), "closed: failed: connection refused"]
    assert done.returncode == 1
    assert all("this is a test" in json.dumps(receiver.accepted(name)[0]) for name in names)
    assert meshdog("alert-test", "slack", *flags).returncode == 0
    assert "name one of json, slack" in meshdog("alert-test", "slak", *flags).stderr
