"""sys.exit and os._exit stay built-in functions, which do not bind as methods."""

import inspect
import os
import sys

from _training import train

train()


class Trainer:
    stop = sys.exit


print(sys.exit, os._exit, inspect.isbuiltin(sys.exit), inspect.isbuiltin(os._exit))
Trainer().stop(0)
