"""pickle takes sys.exit and os._exit, whether they were looked up before the first beat or after it."""

import os
import pickle
import sys

from _training import train

early = [sys.exit, os._exit]
train()
for function in (*early, sys.exit, os._exit):
    print(pickle.dumps(function), pickle.loads(pickle.dumps(function)) is function)
