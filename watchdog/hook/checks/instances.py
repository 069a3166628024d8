"""Finds objects of torch's classes that the script has made, and has not passed to meshdog."""

import gc
import sys
from typing import Any

_MANY_FROZEN = 10_000  # Python itself freezes far fewer objects.


def loaded_class(module: str, name: str) -> type | None:
    """Return one of torch's classes, or None if the script has not imported its module."""
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return found if isinstance(found, type) else None


def ddp_class() -> type | None:
    return loaded_class("torch.nn.parallel.distributed", "DistributedDataParallel")


def instances_of(cls: type | None) -> list[Any]:
    """Return the live instances of a class and its subclasses. This reads the whole heap, so call it seldom."""
    if cls is None:
        return []
    classes = [cls]
    for known in classes:
        classes += type.__subclasses__(known)
    return [found for found in gc.get_referrers(*classes) if issubclass(type(found), cls)]


def may_have_a_scaler() -> bool:
    """Return whether the script has an enabled `GradScaler`, or may have one that `gc.freeze()` hides."""
    if (cls := loaded_class("torch.amp.grad_scaler", "GradScaler")) is None:
        return False
    return any(vars(scaler).get("_enabled") for scaler in instances_of(cls)) or gc.get_freeze_count() > _MANY_FROZEN
