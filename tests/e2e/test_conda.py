"""conda builds Python against an old libc, so it lacks calls that the kernel has."""

import sys

from harness.daemons import start_nodes

LIKE_CONDA = """
import fcntl, os, runpy, signal, sys
for module in (fcntl, os, signal):
    for name in dir(module):
        if any(part in name for part in ("memfd", "MFD_", "SEAL", "pidfd")):
            delattr(module, name)
del sys.argv[0]
if sys.argv[0] == "meshdog":
    runpy.run_module("watchdog.cli", run_name="__main__")
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_python_without_memory_files_or_pidfds_ends_a_hang(plain, ends, folder):
    python = [sys.executable, "-c", LIKE_CONDA]
    nodes = start_nodes(folder, command=[*python, "meshdog"])
    ends(plain, "train(sleep_for_ever)", "hang", [3], nodes=nodes, python=python)
