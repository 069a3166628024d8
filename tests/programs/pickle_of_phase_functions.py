"""pickle, cloudpickle, dill and deepcopy take a function that is a phase, also while that phase is open."""

import copy
import pickle

import cloudpickle
import dill
from _training import train

import watchdog

saving = watchdog.phase("save", timeout="1m")


@saving
def save(step):
    return f"saved {step}"


train()
with saving:
    for library in (pickle, cloudpickle, dill):
        print(library.loads(library.dumps(save))(library.__name__))
    print(dill.loads(dill.dumps(save, recurse=True))(1), copy.deepcopy(save)(2), copy.deepcopy(saving) is saving)
