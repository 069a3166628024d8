"""Real daemons that ask each other through relays, with one of the last release among them."""

import sys

from harness.daemons import Daemon
from harness.last_release import last_release

# A daemon with so low a fan-out that five nodes need relays. It logs the relayed answers and the surveys that it gets.
_DAEMON = """
import sys
from watchdog.cli.main import main
from watchdog.core.mesh import packets, survey_plan, tree

def logged(call, describe):
    return lambda *arguments: (found := call(*arguments), print(describe(arguments, found), file=sys.stderr))[0]

tree.FANOUT = 2
packets.unpack = logged(packets.unpack, lambda _, answers: f"relayed: {sum(map(bool, answers))} answers")
survey_plan.suspect_in = logged(survey_plan.suspect_in, lambda arguments, _: f"surveyed: {arguments[0].ranks} ranks")
main(prog_name="meshdog")
"""


def test_a_job_is_surveyed_shown_and_ended_through_relays(gloo, folder, tmp_path_factory):
    command = [sys.executable, "-c", _DAEMON]
    first = Daemon(folder, "node0", command=command)
    today = [first, *(Daemon(folder, f"node{index}", [first], command=command) for index in range(1, 4))]
    released = Daemon(folder, "release", [first], command=last_release(tmp_path_factory).command)
    nodes = [node.ready() for node in (*today, released)]
    timeouts = {"stall": 4, "deadlock": 4, "uneven": 8, "grace": 1}
    job = gloo("train_until_told(sleep_for_ever, rank=4)", nodes=nodes, size=5, timeouts=timeouts)
    job.watched(0), job.watched(4)
    job.wait(lambda: job.watched(0) and "relayed: 2 answers" in first.log, "a relay to pass up two answers")
    # The released daemon may be the one that calls the roll, in which case the others survey once it is gone.
    released.process.kill()
    job.wait(lambda: any("surveyed: 4 ranks" in node.log for node in today), "a survey")
    released.restart()
    job.watched(0), job.watched(4)
    job.touch("strike")
    job.assert_ended("hang", [4])
    assert released.metric("meshdog_mesh_dropped_total", reason="malformed") == 0
