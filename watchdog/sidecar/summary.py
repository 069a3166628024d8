"""The two or three lines with which `meshdog run` ends."""

import os
import shlex

from watchdog.common.stderr import print_notice
from watchdog.core import fmt
from watchdog.core.runs import wording
from watchdog.core.runs.report import Outcome
from watchdog.daemon.base.tasks import may_fail
from watchdog.daemon.config.paths import default_state_dir, sidecars_folder
from watchdog.daemon.runs.run_log import RunLog


def print_summary(runs: RunLog, state_dir: str) -> None:
    """Print what happened to the job and where its time went. A command that never trained or failed gets nothing."""
    with may_fail("sum up the run"):
        report, others = runs.closing_report() or (None, 0)
        if report is None or not (report.steps or report.outcome == Outcome.FAILED):
            return
        is_default = os.path.dirname(state_dir) == sidecars_folder(default_state_dir())
        command = ["meshdog", "report", report.id, *(() if is_default else ("--state-dir", state_dir))]
        more = f"For more, run: {shlex.join(command)}" if runs.is_saved else f"This could not be saved in {state_dir}."
        first, *rest = wording.closing_lines(report, more)
        print_notice(f"{first} The command also had {fmt.count(others, 'shorter run')}." if others else first)
        for text in rest:
            print_notice(text)
