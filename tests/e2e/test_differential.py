"""Each program in tests/programs does the same with meshdog as without: same output, exit status and files.

To add a program, put a file there whose output is the same on every run. List it below only if it needs options.
"""

import dataclasses
import sys
from pathlib import Path

import pytest
from harness.comparisons import Run, Way, finish_all

PROGRAMS = Path(__file__).parent.parent / "programs"
TIMEOUTS = {"stall": 3, "deadlock": 2, "teardown": 4, "busy": 8, "grace": 2}
# For a program that pauses until the timeouts have passed. Shorter ones keep it quick.
BRIEF = {"stall": 1.5, "teardown": 1.5}
# The same, with time to start other processes.
POOL = {"stall": 2.5, "teardown": 2.5, "busy": 30}
# For a program that takes long to import, or to hand its work out, on a busy machine.
GENEROUS = {"stall": 30, "teardown": 30, "busy": 120}


@dataclasses.dataclass(frozen=True)
class Options:
    status: int = 0  # Any status but 0 means that the program fails by itself, so a `crash` verdict is right.
    timeouts: dict = dataclasses.field(default_factory=dict)
    also_with_no_daemon: bool = False
    watched: bool = True  # False where the hook may be unable to start.
    asks_for_stacks: bool = False  # Request stacks repeatedly while it runs, as `meshdog stacks` does.
    children_crash: bool = False  # Each gets a `crash` verdict that is only observed.
    shell_setup: str = ":"
    python_flags: tuple = ()


NO_DAEMON = Options(also_with_no_daemon=True)
OPTIONS = {
    "beat_near_the_recursion_limit": Options(watched=False, also_with_no_daemon=True),
    "builtins_keep_their_identity": NO_DAEMON,
    "caught_exception_is_freed": Options(asks_for_stacks=True),
    "closerange_then_files_and_sockets": NO_DAEMON,
    "descriptors_from_the_shell": Options(shell_setup="exec 7>from-the-shell"),
    "descriptors_run_out": NO_DAEMON,
    "dup2_over_every_descriptor": NO_DAEMON,
    "exec_of_another_program": Options(timeouts=BRIEF),
    "exit_at_once": Options(status=7),
    "exit_with_a_message": Options(status=1),
    "few_descriptors_at_the_first_beat": Options(watched=False, also_with_no_daemon=True),
    "finalisers_after_exception": Options(status=1, also_with_no_daemon=True),
    "first_beat_in_an_exit_handler": Options(watched=False, also_with_no_daemon=True),
    "fork_pool_after_a_baseline": Options(timeouts=BRIEF),
    "forked_children_fail": Options(children_crash=True),
    "forkserver_pool_after_done": Options(timeouts=POOL),
    "gc_is_run_by_hand": NO_DAEMON,
    "gc_is_switched_in_a_loop": Options(asks_for_stacks=True),
    "gevent_after_the_first_beat": Options(timeouts=GENEROUS, also_with_no_daemon=True),
    "gevent_before_the_first_beat": NO_DAEMON,
    "goes_into_the_background": Options(timeouts=BRIEF),
    "ignored_signals_are_inherited": Options(shell_setup="trap '' HUP INT USR1"),
    "input_on_a_terminal": Options(timeouts=BRIEF),
    "joblib_sends_functions": Options(timeouts=GENEROUS),
    "joblib_with_uneven_trials": Options(timeouts=POOL),
    "late_signal_handlers_stay_quiet": Options(timeouts=GENEROUS, asks_for_stacks=True),
    "locale_is_not_set": Options(shell_setup="unset LANG LC_ALL LC_CTYPE"),
    "low_descriptor_limit": NO_DAEMON,
    "mocked_clocks_after_the_first_beat": NO_DAEMON,
    "mocked_clocks_at_the_first_beat": NO_DAEMON,
    "mocked_io_after_the_first_beat": Options(asks_for_stacks=True, also_with_no_daemon=True),
    "mocked_io_at_the_first_beat": NO_DAEMON,
    "next_descriptor_numbers": NO_DAEMON,
    "objects_are_freed_at_once": Options(asks_for_stacks=True),
    "own_excepthook": Options(status=1),
    "parent_runs_trials_as_commands": Options(timeouts=POOL | {"busy": 4}),
    "parent_spawns_ranks": Options(timeouts=POOL),
    "pdb_on_a_terminal": Options(timeouts=BRIEF),
    "phase_on_a_generator": Options(timeouts=BRIEF),
    "phase_on_async_functions": Options(timeouts=BRIEF),
    "phase_on_context_managers": Options(timeouts=BRIEF),
    "phase_without_brackets": Options(timeouts=BRIEF),
    "pools_with_trials_that_say_done": Options(timeouts=POOL),
    "pools_with_uneven_trials": Options(timeouts=POOL),
    "random_numbers_repeat": NO_DAEMON,
    "rank_catches_an_exit": Options(timeouts=BRIEF),
    "sigterm_ends_the_program": Options(status=143),
    "sigwait_gets_blocked_signals": NO_DAEMON,
    "spawn_pool_after_a_baseline": Options(timeouts=POOL),
    "stderr_is_closed": Options(shell_setup="exec 2>&-", also_with_no_daemon=True),
    "stdin_is_closed": Options(shell_setup="exec <&-", also_with_no_daemon=True),
    "stream_objects_are_replaced": NO_DAEMON,
    "thread_cannot_start": Options(timeouts=BRIEF | {"startup": 1.5}, watched=False, also_with_no_daemon=True),
    "thread_outlives_the_script": Options(timeouts=BRIEF),
    "threads_are_listed": NO_DAEMON,
    "torch_probes_and_starts_ranks": Options(timeouts=GENEROUS | {"stall": 3}),
    "torch_saves_and_pickles": Options(timeouts=GENEROUS),
    "torch_with_a_group_and_a_loader": Options(timeouts=GENEROUS),
    "unclosed_files_after_exception": Options(status=1, also_with_no_daemon=True),
    "unclosed_files_after_interrupt": Options(status=130, also_with_no_daemon=True),
    "warnings_are_errors": Options(python_flags=("-X", "dev", "-W", "error"), also_with_no_daemon=True),
}


def start(folder, node, name, options):
    ways = [Way.DISABLED, Way.RUN]
    if not name.startswith("torch_"):  # These never import `watchdog`, so only `meshdog run` watches them.
        ways.append(Way.DAEMON)
    if options.also_with_no_daemon:
        ways.append(Way.NO_DAEMON)
    command = [sys.executable, *options.python_flags, PROGRAMS / f"{name}.py"]
    env = {f"MESHDOG_TIMEOUT_{key.upper()}": value for key, value in (TIMEOUTS | options.timeouts).items()}
    env["PYTHONUNBUFFERED"] = ""  # Keep output buffered, so that a lost buffer shows as a difference.
    extras = {key: getattr(options, key) for key in ("watched", "shell_setup", "asks_for_stacks")}
    return [Run(folder, way, node, command, env, **extras) for way in ways]


@pytest.mark.parametrize("name", sorted({path.stem for path in PROGRAMS.glob("[!_]*.py")} | OPTIONS.keys()))
def test_a_program_does_the_same_with_meshdog_as_without(folder, nodes, name):
    options = OPTIONS.get(name, Options())
    runs = start(folder, nodes[0], name, options)
    outcomes = finish_all(runs, timeout_s=150 if name.startswith(("torch_", "joblib_")) else 45)

    expected = outcomes[Way.DISABLED]
    assert expected.status == options.status, f"it fails even with meshdog disabled: {expected}"
    assert expected.stdout or expected.stderr or expected.files, "it leaves nothing to compare"
    problems = [f"{run.way.value}: {problem}" for run in runs[1:] for problem in compare(run, outcomes, options)]
    assert not problems, "\n".join(problems)


def compare(run, outcomes, options):
    """Yield each way in which this run differs from the one with meshdog disabled."""
    expected, verdicts = outcomes[Way.DISABLED], run.verdicts()
    if options.status == 143:  # SIGTERM is recorded, which must leave the status as it is.
        verdicts = [found for found in verdicts if (found["kind"], found["action"]) != ("preempted", "observed")]
    if options.status and verdicts and run.way is Way.RUN:
        expected = dataclasses.replace(expected, status=75)  # This is how `meshdog run` reports a crash.
    for field, value in dataclasses.asdict(outcomes[run.way]).items():
        if value != getattr(expected, field):
            yield f"{field} is {value!r}, not {getattr(expected, field)!r}"
    for verdict in verdicts:
        is_a_childs = options.children_crash and verdict["action"] == "observed"
        if not (verdict["kind"] == "crash" and (options.status or is_a_childs)):
            yield f"a verdict of {verdict['kind']} ({verdict['action']}): {verdict['summary']}"
    if run.must_be_watched and not run.was_watched:
        yield f"it was never watched: {run.stderr!r}"
