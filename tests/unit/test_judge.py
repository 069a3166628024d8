"""Each rule of the judge, as a table. A case is a view, the expected kind of verdict or ALIVE, and the culprits."""

import math

import pytest
from harness.views import (
    DESTROYED,
    ELSEWHERE,
    HERE,
    LOST_PEER,
    NO_TASK,
    OUTSIDE,
    OWN,
    STOPPED,
    UNATTENDED,
    WORKS,
    absent,
    alone,
    chain,
    crossed,
    dead,
    group,
    in_jax,
    pending,
    rank,
    runs,
    signalled,
    silent,
    view,
    waits,
    with_stacks,
    with_timeout,
    woken,
)

from watchdog.common.save_protocol import WAIT_PHASE
from watchdog.core.judge import judge
from watchdog.core.limits import Limits
from watchdog.core.report import evidence
from watchdog.core.samples import (
    Abort,
    Activity,
    Error,
    Phase,
)

POLL_SLEEPS = (("sync.py", 8, "wait_for_file"), ("train.py", 1, "main"))
POLL_CHECKS = (("genericpath.py", 19, "exists"), ("sync.py", 7, "wait_for_file"), ("train.py", 1, "main"))
POLL_LOOPS = (("sync.py", 6, "wait_for_file"), ("train.py", 1, "main"))
LOADS = (("data.py", 88, "__getitem__"), ("train.py", 2, "main"))
POLLS_ELSEWHERE = (("sync.py", 8, "wait_for_file"), ("train.py", 3, "main"))
FETCHES = (("site-packages/jax/_src/array.py", 1, "_value"), ("train.py", 4, "main"))
JOINS = (("lib/python3.11/threading.py", 1, "join"), ("train.py", 5, "main"))
IN_DDP = (("torch/nn/parallel/distributed.py", 1, "forward"),)
ALIVE = None
STARTING, LEAVING = {"beats": 0, "step": None}, {"shutting_down": True}
A_B, B_A = crossed("a", "b", blocking=True), crossed("b", "a", blocking=True)
CASES = {
    # Failures that are acted on at once, in the order of their cause.
    "an exception": (view(0, runs(), rank(error=OWN)), "crash", [1]),
    "a fatal signal": (view(0, runs(), dead(-11)), "crash", [1]),
    "a bad status with no shutdown": (view(0, runs(), dead(1)), "crash", [1]),
    "abort before an exception": (view(0, rank(error=OWN), rank(abort=Abort("x"))), "abort", [1]),
    "a signal before an exception": (view(0, rank(error=OWN), dead(-9)), "crash", [1]),
    "an exception before a lost peer": (view(0, rank(error=LOST_PEER), rank(error=OWN)), "crash", [1]),
    "an exception in a finally before a lost peer": (view(0, rank(error=LOST_PEER), rank(in_flight=OWN)), "crash", [1]),
    "a handled exception alone": (view(0, runs(), runs(in_flight=OWN)), ALIVE, []),
    "a lost peer with no cause in sight": (view(0, rank(error=LOST_PEER), None), "crash", []),
    "a rank's own broken download": (view(0, runs(), rank(error=Error("E", origin="connection"))), "crash", [1]),
    "a peer that left before the error": (view(0, rank(error=LOST_PEER), dead(0)), "left_early", [1]),
    "a waiter's timeout": (view(9, waits(error=LOST_PEER), waits(), absent(**WORKS)), "hang", [2]),
    "a peer that is still exiting": (view(1, waits(error=LOST_PEER), absent(shutting_down=True)), ALIVE, []),
    "a peer that never finishes exiting": (view(6, waits(error=LOST_PEER), absent(shutting_down=True)), "hang", [1]),
    "a waiter that torch aborts": (view(9, dead(-6, waited_s=600), waits(), absent()), "hang", [2]),
    "a rank's own SIGABRT": (view(0, dead(-6), waits(), absent()), "crash", [0]),
    # Soft exits.
    "sys.exit(1), before deadlock": (view(4, runs(), dead(1, True)), ALIVE, []),
    "sys.exit(1), after deadlock": (view(6, runs(**WORKS), dead(1, True)), "crash", [1]),
    "SIGTERM, after deadlock": (view(6, runs(), dead(-15)), "crash", [1]),
    "vanishing with no status": (view(6, runs(), dead(None)), "crash", [1]),
    "an orderly exit of unknown status": (view(6, runs(), dead(None, True)), ALIVE, []),
    "SIGTERM while another works": (view(60, rank(**WORKS), dead(-15)), ALIVE, []),
    "SIGTERM while another is in a phase": (view(60, rank(phase=Phase("save")), dead(-15)), ALIVE, []),
    "SIGTERM while a waiter spins": (view(6, waits(**WORKS), dead(-15)), "crash", [1]),
    "SIGTERM while the rest shut down": (view(6, rank(shutting_down=True), dead(-15)), ALIVE, []),
    "a segfault after done()": (view(60, rank(**WORKS), dead(-11, done=True)), ALIVE, []),
    "an exception after done()": (view(60, runs(), rank(error=OWN, done=True)), ALIVE, []),
    "a clean exit while the rest run on": (view(9999, runs(), dead(0)), ALIVE, []),
    "a clean exit that others wait on": (view(6, waits(), waits(), dead(0)), "left_early", [2]),
    "the same, after its training thread raised": (view(6, waits(), waits(), dead(0, thread_error=OWN)), "crash", [2]),
    "the same, before deadlock": (view(4, waits(), waits(), dead(0)), ALIVE, []),
    "the same, while a working rank is awaited too": (view(60, waits(), absent(**WORKS), dead(0)), ALIVE, []),
    "a clean exit, and the rest go idle": (view(121, rank(), rank(), dead(0)), "left_early", [2]),
    "most have finished, and the last hangs": (view(121, rank(), dead(0), dead(0)), "hang", [0]),
    "all have exited": (view(9999, dead(0), dead(1, True)), ALIVE, []),
    # Ranks save and exit one by one. On gloo each exit may wake a waiter, which then saves too.
    "a waiter, just after the latest exit": (view(60, waits(), dead(0, quiet_s=4), dead(1, True)), ALIVE, []),
    "a waiter that the latest exit did not wake": (view(60, waits(), dead(0, quiet_s=6), dead(1, True)), "crash", [2]),
    "an idle rank, just after the latest exit": (view(60, rank(), dead(0, quiet_s=4), dead(-15)), ALIVE, []),
    "a saver has just begun to shut down": (view(60, waits(), rank(**LEAVING, quiet_s=0), dead(-15)), ALIVE, []),
    "the same, and it has since been idle": (view(60, waits(), rank(**LEAVING, quiet_s=6), dead(-15)), "crash", [2]),
    "a saver has just left its phase": (view(60, rank(quiet_s=0), dead(-15)), ALIVE, []),
    "a woken rank has just left its phase": (view(60, waits(), woken(quiet_s=1), dead(0)), ALIVE, []),
    "a rank trains on, just after the latest exit": (view(60, runs(), dead(0, quiet_s=4), dead(-15)), ALIVE, []),
    "a rank trains on beside a saver": (view(60, runs(), rank(quiet_s=0), dead(-15)), "crash", [2]),
    "progress before any beat": (view(60, rank(**STARTING, quiet_s=0), dead(-15, **STARTING)), "crash", [1]),
    "a woken rank saves after a clean exit": (view(1799, waits(), woken(**WORKS), dead(0)), ALIVE, []),
    "a woken rank saves after a bad exit": (view(1799, waits(), woken(**WORKS), dead(1, True)), ALIVE, []),
    "a woken rank saves in a phase": (view(60, waits(), woken(phase=Phase("save")), dead(0)), ALIVE, []),
    "a woken rank saves until busy": (view(1801, waits(), woken(**WORKS), dead(0)), "left_early", [2]),
    "the same, when most have exited": (view(1801, waits(), woken(**WORKS), *[dead(0)] * 3), "left_early", [2, 3, 4]),
    "the same, after a bad exit": (view(1801, waits(), woken(**WORKS), dead(1, True)), "crash", [2]),
    "a save phase longer than busy": (view(1801, waits(), woken(phase=Phase("save", 3600)), dead(-15)), ALIVE, []),
    "a woken rank blocks in an upload": (view(60, waits(still_s=58, **OUTSIDE), dead(0)), ALIVE, []),
    "a woken rank blocks in a phase": (view(60, waits(still_s=58, phase=Phase("save")), dead(0)), ALIVE, []),
    "a victim, and a saver just made progress": (view(60, rank(error=LOST_PEER), rank(quiet_s=1), dead(0)), ALIVE, []),
    "a victim, and a rank trains on": (view(6, rank(error=LOST_PEER), runs(), dead(0)), "left_early", [2]),
    "a victim, and the rest are idle": (view(2, rank(error=LOST_PEER), rank(), dead(0)), "left_early", [2]),
    "progress with no beat goes on until busy": (view(1801, rank(quiet_s=0), dead(-15)), "crash", [1]),
    "a rank beats in a phase until busy": (view(1801, runs(phase=Phase("generate")), dead(-15)), "crash", [1]),
    "a rank beats in a phase after a clean exit": (
        view(6, rank(pending(members=(0, 1))), dead(0), runs(phase=Phase("generate"))),
        "left_early",
        [1],
    ),
    "a woken rank is idle": (view(6, waits(), woken(), dead(0)), "left_early", [2]),
    "a waiter in a phase is not saving": (view(6, waits(phase=Phase("evaluate")), dead(0)), "left_early", [1]),
    # Provable deadlocks.
    "a mismatch": (view(6, waits(), waits(), rank(pending(operation="broadcast"))), "desync", [2]),
    "a mismatch, before deadlock": (view(4, waits(), waits(), rank(pending(operation="broadcast"))), ALIVE, []),
    "a mismatch in a tie": (view(6, waits(), rank(pending(operation="broadcast"))), "desync", []),
    "a mismatch with a finished call": (view(6, waits(), waits(), rank(group(operation="broadcast"))), "desync", [2]),
    "a mismatch in size": (view(6, waits(), rank(pending(elements=3)), waits()), "desync", [1]),
    "sizes that may differ": (view(6, *(rank(pending(operation="gather", elements=n)) for n in (1, 2))), ALIVE, []),
    "a barrier against DDP": (view(6, rank(pending(site=IN_DDP)), rank(pending(operation="barrier"))), "desync", [1]),
    "a barrier in a finally": (view(6, waits(), rank(pending(operation="barrier"), in_flight=OWN)), "desync", [1]),
    "a blocking cycle": (view(6, A_B, B_A, A_B), "desync", [1]),
    "a blocking cycle in a tie": (view(6, A_B, B_A), "desync", []),
    "an async cycle, after deadlock": (view(6, crossed("a", "b"), crossed("b", "a")), ALIVE, []),
    "an async cycle, after stall": (view(121, crossed("a", "b"), crossed("b", "a")), "hang", []),
    "recv against recv proves nothing": (view(6, rank(communicating=True), rank(communicating=True)), ALIVE, []),
    # Stalls.
    "an idle rank, before stall": (view(119, waits(), absent()), ALIVE, []),
    "an idle rank": (view(121, waits(), absent()), "hang", [1]),
    "an idle rank, with spinning waiters": (view(121, waits(**WORKS), absent()), "hang", [1]),
    "an idle rank that is ahead": (view(121, waits(), absent(beats=6, step=6)), "hang", [1]),
    "a working rank": (view(1799, waits(), absent(**WORKS)), ALIVE, []),
    "a working rank, after busy": (view(1801, waits(), absent(**WORKS)), "hang", [1]),
    "a rank that worked, and then was idle": (view(500, waits(), absent(work_age_s=121)), "hang", [1]),
    "two idle ranks": (view(121, waits(), absent(), absent()), "hang", []),
    "a stopped rank whose last snapshot waits": (view(121, waits(), waits(**STOPPED)), "hang", [1]),
    "a rank that holds the GIL": (view(121, waits(), waits(responsive=False)), "hang", [1]),
    "all wait in one collective": (view(121, waits(**WORKS), waits(**WORKS)), "hang", []),
    "all wait, and data flows": (view(121, waits(traffic_age_s=0), waits()), ALIVE, []),
    "a chain of waits": (chain(121), "hang", [3]),
    "a chain of waits on a working rank": (chain(121, **WORKS), ALIVE, []),
    "work that nobody waits for": (
        view(121, rank(pending(members=(0, 1))), rank(group(9, members=(0, 1))), rank(**WORKS)),
        "hang",
        [1],
    ),
    "a pipeline stage": (view(121, rank(communicating=True), rank(), rank(communicating=True)), "hang", [1]),
    "the odd stack out": (view(121, rank(), rank(stack=ELSEWHERE), rank()), "hang", [1]),
    "pollers on different lines": (with_stacks(POLL_CHECKS, POLL_SLEEPS, POLL_SLEEPS, LOADS), "hang", [3]),
    "no two pollers on one line": (with_stacks(POLL_CHECKS, LOADS, POLL_LOOPS, POLL_SLEEPS), "hang", [1]),
    "pollers, and a rank hung in their caller": (with_stacks(HERE, POLL_CHECKS, POLL_SLEEPS), "hang", [0]),
    "pollers, and the same wait called elsewhere": (
        with_stacks(POLL_CHECKS, POLL_SLEEPS, POLLS_ELSEWHERE),
        "hang",
        [2],
    ),
    "pollers, and two ranks elsewhere": (with_stacks(POLL_CHECKS, POLL_SLEEPS, POLL_SLEEPS, LOADS, LOADS), "hang", []),
    "pollers only": (with_stacks(POLL_CHECKS, POLL_SLEEPS, POLL_LOOPS), "hang", []),
    "one rank in JAX, and one outside": (view(121, in_jax(HERE), rank(stack=LOADS)), "hang", [1]),
    "ranks in JAX's own code too": (view(121, in_jax(FETCHES), in_jax(HERE), rank(stack=LOADS)), "hang", [2]),
    "two calls that may be JAX's": (view(121, in_jax(POLL_LOOPS), in_jax(HERE), rank(stack=LOADS)), "hang", []),
    "a rank outside JAX that joins a thread": (view(121, in_jax(HERE), rank(stack=JOINS)), "hang", []),
    "JAX holds a rank that exits": (view(121, in_jax(HERE), rank(**LEAVING)), "left_early", [1]),
    "a rank outside JAX outlasts one that exits": (view(121, rank(), in_jax(FETCHES) | LEAVING), "hang", [0]),
    "every rank may be in JAX": (view(121, in_jax(HERE), in_jax(LOADS)), "hang", []),
    "one poller and one other rank": (with_stacks(POLL_SLEEPS, LOADS), "hang", []),
    "the rank with fewer beats": (view(121, rank(), rank(beats=4)), "hang", [1]),
    "nothing to tell ranks apart": (view(121, rank(), rank()), "hang", []),
    "stall is off": (view(1799, waits(), absent(), limits=Limits(stall=math.inf)), ALIVE, []),
    # Waits for something outside the job.
    "a rank that waits for a reply": (view(599, waits(), absent(**OUTSIDE)), ALIVE, []),
    "the same, after external": (view(601, waits(), absent(**OUTSIDE)), "hang", [1]),
    "external follows stall": (view(999, waits(), absent(**OUTSIDE), limits=Limits(stall=200)), ALIVE, []),
    "with stall off, external is busy": (view(1801, absent(**OUTSIDE), limits=Limits(stall=math.inf)), "hang", [0]),
    "external is set": (view(201, waits(), absent(**OUTSIDE), limits=Limits(external=200)), "hang", [1]),
    "external is off": (view(9999, waits(), absent(**OUTSIDE), limits=Limits(external=math.inf)), ALIVE, []),
    "a group's own timeout is longer": (view(7199, with_timeout(7200), absent(**OUTSIDE)), ALIVE, []),
    "the same, after that timeout": (view(7201, with_timeout(7200), absent(**OUTSIDE)), "hang", [1]),
    "a group's own timeout is shorter": (view(599, with_timeout(60), absent(**OUTSIDE)), ALIVE, []),
    "a group's own timeout, and an idle rank": (view(121, with_timeout(7200), absent()), "hang", [1]),
    "the reply came a while ago": (view(400, waits(), absent(outside_age_s=119)), ALIVE, []),
    "the reply came, and it has idled since": (view(400, waits(), absent(outside_age_s=121)), "hang", [1]),
    "a reply before its last step": (view(121, waits(), absent(outside_age_s=125)), "hang", [1]),
    "work between waits for replies": (view(1799, waits(), absent(work_age_s=500, **OUTSIDE)), ALIVE, []),
    "the same, after busy has passed": (view(1801, waits(), absent(work_age_s=500, **OUTSIDE)), "hang", [1]),
    "a waiter's own connection": (view(121, waits(**OUTSIDE), absent()), "hang", [1]),
    "an upload after training": (view(599, dead(0, True), rank(done=True, **OUTSIDE)), ALIVE, []),
    "the same, once external has passed": (view(601, dead(0, True), rank(done=True, **OUTSIDE)), "teardown", [1]),
    # The end of training.
    "all have destroyed their groups": (view(299, rank(**DESTROYED), rank(**DESTROYED)), ALIVE, []),
    "one has, and the other has left": (view(299, rank(**DESTROYED), dead(0, True)), ALIVE, []),
    "the same, after teardown": (view(301, rank(**DESTROYED), dead(0, True)), "teardown", [0]),
    "the same, where stall was raised": (view(899, rank(**DESTROYED), limits=Limits(stall=900)), ALIVE, []),
    "one has, and the other waits for it": (view(121, waits(), absent(**DESTROYED)), "hang", [1]),
    "one has, and the other has failed": (view(6, rank(**DESTROYED), dead(1, True)), "crash", [1]),
    "a segfault once all have": (view(60, rank(**DESTROYED, **WORKS), dead(-11, **DESTROYED)), ALIVE, []),
    # Pools and parents.
    "a pool's worker between tasks": (view(9999, rank(between_tasks=True, done=True)), ALIVE, []),
    "a worker between tasks that another waits for": (view(121, waits(), absent(between_tasks=True)), "hang", [1]),
    "a worker between tasks beside a hung one": (view(121, rank(between_tasks=True), rank()), "hang", [1]),
    "it may have a task, in a pool that has just gone idle": (view(9999, rank(**NO_TASK, pool_idle_s=1799)), ALIVE, []),
    "the same, after busy of that": (view(9999, rank(**NO_TASK, pool_idle_s=1801)), "hang", [0]),
    "the same, but it works": (view(9999, rank(**NO_TASK, **WORKS, pool_idle_s=1801)), ALIVE, []),
    "a parent of other ranks": (view(9999, rank(is_parent=True)), ALIVE, []),
    "a parent that its own job waits for": (view(1799, waits(), absent(is_parent=True)), ALIVE, []),
    "the same, until busy": (view(1801, waits(), absent(is_parent=True)), "hang", [1]),
    # Phases and holds.
    "inside a phase's budget": (view(599, waits(), absent(phase=Phase("p", 600))), ALIVE, []),
    "past a phase's budget, working": (view(11, waits(), absent(phase=Phase("p", 10), **WORKS)), "hang", [1]),
    "a phase with the default budget": (view(1799, waits(), absent(phase=Phase("p"))), ALIVE, []),
    "a phase longer than busy": (view(3000, waits(), absent(phase=Phase("p", 3600))), ALIVE, []),
    "another thread's longer phase": (view(3000, waits(), absent(phase=Phase("p", at_least_s=3600))), ALIVE, []),
    "the same, past its timeout": (view(3601, waits(), absent(phase=Phase("p", at_least_s=3600))), "hang", [1]),
    "a waiter's own phase": (view(599, waits(phase=Phase("p", 600)), absent()), ALIVE, []),
    "a debugger": (view(9999, waits(), absent(debugger=True)), ALIVE, []),
    "a debugger that nobody can reach": (view(1799, waits(), absent(**UNATTENDED)), ALIVE, []),
    "the same, when busy is over": (view(1801, waits(), absent(**UNATTENDED)), "hang", [1]),
    "the same, in a longer phase": (view(1801, waits(), absent(phase=Phase("p", 3600), **UNATTENDED)), ALIVE, []),
    "the same, beside one with a user": (view(9999, absent(debugger=True), absent(**UNATTENDED)), ALIVE, []),
    "all are stopped": (view(9999, rank(**STOPPED), rank(**STOPPED)), ALIVE, []),
    "a pause holds a hang": (view(9999, waits(), absent(), paused_s=1), ALIVE, []),
    "a pause holds a crash": (view(0, runs(), dead(-9), paused_s=1), ALIVE, []),
    "a pause does not hold abort": (view(0, runs(), rank(abort=Abort("x")), paused_s=1), "abort", [1]),
    # Unwatched ranks, start-up and teardown.
    "an unwatched rank, after stall": (view(1799, waits(), None), ALIVE, []),
    "an unwatched rank, after busy": (view(1801, waits(), None), "hang", []),
    "start-up is not a stall": (view(1799, rank(**STARTING), None), ALIVE, []),
    "ranks that never start": (view(1801, rank(**STARTING), None, None), "startup", [1, 2]),
    "a rank idle before the first beat": (view(1801, waits(**STARTING), absent(**STARTING)), "startup", [1]),
    "work before the first beat": (view(99, rank(**STARTING, **WORKS), None, limits=Limits(startup=9)), ALIVE, []),
    "teardown is not a stall": (view(299, dead(0, True), rank(done=True)), ALIVE, []),
    "a blocked exit handler": (view(301, dead(0, True), rank(shutting_down=True)), "teardown", [1]),
    "done, while another still writes": (view(301, rank(**WORKS), rank(done=True)), ALIVE, []),
    # Silent nodes.
    "a silent node, before node_lost": (alone(29, silent(29.2)), ALIVE, []),
    "a silent node": (alone(31, silent(31.2)), "node_lost", [1]),
    "a silent node that is only suspected": (alone(31, silent(31.2, lost=False)), ALIVE, []),
    "a silent node, after which the job moved": (alone(1799, silent(1802)), ALIVE, []),
    "a silent node, after which one collective was entered": (
        alone(31, silent(40.2), synced_age_s=40),
        "node_lost",
        [1],
    ),
    "a silent node, and a slow step that was finished": (alone(31, silent(36), step_s=5), "node_lost", [1]),
    "a node that fell silent while it worked": (alone(1799, silent(1700, Activity.BUSY)), ALIVE, []),
    "the same, after busy": (alone(1801, silent(1700, Activity.BUSY)), "hang", []),
    "a node that fell silent while idle": (alone(121, silent(60, Activity.IDLE)), "hang", []),
    "the same, but the job has moved since": (alone(121, silent(160, Activity.IDLE)), ALIVE, []),
    "a node that fell silent in a phase": (alone(3000, silent(2999, Activity.BUSY, Phase("p", 3600))), ALIVE, []),
    "the same, past its budget": (alone(61, silent(59, Activity.BUSY, Phase("p", 60))), "hang", []),
    "a silent node whose last status came during the pause": (
        alone(99, silent(99), silent(50, Activity.BUSY, number=2)),
        ALIVE,
        [],
    ),
    "a lost node, and one unwatched for long": (alone(31, silent(31), silent(900, number=2)), "node_lost", [1]),
    "a silent node, while a rank here works": (view(99, rank(**WORKS), None, absences=(silent(99),)), ALIVE, []),
    "a silent node, while a rank here waits for a reply": (
        view(99, rank(**OUTSIDE), None, absences=(silent(99),)),
        ALIVE,
        [],
    ),
    "the same, until external": (view(601, rank(**OUTSIDE), None, absences=(silent(601),)), "node_lost", [1]),
    "a silent node, while a rank here is in a phase": (alone(99, silent(99), phase=Phase("p")), ALIVE, []),
    "a signalled node lost in a save": (alone(31, signalled(31), phase=Phase("save")), "node_lost", [1]),
    "the same, before node_lost": (alone(99, signalled(29), phase=Phase("save")), ALIVE, []),
    "the same, only suspected": (alone(31, signalled(31, lost=False), phase=Phase("save")), ALIVE, []),
    "the same, while data flows": (alone(31, signalled(31), phase=Phase("save"), traffic_age_s=1), ALIVE, []),
    "the same, while a rank here still saves": (
        view(99, rank(phase=Phase("save")), None, absences=(signalled(99),)),
        ALIVE,
        [],
    ),
    "the same, while a rank here waits to stop": (
        view(31, rank(phase=Phase(WAIT_PHASE)), None, absences=(signalled(31),)),
        "node_lost",
        [1],
    ),
    "a connection that broke as a node vanished": (
        alone(1, silent(1.1, lost=False), error=LOST_PEER),
        "node_lost",
        [1],
    ),
    "a launcher that ended its rank as a node vanished": (alone(3, silent(3.2), **dead(-15)), "node_lost", [1]),
    "a rank that finished as a node vanished": (alone(3, silent(3.2), **dead(0, True)), ALIVE, []),
    "a rank that was ended long after a node fell silent": (alone(3, silent(99), **dead(-15)), ALIVE, []),
    "a silent node, and two slow steps since": (alone(31, silent(45), step_s=10, earlier_beat_age_s=41), ALIVE, []),
    "the only rank that beats is unwatched": (
        view(9999, rank(**STARTING, no_progress_signal=True), None, has_advanced=True),
        ALIVE,
        [],
    ),
    "the same, and collectives have stopped": (view(1801, waits(**STARTING), None, has_advanced=True), "hang", []),
    "one is stopped and the other was terminated": (view(6, rank(**STOPPED), dead(-15)), "crash", [1]),
    "one waits for a terminated rank while another saves": (
        view(29, rank(phase=Phase("save", 30)), rank(pending(members=(1, 2))), dead(-15)),
        ALIVE,
        [],
    ),
    "one tears down while another has begun the next run": (
        view(299, rank(done=True, from_earlier_attempt=True), rank(**STARTING)),
        ALIVE,
        [],
    ),
    # Some ranks keep running.
    "a laggard, before uneven": (view(999, runs(), rank(behind_s=299)), ALIVE, []),
    "a laggard": (view(999, runs(), rank(behind_s=301)), "desync", [1]),
    "a laggard that waits": (view(999, runs(), waits(behind_s=301)), ALIVE, []),
    "a laggard that never beat": (view(999, runs(), rank(behind_s=301, **STARTING)), ALIVE, []),
    "a laggard that is done": (view(999, runs(), rank(behind_s=301, done=True)), ALIVE, []),
    "a laggard in a phase": (view(999, runs(), rank(behind_s=301, phase=Phase("p"))), ALIVE, []),
    "a laggard past its phase": (view(999, runs(), rank(behind_s=11, phase=Phase("p", 10))), "hang", [1]),
    "skew, with no limit": (view(0, runs(), runs(), rank(), skewed_s=999), ALIVE, []),
    "skew, briefly": (view(0, runs(), runs(), rank(), skewed_s=299, limits=Limits(max_step_skew=9)), ALIVE, []),
    "skew": (view(0, runs(), runs(), rank(), skewed_s=301, limits=Limits(max_step_skew=9)), "desync", [2]),
}


@pytest.mark.parametrize(("seen", "kind", "culprits"), CASES.values(), ids=CASES)
def test_verdict(seen, kind, culprits):
    decision = judge(seen)
    found = decision.verdict
    assert (found and found.kind, [culprit.rank for culprit in found.culprits] if found else []) == (kind, culprits)
    assert decision.summary


@pytest.mark.parametrize("case", [name for name, (_, kind, _) in CASES.items() if kind])
def test_a_verdict_that_waited_names_the_setting_that_would_have_allowed_the_wait(case):
    decision = judge(CASES[case][0])
    if decision.budget is not None:
        setting = "watchdog.phase('p')" if "phase" in decision.budget.name else f"_{decision.budget.name.upper()}"
        assert setting in decision.verdict.advice
    assert "bad" not in decision.verdict.headline, "exception text is private, and a headline is public"


def test_a_job_whose_training_is_over_is_never_retried():
    assert not judge(view(301, rank(**DESTROYED), dead(0, True))).verdict.restart


def test_a_thousand_equal_stacks_are_shown_once_after_the_odd_one():
    seen = view(121, *(absent(stack=ELSEWHERE) if number == 613 else waits() for number in range(1001)))
    assert [culprit.rank for culprit in judge(seen).verdict.culprits] == [613]
    stacks = evidence.gather(seen).stacks
    assert [(shown.ranks, shown.count, shown.stack) for shown in stacks] == [
        ("613", 1, ELSEWHERE),
        ("0-612,614-1000", 1000, HERE),
    ]


def failed(message):
    return rank(error=Error("DistBackendError", message, origin="collective"))


@pytest.mark.parametrize(
    ("seen", "severity"),
    [
        (view(121, waits(), waits()), "critical"),
        (view(1, failed("NCCL error: NET/IB : Got completion from peer 10.0.0.2 with error 12"), waits()), "critical"),
        (alone(31, silent(31.2)), "critical"),
        (view(121, *[rank(pending(operation="broadcast"))] * 2), "info"),
        (view(1, failed("Timed out waiting"), failed("Timed out waiting")), "info"),
        (view(1, failed("NCCL error: Message truncated"), waits()), "info"),
        (view(121, waits(), absent()), "info"),
        (view(0, runs(), dead(-9)), "info"),
        (view(6, waits(), dead(-15)), "silent"),
        (view(6, waits(), dead(130, True)), "silent"),
    ],
)
def test_only_evidence_against_the_infrastructure_is_critical(seen, severity):
    assert judge(seen).verdict.severity(is_warning=False) == severity
