"""gevent may patch the standard library after the first beat."""

import gevent
from _training import train
from gevent import monkey

train()
monkey.patch_all()
greenlets = gevent.joinall([gevent.spawn(train) for _ in range(3)], raise_error=True)
print(len(greenlets), gevent.wait(timeout=5))
