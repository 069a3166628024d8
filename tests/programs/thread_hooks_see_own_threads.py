"""The functions given to threading.settrace and threading.setprofile run only in the program's threads."""

import threading

from _training import train

traced = set()
threading.settrace(lambda *event: traced.add(threading.get_ident()))
threading.setprofile(lambda *event: traced.add(threading.get_ident()))
train()
worker = threading.Thread(target=lambda: None)
worker.start()
worker.join()
print(traced == {worker.ident})
