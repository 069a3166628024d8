"""With the collector off, no collection runs, and beating leaves no garbage that only a collection would free."""

import gc

from _training import train

gc.disable()
collections = []
gc.callbacks.append(lambda stage, details: collections.append(stage))
train()
print(collections, len(gc.callbacks), gc.isenabled())
gc.collect()
train(0.5)
print(gc.collect(), collections)
