"""What is told of a warning that ends, a restart loop and a cause that comes late."""

import asyncio
import time

from harness.dispatchers import concluded, incident, on_a_loop, sites, wait, warning
from harness.dispatchers import receiver_for_desks as receiver_for_desks

from watchdog.core.verdicts import Culprit
from watchdog.daemon.alerts import dispatcher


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
    await concluded([site], 3)
    assert [len(receiver.accepted(name)) for name in ("json", "pagerduty")] == [2, 1]
    assert len({each.headers["webhook-id"] for each in receiver.requests["json"]}) == 2


@on_a_loop
async def test_a_dead_gpus_page_stays_open_when_its_warning_ends(tmp_path, receiver):
    (site,) = await sites(tmp_path, receiver.hook("pagerduty"))
    site.tell(warning(kind="gpu_warning", severity="critical"))
    await concluded([site], 1)
    site.tell(warning(kind="gpu_warning", severity="critical", resolved=time.time()))
    await site.desk.deliver_all(30)
    assert [each["event_action"] for each in receiver.accepted("pagerduty")] == ["trigger"]


@on_a_loop
async def test_a_sidecar_does_not_wait_for_alertmanagers_next_reminder(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(dispatcher, "REFRESH_S", 60)
    (site,) = await sites(tmp_path, receiver.hook("alertmanager"))
    site.tell(warning())
    await site.desk.deliver_all(2)
    assert len(receiver.requests["alertmanager"]) == 1
