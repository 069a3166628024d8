"""Where users see `diverged`, `same_data` and `nonfinite`: `status`, the live views, metrics, incidents and alerts."""

import json
import re

from harness.jobs import SHORT, Job
from harness.live_views import Terminal, chromium
from harness.losses import wait_for_warning
from harness.receivers import Receiver

KINDS = ("diverged", "same_data", "nonfinite")
FORMATS = ("json", "slack", "discord", "teams", "pagerduty", "alertmanager")
TIMEOUTS = SHORT | {"stall": 60, "uneven": 60, "deadlock": 60}
NAME = "<img src=x>[red]@everyone\x1b[2J\n"
SHOWN_NAME = r"<img src=x>[red]@everyone\x1b[2J\n"
# Every rank logs the same losses. Rank 2 changes its copy of one parameter, and later has a NaN.
SCRIPT = f"""
import random
net = torch.nn.Linear(4, 1)
net.register_parameter({NAME!r}, torch.nn.Parameter(torch.ones(4), requires_grad=True))
net.register_forward_hook(lambda module, inputs, output: output + getattr(module, {NAME!r}).sum())
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
watchdog.watch(model)
random.seed(0)
for step in steps(together=None):
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if LAST and step == 2:
        getattr(net, {NAME!r}).data += 1
    watchdog.log_loss(float("nan") if LAST and os.path.exists("nan") else random.random())
"""


def test_the_three_warnings_reach_every_view_and_a_parameters_name_stays_text(machine, folder, forks):
    with Receiver() as receiver:
        hooks = [receiver.hook(name, severities=["warning"]) for name in FORMATS]
        hooks += [receiver.hook(kind, format="json", kinds=[kind]) for kind in ("same_data", "step_skew")]
        (config := folder / "meshdog.toml").write_text("".join(hooks))
        node = machine.start(flags=["--config", config]).ready().daemon
        fresh = node.get("/metrics")
        for kind in KINDS:
            actions = re.findall(rf'meshdog_incidents_total{{action="(\w+)",kind="{kind}"}} 0', fresh)
            assert sorted(actions) == ["killed", "observed", "warned"]

        job = Job(folder, [node], SCRIPT, forks=forks, size=3, timeouts=TIMEOUTS)
        incidents = {kind: wait_for_warning(job, kind) for kind in KINDS[:2]}
        assert node.metric("meshdog_job_warning", kind="nonfinite") == 0
        job.touch("nan")
        incidents["nonfinite"] = wait_for_warning(job, "nonfinite")
        assert SHOWN_NAME in incidents["diverged"]["summary"]
        assert_in_commands(node, job, incidents)
        assert_in_metrics(node, incidents)
        assert_in_live_views(node)

        assert_in_alerts(receiver, incidents)
        assert node.run("kill", job.name).returncode == 0
        receiver.wait(lambda: {alert["kind"] for alert in receiver.alerts(status="resolved")} >= set(KINDS))
        receiver.wait(lambda: len(receiver.alerts("same_data")) == 2)
        assert [alert["id"] for alert in receiver.alerts("same_data")] == [incidents["same_data"]["id"]] * 2
        assert receiver.alerts("step_skew") == []
        assert sum(node.metric("meshdog_job_warning", kind=kind) for kind in KINDS) == 0
        assert "\x1b" not in job.log() + node.log


def assert_in_commands(node, job, incidents):
    checks = node.json("status")["jobs"][0]["checks"]
    assert [(check["reads"], check["source"], check["ranks"]) for check in checks] == [
        ("losses", "", "0-2"),
        ("weights", "ddp", "0-2"),
    ]
    status = node.run("status").stdout
    assert re.search(r"checks: losses of ranks 0-2 at step \d+; weights \(ddp\) of ranks 0-2 at step \d+", status)
    for kind, incident in incidents.items():
        assert f"{kind}: {incident['headline']}" in status
        assert f"warning for job {job.name} ({kind}): {incident['headline']}" in job.log()
    assert [incident["id"] for incident in node.json("incidents", "--kind", "same_data")] == [
        incidents["same_data"]["id"]
    ]
    assert node.json("incidents", "--kind", "step_skew") == []
    explained = node.run("explain", incidents["diverged"]["id"]).stdout
    for text in (SHOWN_NAME, f"What to do: {incidents['diverged']['advice']}", "GPUs and links"):
        assert text in explained


def assert_in_metrics(node, incidents):
    [job_key] = set(re.findall(r'meshdog_job_info{job_key="(\w+)"', node.get("/metrics")))
    for kind, incident in incidents.items():
        assert node.metric("meshdog_job_warning", kind=kind) == 1
        assert node.metric("meshdog_incidents_total", kind=kind, action="warned") == 1
        assert node.metric("meshdog_incident_timestamp_seconds", id=incident["id"], kind=kind, job_key=job_key)
    assert node.metric("meshdog_job_warning", kind="step_skew") == 0


def assert_in_live_views(node):
    Terminal("--socket", node.socket).shows(f"diverged: parameter {SHOWN_NAME}", "same_data: ", "nonfinite: the loss")
    with chromium() as browser:
        browser.open(node.http)
        for text in (f"diverged parameter {SHOWN_NAME}", "same data rank", "nonfinite the loss became NaN"):
            browser.shows(".job .notice", text)
        browser.shows("#incidents li", SHOWN_NAME)
        assert (browser.texts("main img"), browser.console_messages()) == ([], [])


def assert_in_alerts(receiver, incidents):
    for kind, incident in incidents.items():
        title = f"meshdog warns: {kind} (warning)"
        receiver.wait(lambda: all(title in json.dumps(receiver.accepted(name)) for name in FORMATS[1:]))  # noqa: B023
        [alert] = receiver.wait(lambda: receiver.alerts(kind=kind))  # noqa: B023
        assert (alert["id"], alert["severity"], alert["next_action"]) == (incident["id"], "warning", incident["advice"])
    assert not any("\\u001b" in json.dumps(receiver.accepted(name)) for name in FORMATS)
    assert "&lt;img src=x&gt;" in json.dumps(receiver.accepted("slack"))
    assert any(r"\<img src=x\>\[red\]\@everyone" in body["content"] for body in receiver.accepted("discord"))
