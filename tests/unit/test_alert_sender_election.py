"""Which node sends an alert, or runs a command."""

import json
import socket
import time

import pytest
from harness.dispatchers import Node, incident, on_a_loop, start_nodes, wait, wait_for_outcomes
from harness.dispatchers import receiver_with_short_waits as receiver_with_short_waits
from harness.receivers import toml

from watchdog.core.mesh import sender_lease
from watchdog.core.verdicts import Culprit
from watchdog.daemon.alerts import transport
from watchdog.daemon.config.alert_targets import Webhook


@pytest.mark.parametrize("position", [None, 0], ids=["in order", "all at once"])
@on_a_loop
async def test_of_many_nodes_one_sends(tmp_path, receiver, position):
    nodes = await start_nodes(tmp_path, *[receiver.hook("json")] * 12)
    for number in range(3):
        for node in nodes:
            node.dispatch(incident(number, job=f"job{number}"), position)
    await wait_for_outcomes(nodes, 36)
    assert sorted(alert["job"] for alert in receiver.alerts()) == ["job0", "job1", "job2"]


@on_a_loop
async def test_a_latecomer_and_a_node_that_knew_another_id_send_nothing(tmp_path, receiver):
    nodes = await start_nodes(tmp_path, *[receiver.hook("json")] * 2)
    nodes[0].dispatch(incident(1))
    await wait_for_outcomes(nodes, 1)
    nodes.append(await Node(tmp_path, "late", nodes).start(receiver.hook("json")))
    nodes[1].dispatch(incident(2, aliases=(incident(1).id,)))
    nodes[2].dispatch(incident(1))
    await wait_for_outcomes(nodes, 3)
    assert len(receiver.alerts()) == 1


@on_a_loop
async def test_a_slow_answer_makes_no_other_node_send(tmp_path, receiver):
    receiver.replies["json"] = lambda request: time.sleep(5 * sender_lease.LEASE_S) or (200, {}, "")
    nodes = await start_nodes(tmp_path, *[receiver.hook("json")] * 3)
    for node in nodes:
        node.dispatch(incident())
    await wait_for_outcomes(nodes, 3)
    assert len(receiver.requests["json"]) == 1


@on_a_loop
async def test_the_only_node_that_has_a_webhook_sends_though_it_is_last(tmp_path, receiver):
    nodes = await start_nodes(tmp_path, "", "", receiver.hook("json"))
    for node in nodes:
        node.dispatch(incident())
    await wait_for_outcomes(nodes, 1)
    assert [alert["node"] for alert in receiver.alerts()] == ["n2"]


@on_a_loop
async def test_nodes_with_no_route_yield_to_the_one_that_has(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(transport, "_CONNECT_S", 0.3)
    receiver.replies["json"] = lambda request: time.sleep(0.6) or (200, {}, "")
    # A listener whose queue is full drops connections, as a firewall does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        send, blocked = transport.send, Webhook(url=f"http://127.0.0.1:{full.getsockname()[1]}/")
        monkeypatch.setattr(transport, "send", lambda alert, hook: send(alert, hook if alert.node == "n3" else blocked))
        nodes = await start_nodes(tmp_path, *[receiver.hook("json")] * 4)
        for node in nodes:
            node.dispatch(incident())
        await wait_for_outcomes(nodes, 4)
    assert [node.dispatcher.outbox.retries["json"] for node in nodes] == [1, 1, 1, 0]
    assert [alert["node"] for alert in receiver.alerts()] == ["n3"]


@pytest.mark.parametrize(("where", "expected"), [("once", 1), ("culprits", ["n2"]), ("everywhere", ["n0", "n1", "n2"])])
@on_a_loop
async def test_a_command_gets_the_incident_as_json_where_it_is_asked_for(
    tmp_path, receiver, monkeypatch, where, expected
):
    monkeypatch.setenv("MESHDOG_KEY", "a key that no command should see")
    run = ["sh", "-c", 'test -z "$MESHDOG_KEY" && cat >> "$0"', str(tmp_path / "given")]
    nodes = await start_nodes(tmp_path, *[toml("commands", run=run, where=where)] * 3)
    for node in nodes:
        node.dispatch(incident(job="$(touch x); `y`", culprits=(Culprit(5, "n2"),)))
    await wait_for_outcomes(nodes, 1 if where == "culprits" else 3)
    given = [json.loads(text) for text in (tmp_path / "given").read_text().splitlines()]
    assert len(given) == expected or sorted(alert["node"] for alert in given) == expected
    assert (given[0]["job"], given[0]["culprits"]) == ("$(touch x); `y`", [{"rank": 5, "node": "n2"}])


@on_a_loop
async def test_a_node_that_the_sender_does_not_know_gets_its_done_message_before_it_exits(tmp_path, receiver):
    receiver.answer("json", 503)
    (sender,) = nodes = await start_nodes(tmp_path, receiver.hook("json"))
    sender.dispatch(incident())
    await wait(lambda: receiver.requests["json"])
    nodes.append(newcomer := await Node(tmp_path, "newcomer", nodes).start(receiver.hook("json")))
    newcomer.dispatch(incident())
    leases, outbox = newcomer.dispatcher.election.leases, newcomer.dispatcher.outbox
    await wait(lambda: any(leases.is_with_peer(delivery.lease) for delivery in outbox.waiting))
    receiver.answer("json", 200)
    await sender.dispatcher.deliver_all(30)
    await sender.stop()
    await wait_for_outcomes(nodes, 2)
    assert len(receiver.alerts()) == 1


@pytest.mark.parametrize("count", [1, 2], ids=["it tries again", "another node sends"])
@on_a_loop
async def test_an_unexpected_error_in_a_delivery_loses_no_alert(tmp_path, receiver, monkeypatch, caplog, count):
    send, failures = transport.send, []

    def fail_on_the_first_node(alert, target):
        if alert.node == "n0" and (count == 2 or not failures):
            failures.append(alert)
            raise RuntimeError("can't start new thread")
        return send(alert, target)

    monkeypatch.setattr(transport, "send", fail_on_the_first_node)
    nodes = await start_nodes(tmp_path, *[receiver.hook("json")] * count)
    nodes[0].dispatch(incident())
    await wait(lambda: failures)
    for node in nodes[1:]:
        node.dispatch(incident())
    await wait_for_outcomes(nodes, count)
    assert len(receiver.alerts()) == 1
    assert caplog.text.count("internal error") == 1
    caplog.clear()
