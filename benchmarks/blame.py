"""Finds the ranks that a tool's output blames for a failure."""

import re

_FIRST_CAUSES = (
    r"Root Cause \(first observed failure\):.*?\brank +: (\d+)",  # torchrun
    r"\[RankMonServer[^\]]*:(\d+)\] FT timeout elapsed",  # NVRx's monitors
    r"exited with non-zero exit code: \{(\d+):",  # NVRx's launcher
    r"srun: error: \S+ task (\d+): (?!Terminated)",
    r"meshdog: ending job \S+ rank (\d+) \(",
)


def blamed_ranks(output: str) -> set[int]:
    """Return the rank in the first match of each pattern. Later matches name ranks that failed as a result."""
    return {int(found[1]) for pattern in _FIRST_CAUSES if (found := re.search(pattern, output, re.DOTALL))}
