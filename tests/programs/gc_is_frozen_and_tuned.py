"""The collector's thresholds and flags stay, and only the program freezes or unfreezes objects."""

import gc

from _training import train

gc.set_threshold(50, 3, 3)
frozen = gc.get_freeze_count()
train()
print(gc.get_freeze_count() == frozen, gc.get_threshold(), gc.get_debug(), gc.isenabled())
gc.freeze()
train()
print(gc.get_freeze_count() > frozen)
