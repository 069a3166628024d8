"""Today's daemon still gives every JSON key, route and metric that the last release gives, and reads its files."""

import json
import re
from urllib.parse import urlencode

import pytest
from harness.daemons import meshdog
from harness.hardware import Machine, take_gpus
from harness.jobs import SHORT
from harness.last_release import MixedJob, last_release, lost_values
from harness.processes import clean_env, wait_for
from harness.receivers import Receiver
from harness.sidecars import Launch
from prometheus_client.parser import text_string_to_metric_families

PATIENT = SHORT | {"stall": 120, "deadlock": 120, "uneven": 120}
# The values of these labels differ between two nodes, or between two versions.
NODE_LABELS = {"node_name", "version", "rank", "uuid", "id", "culprit"}


@pytest.fixture
def release(tmp_path_factory):
    return last_release(tmp_path_factory)


@pytest.fixture
def receiver():
    with Receiver() as started:
        yield started


def webhook_flags(machine, receiver, path, **filters):
    """Return the daemon's flags for one JSON webhook, whose requests arrive in `receiver.requests[path]`."""
    (machine.folder / "meshdog.toml").write_text(receiver.hook("json", url=receiver.url(path), **filters))
    return ["--config", machine.folder / "meshdog.toml"]


def key_paths(value, path=""):
    """Return the path of every key in a JSON document, such as `.jobs[].step`."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    return set()


def metric_names(daemon, with_label_values):
    found = set()
    for family in text_string_to_metric_families(daemon.get("/metrics")):
        found.add(f"{family.name} is a {family.type}")
        for sample in family.samples:
            found.add(f"{sample.name}{sorted(sample.labels)}")
            if with_label_values:
                found |= {f"{sample.name} {key}={sample.labels[key]}" for key in sample.labels.keys() - NODE_LABELS}
    return found


def assert_nothing_lost(daemons, read, expected):
    """Wait until `read` returns for today's daemon all that it returns for the release's.

    The release's result must include `expected`, so that two empty results cannot pass.
    """
    missing = {}

    def is_complete():
        released, current = map(read, daemons)
        missing.update(release=sorted(set(expected) - released), today=sorted(released - current))
        return not any(missing.values())

    wait_for(is_complete, lambda: f"these, which are missing: {missing}", timeout=20, interval=0.1)


def test_every_json_key_route_and_metric_is_still_there(folder, nvml_library, forks, release, receiver):
    """Both daemons watch one job on nodes with the same faults, so both have the same things to report."""
    old, new = machines = [Machine(folder, name, nvml_library) for name in ("node0", "node1")]
    old.start(flags=webhook_flags(old, receiver, old.name), command=release.command)
    new.start([old.daemon], flags=webhook_flags(new, receiver, new.name))
    daemons = [machine.ready().daemon for machine in machines]
    release.assert_runs_in(old.daemon)
    job = MixedJob(folder, daemons, "train_until_told()", release, (0, 1), forks=forks, timeouts=PATIENT)
    take_gpus(job, machines)
    for machine in machines:
        machine.gpu(2, rows="0 1 1 0")
        machine.port("mlx5_0", state="1: DOWN")

    def check_json(read, *expected):
        assert_nothing_lost(daemons, lambda daemon: key_paths(read(daemon)), expected)

    def get(daemon, route):
        return daemon.get(f"{route}?{urlencode({'job': daemon.status(job)['id'], 'name': 'node1'})}")

    check_json(lambda daemon: daemon.ask("status"), ".concerns[].text", ".jobs[].node_details[].gpus[].uuid")
    check_json(lambda daemon: daemon.ask("overview"), ".jobs[].grid", ".incidents[].id")
    source = "".join(path.read_text() for path in release.folder.glob("watchdog/**/*.py"))
    routes = re.findall(r'add_get\("(.+?)"', source)
    assert "/api/v1/node" in routes
    for route in ["/", *routes]:
        assert get(new.daemon, route)
        if route.startswith("/api/"):
            check_json(lambda daemon: json.loads(get(daemon, route)))  # noqa: B023
    assert_nothing_lost(daemons, lambda daemon: metric_names(daemon, True), ["meshdog_gpu_healthy is a gauge"])

    job.touch("strike")
    job.read("fault")
    check_json(lambda daemon: daemon.ask("status"), ".jobs[].culprits[].rank", ".jobs[].budget.limit_s")
    check_json(lambda daemon: daemon.ask("stacks"), ".jobs[].evidence.stacks[].stack")
    new.xid(1, 79)
    job.assert_ended("gpu_fault", [3])
    check_json(lambda daemon: daemon.json("incidents"), "[].culprits[].node")
    check_json(lambda daemon: daemon.json("explain"), ".evidence.stacks[].stack")
    check_json(lambda daemon: receiver.accepted(daemon.name), "[].data.culprits[].node")
    blamed = "meshdog_incident_culprit_info['culprit_node', 'id', 'job_key', 'kind']"
    assert_nothing_lost(daemons, lambda daemon: metric_names(daemon, False), [blamed])


def test_every_json_key_and_topic_of_the_doctor_is_still_there(folder, machine, nodes, release):
    machine.gpu(1, rows="0 1 1 0")
    arguments = ["doctor", "--json", "--socket", nodes[0].socket]
    env = clean_env(**Launch(folder).env | machine.env)
    released = json.loads(release.run(*arguments, env=env, statuses=[1]))
    current = json.loads(meshdog(*arguments, env=env).stdout)
    assert key_paths(released) - key_paths(current) == set()
    before, now = ({check["topic"] for check in report["checks"]} for report in (released, current))
    assert "gpus" in before
    assert before - now == set()


def test_the_releases_incidents_and_queued_alerts_are_read_whole(folder, machine, forks, release, receiver):
    def stored(pattern):
        return {path: json.loads(path.read_text()) for path in machine.daemon.state_dir.glob(pattern)}

    receiver.answer("json", 503)
    flags = webhook_flags(machine, receiver, "json", kinds=["hang", "gpu_warning"])
    old = machine.start(flags=flags, command=release.command).ready().daemon
    release.assert_runs_in(old)
    job = MixedJob(folder, [old], "train_until_told()", release, (0, 1), size=2, forks=forks)
    take_gpus(job, [machine]).advance(12)
    machine.gpu(2, rows="0 1 1 0")
    job.touch("strike")
    job.assert_ended("hang", [1])

    def has_queued_both():
        text = json.dumps(list(stored("alerts/*.json").values()))
        return '"hang"' in text and '"gpu_warning"' in text and not old.metric("meshdog_incidents_unsaved")

    job.wait(has_queued_both, "the alerts to be queued on disk")
    old.process.kill()
    old.process.wait()
    incidents = list(stored("incidents/*.json").values())
    ((queue_file, queue),) = stored("alerts/*.json").items()
    assert {"killed", "warned"} <= {incident["action"] for incident in incidents}
    assert any(incident["evidence"] and incident["evidence"]["stacks"] for incident in incidents)

    new = machine.start(flags=flags).daemon.ready()
    wait_for(lambda: not queue_file.exists(), "today's daemon to take over the queue")
    assert not release.was_imported_by(new.process.pid)
    (new_queue,) = stored("alerts/*.json").values()
    for record in (*incidents, *(queued["alert"] for queued in queue["parcels"])):
        if record["action"] == "warned" and record["resolved"] is None:
            del record["resolved"]  # A daemon that starts closes the warnings that the last one left open.
    for queued in queue["parcels"]:
        assert [] in [list(lost_values(queued, kept)) for kept in new_queue["parcels"]], (queued, new_queue)
    receiver.answer("json", 200)
    for incident in incidents:
        assert list(lost_values(incident, new.json("explain", incident["id"]))) == []
    for alert in (queued["alert"] for queued in queue["parcels"]):
        sent = receiver.wait(lambda: receiver.alerts(id=alert["id"], status=alert["status"]))[0]  # noqa: B023
        del alert["user"]  # The user's name is looked up only when the alert is sent.
        assert list(lost_values(alert, sent)) == []
