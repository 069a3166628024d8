"""The threading module lists only the program's own threads."""

import threading

from _training import train

train()
stop = threading.Event()
threading.Thread(target=stop.wait).start()
print(threading.active_count(), [thread.name for thread in threading.enumerate()])
stop.set()
