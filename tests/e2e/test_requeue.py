"""`meshdog requeue` with stored incidents, and with stand-ins for Slurm's commands that print Slurm 22.05's output."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import msgspec
import pytest
from harness.daemons import MESHDOG
from harness.processes import clean_env, wait_for

from watchdog.core.failures import Failure, NextStep
from watchdog.core.incident import Incident
from watchdog.core.verdicts import Culprit
from watchdog.daemon.incidents import incident_files

STARTED = int(time.time()) - 100
SHOWN = """JobId=7 JobName=a JobState=CANCELLED Requeue=0
   JobState={JobState} Reason={Reason} Dependency=(null)
   Requeue=1 Restarts=$restarts BatchFlag=1 Reboot=0 ExitCode=0:0
   StartTime={StartTime} EndTime=1830223405 Deadline=N/A
   PreemptEligibleTime={StartTime} PreemptTime={PreemptTime}
   Partition=all AllocNode:Sid=localhost:20010
   ReqNodeList=(null) ExcNodeList=$excluded
   NodeList=n0
   Features=(null) DelayBoot=00:00:00 Reservation={Reservation}
   Comment=x Restarts=99 ExcNodeList=n0
"""
SCONTROL = """#!/bin/sh
restarts=$SLURM_RESTART_COUNT excluded='old[1-2]'
[ $# = 0 ] && exec /bin/cat >> asked
[ "$2" = reservation ] && echo 'ReservationName=ours Nodes=n[0-1,3] NodeCnt=3' && exit
[ "$2" = partition ] && echo "PartitionName=all PreemptMode={mode}" && exit
[ "$2" = config ] && echo "PreemptType = preempt/{by}" && exit
[ -e asked ] && restarts=$((restarts + 1)) excluded=$(/bin/sed -n 's/.*ExcNodeList=//p' asked)
/bin/cat <<END
{shown}
END
"""
LOST = NextStep("replace_node", "it ends, because it has lost a node", ("n1",), ("n1",), final=True)
ENDS = NextStep("exit", "it ends", final=True)


class Script:
    """The batch script of job 7, on n0 of n0 and n1."""

    def __init__(self, folder):
        self.folder, self.history = folder, folder / "state/requeues/test-7.json"
        self.env = {"SLURM_JOB_ID": 7, "SLURM_CLUSTER_NAME": "test", "SLURMD_NODENAME": "n0", "PATH": folder}
        self.env |= {"SLURM_RESTART_COUNT": 1, "SLURM_JOB_NODELIST": "n[0-1]", "MESHDOG_TIMEOUT_GRACE": 0.1}
        (folder / "state").mkdir()
        self.show()

    def show(self, spares=("idle",), mode="REQUEUE", by="partition_prio", **fields):
        usual = {"JobState": "RUNNING", "Reason": "None", "PreemptTime": "None", "Reservation": "(null)"}
        states = enumerate(("allocated", "allocated", *spares))
        nodes = "".join(f"n{index}|h{index}|{state}|8|100|gpu:8(S:{index})|(null)\n" for index, state in states)
        shown = SHOWN.format(**usual | {"StartTime": STARTED} | fields)
        scontrol = SCONTROL.format(shown=shown, mode=mode, by=by)
        for name, text in {"scontrol": scontrol, "sinfo": f"#!/bin/sh\necho '{nodes}'"}.items():
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o755)

    def store(self, next_step, node="n0", **fields):
        usual = {"id": "abcdef", "kind": "crash", "action": "killed", "time": time.time(), "scheduler_job": "7"}
        usual |= {"culprits": (Culprit(1, "n1"),), "failure": Failure("x", 4, may_pass=False)}
        incident = Incident(format=1, job="j", summary="", node=node, next_step=next_step, **usual | fields)
        incident_files.write(str(self.folder / f"state/nodes/{node}/incidents"), incident)
        return incident

    def start(self, *command, **env):
        env = clean_env(**{name: value for name, value in (self.env | env).items() if value is not None})
        with open(self.folder / "output", "w") as output:
            words = [*MESHDOG, "requeue", "--state-dir", self.folder / "state", *command]
            return subprocess.Popen(words, env=env, cwd=self.folder, stdout=output, stderr=output)

    def run(self, *command, **env):
        return self.start(*command, **env).wait(60)

    def read(self, name):
        return path.read_text() if (path := self.folder / name).exists() else ""


@pytest.fixture
def script(folder):
    return Script(folder)


def test_it_reads_only_this_runs_verdicts(script):
    script.store(ENDS, id="aaaaaa", scheduler_job="8")
    script.store(ENDS, id="bbbbbb", time=STARTED - 1)
    script.store(ENDS, id="cccccc", action="observed")
    (script.folder / "state/nodes/n0/incidents/dddddd.json").write_text("{")
    assert (script.run(), script.read("asked")) == (0, "")
    assert re.search(r"meshdog: not requeueing job 7, because no verdict ended it \[[^]]+\]\n\Z", script.read("output"))
    script.store(ENDS, node="n1")
    assert (script.run(), script.read("asked")) == (75, "requeue Incomplete 7\n")


def test_this_nodes_view_of_a_split_wins(script):
    script.store(LOST)
    for name in ("abcdef", "fedcba"):
        script.store(NextStep("replace_node", "", ("n0",), ("n0",), final=True), node="m", id=name)
    assert script.run() == 75
    assert script.read("asked") == "requeue Incomplete 7\nupdate JobId=7 ExcNodeList=old[1-2],n1\n"


def test_earlier_suspects_are_excluded_after_the_verdicts_nodes(script):
    script.show(spares=("idle", "mixed", "idle"))
    script.store(LOST)
    script.store(ENDS, id="aaaaaa", scheduler_job="3", kind="gpu_fault", culprits=(Culprit(0, "h3"),), node="h3")
    assert script.run() == 75
    assert script.read("asked").endswith("ExcNodeList=old[1-2],n1,n3\n"), script.read("output")
    assert "`meshdog nodes` suspects n3" in script.read("output")


BOTH, ONLY_REQUEUE = "requeue Incomplete 7\nupdate JobId=7 ExcNodeList=old[1-2],n1\n", "requeue Incomplete 7\n"
STATES = {
    "past its time limit": ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, BOTH.replace("Incomplete ", "")),
    "no spare, and one node has completed": (
        {"JobState": "COMPLETING", "Reason": "TimeLimit", "spares": ()},
        "requeue 7\n",
    ),
    "preempted": ({"JobState": "COMPLETING", "PreemptTime": STARTED + 50}, ""),
    "in the grace time before Slurm would requeue it": ({"PreemptTime": STARTED + 50}, BOTH),
    "in the grace time before Slurm cancels it": ({"PreemptTime": STARTED + 50, "mode": "CANCEL"}, ""),
    "its QOS may have another rule": ({"PreemptTime": STARTED + 50, "mode": "CANCEL", "by": "qos"}, BOTH),
    "preempted in an earlier run": ({"PreemptTime": STARTED - 50, "mode": "CANCEL"}, BOTH),
    "no usable spare": ({"spares": ("idle*", "down", "drained", "draining", "reserved", "maint")}, ONLY_REQUEUE),
    "a spare that is powered down": ({"spares": ("idle~",)}, BOTH),
    "a spare outside its reservation": ({"Reservation": "ours"}, ONLY_REQUEUE),
    "a spare inside it": ({"Reservation": "ours", "spares": ("down", "reserved")}, BOTH),
}


@pytest.mark.parametrize(("fields", "asked"), STATES.values(), ids=STATES)
def test_what_slurm_is_asked(script, fields, asked):
    script.show(**fields)
    script.store(LOST)
    assert (script.run(), script.read("asked")) == (75, asked), script.read("output")


def test_outside_a_job_it_runs_nothing(script):
    assert script.run("/bin/sh", "-c", "echo > ran", SLURM_JOB_ID=None) == 1
    assert "this is not a Slurm job" in script.read("output")
    assert not script.read("ran")


def test_without_scontrol_the_command_still_runs(script):
    (script.folder / "scontrol").unlink()
    assert script.run("/bin/sh", "-c", "exit 3") == 3
    assert "cannot requeue job 7: scontrol was not found; put Slurm's commands on PATH" in script.read("output")


def test_a_command_that_does_not_exist(script):
    assert (script.run("no-such-command"), script.read("asked")) == (127, "")
    assert "cannot run no-such-command" in script.read("output")


@pytest.mark.parametrize("text", [b'{"format": 1, "runs": [[{"id', b"\xff", b'{"format": 1, "runs": 5}'])
def test_a_damaged_history_is_set_aside(script, text):
    script.history.parent.mkdir()
    script.history.write_bytes(text)
    script.store(ENDS)
    assert (script.run(), script.read("asked")) == (75, ONLY_REQUEUE)
    assert f"cannot read {script.history}" in script.read("output")
    assert [path.read_bytes() for path in script.history.parent.glob("*.damaged")] == [text]
    assert len(json.loads(script.history.read_text())["runs"]) == 1


def test_a_history_of_a_later_format_is_left_as_it_is(script):
    script.history.parent.mkdir()
    script.history.write_text(text := '{"format": 2}')
    script.store(ENDS)
    assert (script.run(), script.read("asked"), script.history.read_text()) == (75, ONLY_REQUEUE, text)
    assert "format 2 is from a later meshdog" in script.read("output")


@pytest.mark.parametrize(("requeues", "status"), [(1, 76), (0, 75)])
def test_a_job_that_reuses_an_id_does_not_inherit_its_history(script, requeues, status):
    script.history.parent.mkdir()
    earlier = script.store(ENDS, id="aaaaaa", time=STARTED - 500)
    script.history.write_bytes(msgspec.json.encode({"format": 1, "runs": [[earlier]]}))
    (old := script.history.with_name("test-1.json")).touch()
    os.utime(old, (0, 0))
    script.store(ENDS)
    assert script.run(SLURM_RESTART_COUNT=requeues) == status
    assert old.exists() == (status == 76)


def test_signals_are_passed_on_and_the_command_is_waited_for(script):
    command = """if 1:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {signal.SIGUSR1, signal.SIGTERM})
        print("ready", flush=True)
        while print((number := signal.sigwait(wanted)).name, flush=True) or number != signal.SIGTERM:
            pass
        raise SystemExit(5)
    """
    process = script.start(sys.executable, "-c", command)
    for seen, number in (("ready", signal.SIGUSR1), ("SIGUSR1", signal.SIGTERM)):
        wait_for(lambda seen=seen: seen in script.read("output"), seen)
        process.send_signal(number)
    assert process.wait(60) == 5
    assert script.read("output").split()[:3] == ["ready", "SIGUSR1", "SIGTERM"]
