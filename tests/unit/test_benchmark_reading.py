"""How the benchmark against other tools parses their output and summarises its runs."""

import runpy
from pathlib import Path

import pytest

from watchdog.core.states import Action
from watchdog.core.verdicts import Finding, Kind
from watchdog.daemon.incidents.incident_files import incident_of
from watchdog.daemon.ranks.stderr_writer import format_incident

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
blamed_ranks = runpy.run_path(str(BENCHMARKS / "blame.py"))["blamed_ranks"]
duration = runpy.run_path(str(BENCHMARKS / "peer_report.py"))["duration"]

TORCHRUN = """
Failures:
[1]:
  rank      : 2 (local_rank: 0)
------------------------------------------------------------
Root Cause (first observed failure):
[0]:
  host      : node1
  rank      : 3 (local_rank: 1)
"""
NVRX_MONITORS = """
[WARNING] [RankMonServer2772@node1:2] FT timeout elapsed.
[WARNING] [RankMonServer2776@node1:3] FT timeout elapsed.
"""
NVRX_LAUNCHER = "[ERROR] Some rank(s) exited with non-zero exit code: {3: ProcessFailure(local_rank=1, pid=9366"
SRUN = "srun: error: n1: task 3: Killed\nsrun: error: n0: task 0: Exited with exit code 1\n"


def meshdog_says(headline):
    return format_incident("ending job demo", incident_of("id", Finding(Kind.HANG, headline), Action.KILLED, "n", 0))


@pytest.mark.parametrize(
    ("output", "ranks"),
    [
        (TORCHRUN, {3}),
        (NVRX_MONITORS, {2}),
        (NVRX_MONITORS + NVRX_LAUNCHER, {2, 3}),
        (SRUN, {3}),
        (meshdog_says("rank 3 (node1, pid 7) hung"), {3}),
        (meshdog_says("no progress; rank 3 (node1) is a suspect"), set()),
        ("[rank3]: RuntimeError: Connection closed by peer", set()),
    ],
    ids=["torchrun", "a victim first", "two statements", "srun", "meshdog", "only a suspect", "a mere mention"],
)
def test_only_a_first_cause_counts_as_blame(output, ranks):
    assert blamed_ranks(output) == ranks


@pytest.mark.parametrize(
    ("times", "text"),
    [
        ([0.3, 0.1, 0.2], "0.20 s (0.10-0.30)"),
        ([None], "over 45 s"),
        ([1.0, None, 2.0], "2.00 s (1.00 to over 45)"),
        ([1.0, None, None], "over 45 s (1.00 to over 45)"),
    ],
)
def test_a_run_that_was_cut_off_counts_as_the_longest(times, text):
    assert duration(times, 45) == text
