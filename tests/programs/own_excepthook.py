"""The program's own sys.excepthook gets the exception, with no frame added."""

import sys
import traceback

from _training import train


def report(kind, error, trace):
    print(kind.__name__, error.__cause__, [frame.name for frame in traceback.extract_tb(trace)])


sys.excepthook = report
train()
raise RuntimeError("step failed") from OSError("disk")
