"""A SystemExit that is caught has its own code and traceback, and does not decide the status."""

import argparse
import sys
import traceback

from _training import train

train()
for code in (None, 0, 2, "text", (1, 2), 2**70):
    try:
        sys.exit(code)
    except SystemExit as request:
        print(repr(request.code), len(traceback.extract_tb(request.__traceback__)))
try:
    argparse.ArgumentParser("train").parse_args(["--unknown"])
except SystemExit:
    train()
raise SystemExit
