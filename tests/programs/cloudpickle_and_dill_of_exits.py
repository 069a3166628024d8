"""cloudpickle and dill take a function that has sys.exit and os._exit as its defaults."""

import os
import sys

import cloudpickle
import dill
from _training import train


def on_failure(soft=sys.exit, hard=os._exit):
    return soft is sys.exit, hard is os._exit


train()
for library in (cloudpickle, dill):
    print(library.loads(library.dumps(on_failure))(), library.dumps([sys.exit, os._exit]))
