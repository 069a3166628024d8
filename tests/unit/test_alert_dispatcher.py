"""Which alerts are sent for a warning that ends, for a restart loop, and for a verdict that is revised."""

import asyncio
import time

from harness.dispatchers import incident, on_a_loop, start_nodes, wait, wait_for_outcomes, warning
from harness.dispatchers import receiver_with_short_waits as receiver_with_short_waits

from watchdog.core.states import Outcome
from watchdog.core.verdicts import Culprit
from watchdog.daemon.alerts import dispatcher
from watchdog.daemon.alerts.alert import timestamp


@on_a_loop
async def test_a_warning_resolves_when_the_last_node_sees_it_end_and_a_brief_one_is_not_sent(tmp_path, receiver):
    nodes = await start_nodes(tmp_path, *[receiver.hook("json")] * 3)
    for node in nodes:
        node.dispatch(warning(2))
        node.dispatch(warning(2, resolved=time.time()))
        node.dispatch(warning(1))
    await wait_for_outcomes(nodes, 3)
    nodes[0].dispatch(warning(1, resolved=time.time()))  # A daemon that is stopping resolves its warnings like this.
    await wait_for_outcomes(nodes, 4)
    assert len(receiver.alerts()) == 1
    for node in nodes[1:]:
        node.dispatch(warning(1, resolved=time.time()))
    await wait_for_outcomes(nodes, 6)
    assert [(alert["id"][-1], alert["status"]) for alert in receiver.alerts()] == [("1", "firing"), ("1", "resolved")]


@on_a_loop
async def test_a_warning_that_ends_while_the_service_is_down_arrives_before_its_end(tmp_path, receiver):
    receiver.answer("json", 503)
    (node,) = await start_nodes(tmp_path, receiver.hook("json"))
    node.dispatch(warning())
    await wait(lambda: node.dispatcher.outbox.retries["json"] >= 3)
    receiver.answer("json", 200)
    node.dispatch(warning(resolved=time.time()))
    await wait_for_outcomes([node], 2)
    assert [alert["status"] for alert in receiver.alerts()] == ["firing", "resolved"]


@on_a_loop
async def test_a_warning_is_refreshed_in_alertmanager_even_after_its_sender_is_lost(tmp_path, receiver):
    first, second = await start_nodes(tmp_path, *[receiver.hook("alertmanager")] * 2)
    for node in (first, second):
        node.dispatch(warning())
    await wait(lambda: len(receiver.accepted("alertmanager")) >= 2)
    await first.stop()
    before = len(receiver.accepted("alertmanager"))
    await wait(lambda: len(receiver.accepted("alertmanager")) >= before + 2)
    second.dispatch(warning(resolved=time.time()))
    await wait(lambda: not second.dispatcher.outbox.waiting)


@on_a_loop
async def test_a_restart_loop_is_sent_twice_and_then_once_for_each_window(tmp_path, receiver):
    nodes = await start_nodes(tmp_path, *[receiver.hook("json", group_for="1h")] * 2)
    began = time.time() - 100
    for number in range(6):
        for node in nodes:
            node.dispatch(warning(100 + number, time=began + number - 0.5))
            node.dispatch(incident(number, time=began + number, culprits=(Culprit(number, f"node{number}"),)))
    for node in nodes:
        node.dispatch(incident(50, job="another"))
    await wait_for_outcomes(nodes, 10)
    assert sorted(alert["id"][-2:] for alert in receiver.alerts()) == ["00", "01", "32", "64", "65"]
    await asyncio.gather(*(node.dispatcher.deliver_all(30) for node in nodes))
    assert [(alert["repeats"], alert["group"]) for alert in receiver.alerts()[5:]] == [(6, incident(0).id)]


@on_a_loop
async def test_each_broken_node_of_a_loop_pages_by_itself(tmp_path, receiver):
    (node,) = await start_nodes(tmp_path, receiver.hook("pagerduty"))
    for number, name in enumerate("abca"):
        node.dispatch(incident(number, kind="gpu_fault", severity="critical", culprits=(Culprit(0, name),)))
    await wait_for_outcomes([node], 4)
    assert sorted(body["dedup_key"][-1] for body in receiver.accepted("pagerduty")) == ["0", "0", "1", "2"]


@on_a_loop
async def test_a_verdict_that_turns_critical_later_still_pages(tmp_path, receiver):
    (node,) = await start_nodes(tmp_path, receiver.hook("json") + receiver.hook("pagerduty"))
    node.dispatch(incident(kind="crash"))
    await wait_for_outcomes([node], 1)
    node.dispatch(incident(kind="gpu_fault", severity="critical"))
    await wait_for_outcomes([node], 3)
    assert [len(receiver.accepted(name)) for name in ("json", "pagerduty")] == [2, 1]
    assert len({request.headers["webhook-id"] for request in receiver.requests["json"]}) == 2


@on_a_loop
async def test_a_dead_gpus_page_stays_open_when_its_warning_ends(tmp_path, receiver):
    (node,) = await start_nodes(tmp_path, receiver.hook("pagerduty"))
    node.dispatch(warning(kind="gpu_warning", severity="critical"))
    await wait_for_outcomes([node], 1)
    node.dispatch(warning(kind="gpu_warning", severity="critical", resolved=time.time()))
    await node.dispatcher.deliver_all(30)
    assert [body["event_action"] for body in receiver.accepted("pagerduty")] == ["trigger"]


@on_a_loop
async def test_a_sidecar_does_not_wait_for_alertmanagers_next_refresh(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(dispatcher, "REFRESH_S", 60)
    (node,) = await start_nodes(tmp_path, receiver.hook("alertmanager"))
    node.dispatch(warning())
    await node.dispatcher.deliver_all(2)
    assert len(receiver.requests["alertmanager"]) == 1


@on_a_loop
async def test_no_service_is_told_that_a_stall_that_ended_in_a_kill_is_resolved(tmp_path, receiver):
    formats = ("json", "slack", "pagerduty", "alertmanager")
    tables = "".join(receiver.hook(format, kinds=["stall"]) for format in formats)
    (node,) = await start_nodes(tmp_path, tables)
    node.dispatch(stall := warning())
    await wait(lambda: all(map(receiver.accepted, formats)))
    node.dispatch(stall.close(time.time(), Outcome.KILLED, "abcdef"))
    await wait(lambda: all("abcdef" in str(receiver.accepted(format)[-1]) for format in formats))
    hook, slack, pagerduty, (alertmanager,) = (receiver.accepted(format)[-1] for format in formats)
    assert (hook["type"], hook["data"]["resolved"], hook["data"]["outcome"]) == ("incident.ended", None, "killed")
    assert slack["text"].startswith("meshdog: the stall ended in a kill\n")
    assert (pagerduty["event_action"], pagerduty["dedup_key"]) == ("trigger", f"meshdog-{stall.id}")
    assert alertmanager["endsAt"] > timestamp(time.time() + 3000)
