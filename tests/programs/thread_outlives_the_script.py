"""A thread that trains on after the main script has returned may finish."""

import threading

from _training import LONG_S, train


def work():
    threading.main_thread().join()
    train(LONG_S)
    print("trained")


train()
threading.Thread(target=work).start()
