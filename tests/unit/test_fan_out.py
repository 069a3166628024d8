"""Asking many members directly, on a real event loop, which must not be held up for long."""

import asyncio
from types import SimpleNamespace

from watchdog.core.mesh.members import Members
from watchdog.core.mesh.wire import Echo, Member
from watchdog.daemon.job import fan_out


def test_members_with_no_relay_are_asked_a_few_in_each_pass_and_their_answers_are_shrunk():
    members, calls_by_pass = Members(Member("me", 0, "here")), [0]
    for number in range(500):
        members.merge(Member(f"{number:03}", 0, f"gpu-{number}", ((number, number),)), 0)

    async def call(address, request, kind, timeout_s):
        calls_by_pass[-1] += 1
        return "an answer"

    async def ask():
        job = SimpleNamespace(state=SimpleNamespace(members=members), mesh=SimpleNamespace(call=call))
        task = asyncio.ensure_future(fan_out.ask_all(job, lambda peer: Echo(peer.id, "me", ""), str, 60, shrink=len))
        while not task.done():
            calls_by_pass.append(0)
            await asyncio.sleep(0)
        return task.result()

    assert asyncio.run(ask()) == dict.fromkeys(members.by_id, len("an answer"))
    assert max(calls_by_pass) <= 16
