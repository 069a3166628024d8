"""Joining every other thread returns, and so does waiting for the count of threads to fall to one."""

import threading
import time

from _training import train

train()
for delay_s in (0.05, 0.1):
    threading.Thread(target=time.sleep, args=[delay_s], daemon=True).start()
for thread in set(threading.enumerate()) - {threading.main_thread()}:
    thread.join()
while threading.active_count() > 1:
    time.sleep(0.01)
print("all joined")
