"""Desks on real mesh sockets and a real HTTP server, in one process and with short waits."""

import asyncio
import functools
import json
import shutil
import sys
import time
from pathlib import Path

import pytest
from harness.processes import free_port, is_running
from harness.receivers import TOKEN, Receiver, toml
from msgspec.structs import replace

from watchdog.core.members import Line
from watchdog.core.verdicts import Culprit
from watchdog.daemon.alerts import desk, outbox, sending, turns
from watchdog.daemon.alerts.desk import Desk
from watchdog.daemon.background import until
from watchdog.daemon.config import load_settings
from watchdog.daemon.incidents import Incident
from watchdog.daemon.mesh import Mesh
from watchdog.daemon.troubles import Troubles


@pytest.fixture
def receiver(monkeypatch, caplog):
    for module, name, seconds in [
        (desk, "SETTLE_S", 0.05),
        (desk, "REFRESH_S", 0.3),
        (turns, "LEASE_S", 0.3),
        (turns, "_TURN_S", 0.05),
        (outbox, "_FIRST_RETRY_S", 0.05),
    ]:
        monkeypatch.setattr(module, name, seconds)
    caplog.set_level("INFO")
    with Receiver() as started:
        yield started
    log = "\n".join(caplog.handler.format(each) for each in caplog.get_records("call"))
    assert TOKEN not in log
    assert "internal error" not in log, log


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def incident(number=1, **fields):
    found = {"job": "j", "kind": "hang", "action": "killed", "severity": "info", "summary": "s", "time": time.time()}
    return Incident(format=1, id=f"{number:010x}", **found | fields)


def warning(number=1, **fields):
    return incident(number, **{"kind": "stall", "action": "warned", "severity": "warning"} | fields)


class Site:
    def __init__(self, folder, name, line=()):
        self.name, self.folder, self.history, self._line = name, folder, {}, line
        self.mesh = Mesh(("127.0.0.1", free_port()), [b"k" * 16], True, Troubles())
        self.desk = Desk(str(folder / name), self.mesh, lambda: list(self.history.values()))

    async def start(self, config):
        await self.mesh.start(self.desk.turns.serve)
        self.configure(config)
        return self

    def configure(self, config):
        (self.folder / "config").write_text(config)
        settings = load_settings({"config": str(self.folder / "config")}, {})
        self.desk.configure((*settings.webhooks, *settings.commands))

    def tell(self, incident, position=None):
        others = tuple(each.mesh.address for each in self._line if each is not self)
        place = position if position is not None else self._line.index(self) if others else 0
        self.history[incident.id] = incident = replace(incident, node=self.name)
        self.desk.tell(incident, lambda: Line(place, others))

    def count(self, outcome):
        return sum(count for (_, each), count in self.desk.outbox.outcomes.items() if each == outcome)

    async def stop(self):
        await self.desk.close()
        self.mesh.close()


async def sites(folder, *configs):
    line = []
    for number, config in enumerate(configs):
        line.append(await Site(folder, f"n{number}", line).start(config))
    return line


async def wait(condition):
    assert await until(condition, 30)


async def concluded(line, count):
    await wait(lambda: sum(site.desk.outbox.outcomes.total() for site in line) == count)


@pytest.mark.parametrize("position", [None, 0], ids=["in their turns", "all at once"])
@on_a_loop
async def test_of_many_nodes_one_sends(tmp_path, receiver, position):
    line = await sites(tmp_path, *[receiver.hook("json")] * 12)
    for number in range(3):
        for site in line:
            site.tell(incident(number, job=f"job{number}"), position)
    await concluded(line, 36)
    assert sorted(each["job"] for each in receiver.alerts()) == ["job0", "job1", "job2"]


@on_a_loop
async def test_a_latecomer_and_a_node_that_knew_another_id_send_nothing(tmp_path, receiver):
    line = await sites(tmp_path, *[receiver.hook("json")] * 2)
    line[0].tell(incident(1))
    await concluded(line, 1)
    line.append(await Site(tmp_path, "late", line).start(receiver.hook("json")))
    line[1].tell(incident(2, aliases=(incident(1).id,)))
    line[2].tell(incident(1))
    await concluded(line, 3)
    assert len(receiver.alerts()) == 1


@on_a_loop
async def test_a_slow_answer_makes_no_other_node_send(tmp_path, receiver):
    receiver.replies["json"] = lambda request: time.sleep(5 * turns.LEASE_S) or (200, {}, "")
    line = await sites(tmp_path, *[receiver.hook("json")] * 3)
    for site in line:
        site.tell(incident())
    await concluded(line, 3)
    assert len(receiver.requests["json"]) == 1


@on_a_loop
async def test_the_only_node_that_has_a_webhook_sends_though_it_is_last(tmp_path, receiver):
    line = await sites(tmp_path, "", "", receiver.hook("json"))
    for site in line:
        site.tell(incident())
    await concluded(line, 1)
    assert [each["node"] for each in receiver.alerts()] == ["n2"]


@on_a_loop
async def test_nodes_with_no_route_give_way_to_the_one_that_has(tmp_path, receiver, monkeypatch):
    send, cut_off = sending.send, sending.Reply("unreachable", "network is unreachable")
    monkeypatch.setattr(sending, "send", lambda alert, target: send(alert, target) if alert.node == "n3" else cut_off)
    line = await sites(tmp_path, *[receiver.hook("json")] * 4)
    for site in line:
        site.tell(incident())
    await concluded(line, 4)
    assert [each["node"] for each in receiver.alerts()] == ["n3"]


@pytest.mark.parametrize(
    ("format", "reply", "outcome", "pause_s"),
    [
        ("json", 404, "delivered", 0),
        ("json", (307, {"Location": "/elsewhere"}, ""), "delivered", 0),
        ("json", 410, "failed", None),
        ("slack", (429, {"Retry-After": "2"}, ""), "delivered", 2),
        ("slack", (404, {}, "channel_not_found"), "failed", None),
        ("slack", (404, {}, f"Cannot POST /slack/{TOKEN}"), "failed", None),
        ("discord", (429, {}, '{"retry_after": 1.25}'), "delivered", 1.25),
        ("pagerduty", 400, "failed", None),
        ("pagerduty", (503, {"Retry-After": "nan"}, "["), "delivered", 0),
        ("teams", 429, "delivered", 0.25),
        ("alertmanager", 400, "failed", None),
        ("alertmanager", 500, "delivered", 0),
    ],
)
@on_a_loop
async def test_retries_follow_the_services_rules(tmp_path, receiver, format, reply, outcome, pause_s):
    receiver.answer(format, reply, 200)
    (site,) = await sites(tmp_path, receiver.hook(format))
    site.tell(incident(severity="critical"))
    await concluded([site], 1)
    assert site.count(outcome) == 1
    first, *again = receiver.requests[format]
    assert [each.at - first.at >= pause_s for each in again] == [True] * (outcome == "delivered")
    assert len({each.headers["webhook-id"] for each in (first, *again)}) == 1
    assert list(receiver.requests) == [format]
    assert TOKEN not in str(site.desk.outbox.troubles)


@on_a_loop
async def test_after_410_nothing_is_sent_until_a_reload(tmp_path, receiver):
    receiver.answer("json", 410, 200)
    (site,) = await sites(tmp_path, receiver.hook("json"))
    for number in (1, 2, 3):
        site.tell(incident(number, job=f"job{number}"))
        await concluded([site], number)
        if number == 2:
            site.configure(receiver.hook("json"))
    assert [each.body["data"]["job"] for each in receiver.requests["json"]] == ["job1", "job3"]


@on_a_loop
async def test_an_alert_follows_a_corrected_url(tmp_path, receiver):
    (site,) = await sites(tmp_path, receiver.hook("json", url=f"http://127.0.0.1:{free_port()}/{TOKEN}"))
    site.tell(incident())
    await wait(lambda: "connection refused" in site.desk.outbox.troubles.get("json", ""))
    site.configure(receiver.hook("json"))
    await wait(receiver.alerts)


@on_a_loop
async def test_a_warning_resolves_when_the_last_node_sees_it_end_and_a_fleeting_one_is_not_sent(tmp_path, receiver):
    line = await sites(tmp_path, *[receiver.hook("json")] * 3)
    for site in line:
        site.tell(warning(2))
        site.tell(warning(2, resolved=time.time()))
        site.tell(warning(1))
    await concluded(line, 3)
    line[0].tell(warning(1, resolved=time.time()))  # As a daemon does that is told to stop.
    await concluded(line, 4)
    assert len(receiver.alerts()) == 1
    for site in line[1:]:
        site.tell(warning(1, resolved=time.time()))
    await concluded(line, 6)
    assert [(each["id"][-1], each["status"]) for each in receiver.alerts()] == [("1", "firing"), ("1", "resolved")]


@on_a_loop
async def test_a_warning_that_ends_while_the_service_is_down_arrives_before_its_end(tmp_path, receiver):
    receiver.answer("json", 503)
    (site,) = await sites(tmp_path, receiver.hook("json"))
    site.tell(warning())
    await wait(lambda: site.desk.outbox.retries["json"] >= 3)
    receiver.answer("json", 200)
    site.tell(warning(resolved=time.time()))
    await concluded([site], 2)
    assert [each["status"] for each in receiver.alerts()] == ["firing", "resolved"]


@on_a_loop
async def test_alertmanager_is_reminded_of_a_warning_even_after_its_sender_is_lost(tmp_path, receiver):
    first, second = await sites(tmp_path, *[receiver.hook("alertmanager")] * 2)
    for site in (first, second):
        site.tell(warning())
    await wait(lambda: len(receiver.accepted("alertmanager")) >= 2)
    await first.stop()
    before = len(receiver.accepted("alertmanager"))
    await wait(lambda: len(receiver.accepted("alertmanager")) >= before + 2)
    second.tell(warning(resolved=time.time()))
    await wait(lambda: not second.desk.outbox.waiting)


@on_a_loop
async def test_a_restart_loop_is_told_twice_and_then_once_for_each_window(tmp_path, receiver):
    line = await sites(tmp_path, *[receiver.hook("json", group_for="1h")] * 2)
    began = time.time() - 100
    for number in range(6):
        for site in line:
            site.tell(warning(100 + number, time=began + number - 0.5))
            site.tell(incident(number, time=began + number, culprits=(Culprit(number, f"node{number}"),)))
    for site in line:
        site.tell(incident(50, job="another"))
    await concluded(line, 10)
    assert sorted(each["id"][-2:] for each in receiver.alerts()) == ["00", "01", "32", "64", "65"]
    await asyncio.gather(*(site.desk.deliver_all(30) for site in line))
    assert [(each["repeats"], each["group"]) for each in receiver.alerts()[5:]] == [(6, incident(0).id)]


@on_a_loop
async def test_each_broken_node_of_a_loop_pages_by_itself(tmp_path, receiver):
    (site,) = await sites(tmp_path, receiver.hook("pagerduty"))
    for number, node in enumerate("abca"):
        site.tell(incident(number, kind="gpu_fault", severity="critical", culprits=(Culprit(0, node),)))
    await concluded([site], 4)
    assert sorted(each["dedup_key"][-1] for each in receiver.accepted("pagerduty")) == ["0", "0", "1", "2"]


@on_a_loop
async def test_a_graver_cause_that_comes_late_still_pages(tmp_path, receiver):
    (site,) = await sites(tmp_path, receiver.hook("json") + receiver.hook("pagerduty"))
    site.tell(incident(kind="crash"))
    await concluded([site], 1)
    site.tell(incident(kind="gpu_fault", severity="critical"))
    await concluded([site], 2)
    assert [len(receiver.accepted(name)) for name in ("json", "pagerduty")] == [1, 1]


@on_a_loop
async def test_the_next_daemon_sends_what_waited_and_ends_warnings_but_leaves_a_live_daemons_alone(tmp_path, receiver):
    first = await Site(tmp_path, "n").start(receiver.hook("json"))
    first.tell(warning(1))
    await concluded([first], 1)
    receiver.answer("json", (429, {"Retry-After": "2"}, ""), 200)
    first.tell(incident(2))
    await wait(lambda: any("not_before" in path.read_text() for path in (tmp_path / "n/alerts").glob("*.json")))
    beside = await Site(tmp_path, "n").start(receiver.hook("json"))
    await beside.desk.deliver_all(30)
    assert not beside.desk.outbox.waiting
    await first.stop()
    assert not any(TOKEN in path.read_text() for path in (tmp_path / "n/alerts").iterdir())
    await concluded([await Site(tmp_path, "n").start(receiver.hook("json"))], 2)
    assert [(each["id"][-1], each["status"]) for each in receiver.alerts()[1:]] == [("1", "resolved"), ("2", "firing")]
    assert receiver.requests["json"][-1].at - receiver.requests["json"][1].at >= 2
    assert len(list((tmp_path / "n/alerts").glob("*.json"))) == 1


@on_a_loop
async def test_alerts_of_format_1_are_sent_and_unreadable_files_are_left(tmp_path, receiver, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "data/format-1/alerts", folder := tmp_path / "n0/alerts")
    stored = [each["alert"] for path in folder.iterdir() for each in json.loads(path.read_text())["parcels"]]
    (folder / "later.json").write_text('{"format": 99}')
    (folder / "broken.json").write_text("{")
    monkeypatch.setattr(outbox, "_KEPT_S", float("inf"))
    post = sending._post
    monkeypatch.setattr(sending, "_post", lambda alert, hook: post(alert, type(hook)(url=receiver.url("json"))))
    line = await sites(tmp_path, toml("webhooks", url="http://127.0.0.1:9/"))
    await concluded(line, len(stored))
    for alert in stored:
        assert receiver.alerts(**{name: value for name, value in alert.items() if value})
    await line[0].stop()
    assert (len(stored), {"later.json", "broken.json"} <= {path.name for path in folder.iterdir()}) == (2, True)


@on_a_loop
async def test_a_full_queue_drops_the_least_grave_and_an_old_alert_expires(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_WAITING", 2)
    receiver.answer("json", 503)
    (site,) = await sites(tmp_path, receiver.hook("json"))
    site.tell(incident(9, time=time.time() - 90000))
    await concluded([site], 1)
    for number, severity in enumerate(["critical", "info", "critical"]):
        site.tell(incident(number, job=f"job{number}", severity=severity))
    await concluded([site], 2)
    receiver.answer("json", 200)
    await concluded([site], 4)
    assert (site.count("dropped"), sorted(each["job"] for each in receiver.alerts())) == (2, ["job0", "job2"])


@on_a_loop
async def test_a_full_disk_loses_no_alert(tmp_path, receiver, caplog):
    (tmp_path / "n0").write_text("a file, where the folder should be")
    (site,) = await sites(tmp_path, receiver.hook("json"))
    site.tell(incident())
    await wait(lambda: receiver.alerts() and "keeping them in memory" in caplog.text)


@pytest.mark.parametrize(("where", "nodes"), [("once", 1), ("culprits", ["n2"]), ("everywhere", ["n0", "n1", "n2"])])
@on_a_loop
async def test_a_command_gets_the_incident_as_json_where_it_is_asked_for(tmp_path, receiver, monkeypatch, where, nodes):
    monkeypatch.setenv("MESHDOG_KEY", "a key that no command should see")
    run = ["sh", "-c", 'test -z "$MESHDOG_KEY" && cat >> "$0"', str(tmp_path / "given")]
    line = await sites(tmp_path, *[toml("commands", run=run, where=where)] * 3)
    for site in line:
        site.tell(incident(job="$(touch x); `y`", culprits=(Culprit(5, "n2"),)))
    await concluded(line, 1 if where == "culprits" else 3)
    given = [json.loads(text) for text in (tmp_path / "given").read_text().splitlines()]
    assert len(given) == nodes or sorted(each["node"] for each in given) == nodes
    assert (given[0]["job"], given[0]["culprits"]) == ("$(touch x); `y`", [{"rank": 5, "node": "n2"}])


@on_a_loop
async def test_a_command_that_overruns_is_killed_with_its_children_and_none_is_retried(tmp_path, receiver, caplog):
    slow = toml("commands", name="slow", run=["sh", "-c", f"sleep 999 & echo $! > {tmp_path}/pid; wait"], timeout=1)
    failing = toml("commands", name="failing", run=[sys.executable, "-Sc", "raise SystemExit('no\\033')"])
    (site,) = await sites(tmp_path, slow + failing + toml("commands", name="absent", run=["/no/such/program"]))
    site.tell(incident())
    await concluded([site], 3)
    assert (site.count("failed"), site.desk.outbox.retries) == (3, {})
    for words in ("slow: it was killed after 1.0s", "failing: it exited with status 1", "absent: cannot", "no\\x1b"):
        assert words in caplog.text
    await wait(lambda: not is_running(int((tmp_path / "pid").read_text())))
