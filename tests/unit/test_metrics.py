"""A job's key, its causes of slow steps, and the series of recent incidents."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from watchdog.core.incident import Incident
from watchdog.core.slowdowns.slowdown import Cause, Slowdown, Slowdowns
from watchdog.core.verdicts import Culprit
from watchdog.daemon.incidents.incident_files import FORMAT
from watchdog.daemon.incidents.store import Store
from watchdog.daemon.job.job_key import JobKey
from watchdog.daemon.metrics.incidents import MAX_SHOWN, SHOWN_S, IncidentMetrics
from watchdog.daemon.metrics.jobs import shares_by_cause


def key(host, *hosts):
    return JobKey(0, "label", host, 16).short_id(hosts)


def test_nodes_that_spell_the_rendezvous_differently_agree_on_a_key_and_other_rendezvous_get_another():
    usual = key("gpu-01", "gpu-01", "10.0.0.1")
    assert key("localhost", "localhost@m1", "gpu-01", "10.0.0.1") == usual
    assert key("gpu-01", "gpu-01", "127.0.1.1@m1") == usual
    assert key("10.0.0.1", "10.0.0.1", "gpu-01") == usual
    assert key("gpu-02", "gpu-02", "10.0.0.2") != usual
    assert key("localhost", "localhost@m1") != key("localhost", "localhost@m2")


def test_slowdowns_have_one_series_for_each_known_cause_and_none_before_steps_are_compared():
    shares = (("input", 0.25), ("input", 0.125), ("from_a_later_release", 0.5))
    found = tuple(Slowdown(cause, (), share, "") for cause, share in shares)
    healthy = dict.fromkeys(Cause.ALL, 0)
    assert shares_by_cause(Slowdowns()) == {}
    assert shares_by_cause(Slowdowns(steps=50)) == healthy
    assert shares_by_cause(Slowdowns(found, steps=50)) == healthy | {"input": 0.375, "unknown": 0.5}


def test_an_incident_is_shown_once_settled_is_not_pushed_out_by_warnings_and_expires(tmp_path):
    async def run():
        store = Store(str(tmp_path))
        metrics = IncidentMetrics(SimpleNamespace(jobs={}), store)

        def put(number, kind, action, **fields):
            store.put(
                Incident(
                    format=FORMAT, id=f"{number:06}", job="j", kind=kind, action=action, summary="", time=1, **fields
                )
            )

        def shown(at, name="meshdog_incident_timestamp_seconds"):
            clock.monotonic.return_value = at
            return [sample.labels for family in metrics.collect() for sample in family.samples if sample.name == name]

        put(1, "crash", "killed")
        assert shown(at=1) == []
        culprits = tuple(Culprit(rank, f"node{rank:03}") for rank in range(500))
        put(2, "node_lost", "killed", culprits=culprits, aliases=("000001",))
        assert [(labels["id"], labels["culprit"]) for labels in shown(at=2)] == [
            ("000002", "ranks 0-499 on node000, node001, node002 and 497 more")
        ]
        assert len(shown(2, "meshdog_incident_culprit_info")) == 8
        (at_fault,) = (family for family in metrics.collect() if family.name == "meshdog_incident_node_at_fault")
        assert [sample.value for sample in at_fault.samples] == [1] * 8
        for number in range(10, 20 + MAX_SHOWN):
            put(number, "stall", "warned")
        assert [labels["kind"] for labels in shown(at=3)] == ["node_lost"] + ["stall"] * MAX_SHOWN
        assert shown(at=SHOWN_S + 3) == []
        put(10, "stall", "warned", resolved=2)
        assert shown(at=SHOWN_S + 4) == []
        await store.flush(10)

    with mock.patch("watchdog.daemon.metrics.incidents.time") as clock:
        clock.monotonic.return_value = 0
        asyncio.run(run())
