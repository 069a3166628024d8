"""Runs other projects' test suites with meshdog and without, and prints the tests whose outcome differs.

A suite is a module of CPython's own tests, such as `test_signal`, or of joblib's, such as `joblib.test.test_memory`.
It runs three times at once: with meshdog disabled, beside a daemon, and under `meshdog run`. The process that runs the
tests beats as it starts. The exit status is 1 if anything differs.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from harness.comparisons import Outcome, Run, Way, finish_all  # noqa: E402
from harness.daemons import Daemon  # noqa: E402
from harness.processes import ending_what_is_started  # noqa: E402

# None of these reaches beyond loopback. CPython's skip the tests that would, unless they are given `-u network`.
GROUPS = {
    "cpython": [
        *("test_threading", "test_thread", "test_threading_local", "test_signal", "test_subprocess", "test_pickle"),
        *("test_gc", "test_os", "test_sys", "test_atexit", "test_fork1", "test_wait4", "test_resource", "test_fcntl"),
        *("test_sys_settrace", "test_sys_setprofile", "test_random", "test_finalization", "test_exceptions"),
    ],
    "joblib": [f"joblib.test.test_{name}" for name in ("parallel", "hashing", "memory", "cloudpickle_wrapper")],
}
REPORT = "report.xml"
BEAT_AND_RUN = """
import os, runpy, sys, time, watchdog
watchdog.beat(0)
while not os.path.exists(os.environ["TEST_SEEN"]):
    time.sleep(0.05)
sys.argv.pop(0)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


def command_for(python: str, suite: str) -> list[str]:
    if suite.startswith("joblib."):
        runner = ["pytest", "-q", "-p", "no:cacheprovider", f"--junit-xml={REPORT}", "--pyargs", suite]
    else:
        runner = ["test", "--junit-xml", REPORT, suite]
    return [python, "-c", BEAT_AND_RUN, *runner]


def results_of(outcome: Outcome) -> dict[str, str]:
    """Return each test's outcome, by its name. It is empty if the suite did not get as far as its report."""
    results = {}
    for case in ElementTree.fromstring(outcome.files.get(REPORT, b"<none/>")).iter("testcase"):
        name = ".".join(filter(None, (case.get("classname"), case.get("name"))))
        results[name] = next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed")
    return results


def differences(run: Run, outcome: Outcome, control: Outcome) -> Iterator[str]:
    expected, found = results_of(control), results_of(outcome)
    if not found:
        yield f"it wrote no report, and its output ends with:\n{(outcome.stdout + run.stderr)[-2000:]}"
    else:
        for name in sorted(expected.keys() | found.keys()):
            if found.get(name) != expected.get(name):
                yield f"{name}: {found.get(name, 'not run')}, but {expected.get(name, 'not run')} without meshdog"
    if outcome.status != control.status:
        yield f"its exit status is {outcome.status}, but {control.status} without meshdog"
    for verdict in run.verdicts():
        if not (control.status and verdict["kind"] == "crash"):  # A suite in which any test fails exits with an error.
            yield f"a verdict of {verdict['kind']}: {verdict['summary']}"
    if not run.was_watched:
        yield "it was never watched"


def compare(folder: Path, node: Daemon, python: str, suite: str, timeout_s: float) -> bool:
    """Print how the suite did, and return whether meshdog changed nothing."""
    began, ways = time.monotonic(), (Way.DISABLED, Way.DAEMON, Way.RUN)
    # In observe mode, a failing suite keeps its own exit status, and a wrong verdict is still recorded.
    env = {"PYTHONPATH": ROOT, "MESHDOG_MODE": "observe"}
    with ending_what_is_started():
        runs = [Run(folder / suite, way, node, command_for(python, suite), env) for way in ways]
        outcomes = finish_all(runs, timeout_s)
    control = outcomes[Way.DISABLED]
    results = list(results_of(control).values())
    print(
        f"{suite}: {results.count('passed')} of {len(results)} pass without meshdog ({time.monotonic() - began:.0f} s)"
    )
    if "passed" not in results:
        print(f"  there is nothing to compare; its output ends with:\n{(control.stdout + control.stderr)[-2000:]}")
        return False
    lines = [f"  {run.way.value}: {line}" for run in runs[1:] for line in differences(run, outcomes[run.way], control)]
    print("\n".join(lines) or "  no difference", flush=True)
    return not lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(GROUPS), help="suites, or the groups `cpython` and `joblib`")
    parser.add_argument("--python", default=sys.executable, help="it needs its `test` package, or joblib and pytest")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each suite")
    options = parser.parse_args()
    suites = [suite for name in options.suites for suite in GROUPS.get(name, [name])]
    python = os.path.abspath(options.python) if os.sep in options.python else options.python
    with tempfile.TemporaryDirectory(prefix="md-") as folder, ending_what_is_started():
        node = Daemon(Path(folder), "node0").ready()
        alike = [compare(Path(folder), node, python, suite, options.timeout) for suite in suites]
    print(f"{sum(alike)} of {len(alike)} suites do the same with meshdog")
    sys.exit(not all(alike))


if __name__ == "__main__":
    main()
