"""joblib sends its workers a function that is a phase and holds sys.exit, and hashes that as before."""

import sys

import joblib
from _training import train

import watchdog


@watchdog.phase("score")
def score(number, on_failure=sys.exit):
    return number**2, on_failure is sys.exit


settings = {"on_failure": sys.exit}
train()
print(joblib.hash(settings), joblib.Parallel(2)(joblib.delayed(score)(number) for number in range(3)))
