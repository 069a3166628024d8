"""Every incident is stored, alerted, logged and counted in one way."""

import asyncio
import time

from msgspec.structs import replace

from watchdog.core.incident import Incident
from watchdog.daemon.base.tasks import until
from watchdog.daemon.incidents import recorder
from watchdog.daemon.incidents.store import Store

HANG = Incident(format=1, id="b" * 10, job="j", kind="hang", action="killed", summary="s", time=time.time())


def recorded(folder, steps):
    """Run `steps` on a recorder. Return what was stored, alerted and counted."""

    async def run():
        alerted, store = [], Store(str(folder))
        steps(recorder.Recorder(store, lambda incident, senders: alerted.append(incident)))
        assert await until(store.counts.total, 10)
        await store.flush(10)
        return store.all(), alerted, dict(store.counts)

    return asyncio.run(run())


def test_a_verdict_that_is_replaced_is_counted_once_under_its_last_kind(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "SETTLE_S", 0.01)
    crash = replace(HANG, id="a" * 10, kind="crash", aliases=(HANG.id,))
    noted = replace(crash, notes=("more",))

    def steps(subject):
        subject.record(HANG)
        subject.record(crash, HANG)
        subject.record(noted, crash)

    assert recorded(tmp_path, steps) == ([noted], [HANG, crash, noted], {("crash", "killed"): 1})
    assert caplog.messages == [f"job j: hang, incident {HANG.id}: ", f"job j: crash, incident {crash.id}: "]


def test_a_warning_is_counted_at_once_and_not_again_when_it_is_resolved(tmp_path, caplog):
    warning = replace(HANG, job="", kind="gpu_warning", action="warned", headline="it is hot")

    def steps(subject):
        subject.record(warning)
        assert subject.store.counts.total() == 1
        subject.resolve(warning)

    (stored,), alerted, counts = recorded(tmp_path, steps)
    assert stored.resolved is not None
    assert (alerted, counts) == ([warning, stored], {("gpu_warning", "warned"): 1})
    assert caplog.messages == [f"gpu_warning, incident {warning.id}: it is hot"]
