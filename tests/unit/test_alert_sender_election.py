"""Which node sends an alert, or runs a command."""

import json
import socket
import time

import pytest
from harness.dispatchers import Site, concluded, incident, on_a_loop, sites, wait
from harness.dispatchers import receiver_for_desks as receiver_for_desks
from harness.receivers import toml

from watchdog.core.mesh.members import SenderOrder
from watchdog.core.verdicts import Culprit
from watchdog.daemon.alerts import sender_election, transport
from watchdog.daemon.config.alert_targets import Webhook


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
    receiver.replies["json"] = lambda request: time.sleep(5 * sender_election.LEASE_S) or (200, {}, "")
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
    monkeypatch.setattr(transport, "_CONNECT_S", 0.3)
    receiver.replies["json"] = lambda request: time.sleep(0.6) or (200, {}, "")
    # A listener whose queue is full drops connections, as a firewall does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        send, walled = transport.send, Webhook(url=f"http://127.0.0.1:{full.getsockname()[1]}/")
        monkeypatch.setattr(transport, "send", lambda alert, hook: send(alert, hook if alert.node == "n3" else walled))
        line = await sites(tmp_path, *[receiver.hook("json")] * 4)
        for site in line:
            site.tell(incident())
        await concluded(line, 4)
    assert [site.desk.outbox.retries["json"] for site in line] == [1, 1, 1, 0]
    assert [each["node"] for each in receiver.alerts()] == ["n3"]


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
async def test_an_alert_that_has_waited_long_is_claimed_ever_more_seldom():
    turn = sender_election.Turn(("key",), SenderOrder())
    turn.since = 1000.0  # A reading of the clock would not add and subtract exactly.
    assert [turn.lease_s(turn.since + waited_s) for waited_s in (1, 100, 86400)] == [sender_election.LEASE_S, 25, 120]


@on_a_loop
async def test_a_node_that_the_sender_had_not_met_is_told_too_before_the_sender_leaves(tmp_path, receiver):
    receiver.answer("json", 503)
    (sender,) = line = await sites(tmp_path, receiver.hook("json"))
    sender.tell(incident())
    await wait(lambda: receiver.requests["json"])
    line.append(stranger := await Site(tmp_path, "stranger", line).start(receiver.hook("json")))
    stranger.tell(incident())
    await wait(lambda: any(stranger.desk.turns.is_anothers(each.turn) for each in stranger.desk.outbox.waiting))
    receiver.answer("json", 200)
    await sender.desk.deliver_all(30)
    await sender.stop()
    await concluded(line, 2)
    assert len(receiver.alerts()) == 1


@pytest.mark.parametrize("nodes", [1, 2], ids=["it tries again", "another node sends"])
@on_a_loop
async def test_an_unexpected_error_in_a_delivery_loses_no_alert(tmp_path, receiver, monkeypatch, caplog, nodes):
    send, failures = transport.send, []

    def fail_on_the_first_node(alert, target):
        if alert.node == "n0" and (nodes == 2 or not failures):
            failures.append(alert)
            raise RuntimeError("can't start new thread")
        return send(alert, target)

    monkeypatch.setattr(transport, "send", fail_on_the_first_node)
    line = await sites(tmp_path, *[receiver.hook("json")] * nodes)
    line[0].tell(incident())
    await wait(lambda: failures)
    for site in line[1:]:
        site.tell(incident())
    await concluded(line, nodes)
    assert len(receiver.alerts()) == 1
    assert caplog.text.count("internal error") == 1
    caplog.clear()
