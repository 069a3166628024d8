"""The models that a rank watches: those passed to `watch`, and under `meshdog run` every DDP and FSDP2 model."""

import math
import sys
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from watchdog.hook.checks import copies, rank_groups
from watchdog.hook.checks.instances import ddp_class, instances_of
from watchdog.hook.checks.rank_groups import RankGroup
from watchdog.hook.checks.watched_model import WatchedModel

_RECENT_STEPS = 16  # Of any optimizer.


@dataclass
class _Given:
    """How a module was passed to `watch`. The script and a framework's callback may both pass it."""

    calls: int = 0
    group: weakref.ref[Any] | None = None


class Models:
    """Finds the models, and which of them each optimizer trains. It holds only weak references to the script's."""

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells
        self._watches_all = False
        self._given: weakref.WeakKeyDictionary[Any, _Given] = weakref.WeakKeyDictionary()
        # Each DDP wrapper, and whether it is in use: one is not, once its module has been wrapped again.
        self._ddps: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._watched: weakref.WeakKeyDictionary[Any, WatchedModel] = weakref.WeakKeyDictionary()
        self._by_optimizer: weakref.WeakKeyDictionary[Any, list[WatchedModel]] = weakref.WeakKeyDictionary()
        self._list: list[WatchedModel] | None = []  # None after a change.
        self._searched_states: list[weakref.ref[Any]] = []
        self._recently_trained: deque[list[WatchedModel]] = deque(maxlen=_RECENT_STEPS)

    def watch_all(self) -> None:
        self._watches_all, self._list = True, None

    def add(self, module: Any, group: Any) -> None:
        """Add a module that was passed to `watch`. If DDP wraps it, now or later, the wrapper is watched."""
        if module not in self._given:
            if copies.is_ddp(module):
                self.add_ddp(module, module.module)
            elif not (self._watches_all or copies.is_fsdp(module)):
                self._find_ddps()
        given = self._given.setdefault(module, _Given())
        given.calls += 1
        given.group, self._list = given.group if group is None else weakref.ref(group), None

    def remove(self, module: Any) -> None:
        """Undo one call of `add`."""
        if (given := self._given.get(module := uncompiled(module))) is not None:
            given.calls -= 1
            if not given.calls:
                del self._given[module]
            self._list = None

    def add_ddp(self, ddp: Any, module: Any) -> None:
        """Record a DDP wrapper, which may still be under construction, and drop the module's earlier ones.

        Those may have another group, and may live on until the garbage collector runs, which differs between ranks.
        """
        for known in list(self._ddps):
            if uncompiled(known._modules.get("module")) is uncompiled(module):
                self._ddps[known] = False
        self._ddps[ddp], self._list = True, None

    def _find_ddps(self) -> None:
        for ddp in instances_of(ddp_class()):
            if "reducer" in vars(ddp):
                self._ddps.setdefault(ddp, True)

    def all(self) -> list[WatchedModel]:
        if self._list is None:
            self._by_optimizer.clear()
            self._list = []  # If the search fails, it is not tried again at every step.
            self._searched_states = _modules_with_states()
            self._list = self._search()
        return self._list

    def known_to_be_trained_by(self, optimizer: Any) -> list[WatchedModel] | None:
        """Return the models of an optimizer that is about to step, or None if `trained_by` has yet to find them."""
        if self._list is None or (models := self._by_optimizer.get(optimizer)) is None:
            return None
        self._recently_trained.append(models)
        return models

    def trained_by(self, optimizer: Any) -> list[WatchedModel]:
        """Find the models of an optimizer that is about to step."""
        # Nothing reports a call of `fully_shard`, so look for one with each new optimizer.
        if _modules_with_states() != self._searched_states:
            self._list = None
        models = [model for model in self.all() if model.module() is not None]
        self._by_optimizer[optimizer] = []  # If the search fails, it is not tried again at every step.
        self._by_optimizer[optimizer] = models = [model for model in models if model.is_trained_by(optimizer)]
        self._recently_trained.append(models)
        return models

    def _wrappers(self) -> list[Any]:
        """Return every DDP model and outermost FSDP2 module."""
        sharded = [module for reference in _modules_with_states() if copies.is_fsdp(module := reference())]
        inner: set[Any] = set()
        for module in reversed(sharded):  # A module is sharded after its parts, so this lists each part once.
            if module is not None and module not in inner:
                inner.update(part for part in module.modules() if part is not module)
        # A constructor that has failed leaves no reducer.
        ddps = [ddp for ddp, is_in_use in self._ddps.items() if is_in_use and "reducer" in vars(ddp)]
        return [module for module in (*ddps, *sharded) if module not in inner]

    def _search(self) -> list[WatchedModel]:
        wrappers = {wrapper: set(wrapper.modules()) for wrapper in self._wrappers()}
        given = {module: entry.group for module, entry in self._given.items()}
        in_given = {part: place for place, part in enumerate(part for module in given for part in module.modules())}
        is_given = {wrapper: not parts.isdisjoint(in_given) for wrapper, parts in wrappers.items()}
        roots = [wrapper for wrapper in wrappers if self._watches_all or is_given[wrapper]]
        # Alike models are told apart by their order, and that of wrappers found in the heap differs between ranks.
        roots.sort(key=lambda wrapper: min(in_given.get(part, math.inf) for part in wrappers[wrapper]))
        unwrapped = (module for module in given if not any(module in parts for parts in wrappers.values()))
        roots += [module for module in unwrapped if not copies.is_ddp(module)]
        for root in roots:
            model = self._watched[root] = self._watched.get(root) or WatchedModel(root, self._cells)
            model.is_given, model.group = is_given.get(root, True), given.get(root)
            model.skipped = weakref.WeakSet(wrapper for wrapper in wrappers if wrapper is not root)
        return [self._watched[root] for root in roots]

    def data_parallel_groups(self, search_heap: bool) -> list[RankGroup]:
        """Return the groups of ranks that should have different losses, whichever model the losses are of.

        `search_heap` allows the slow search for DDP models that are not yet known.
        """
        if search_heap and not (self._watches_all or self._given or self._wrappers()):
            self._find_ddps()
        shared: list[RankGroup] | None = None
        for module in self._sources_of_loss():
            is_wrapper = copies.is_ddp(module) or copies.is_fsdp(module)
            found = map(rank_groups.of_process_group, copies.data_parallel_groups(module) if is_wrapper else ())
            shared = [group for group in found if group is not None and (shared is None or group in shared)]
        return shared or []

    def _sources_of_loss(self) -> list[Any]:
        """Return the models that the losses may be of. If any are given, or any are seen to train, it is only those."""
        models = [model for model in self.all() if model.is_given or not self._given]
        if self._recently_trained and (self._given or self._watches_all):
            trained = [model for model in models if any(model in step for step in self._recently_trained)]
            models = trained or [model for model in models if model.is_given]
        elif not self._given:
            return self._wrappers()
        modules = {module: model for model in models if (module := model.module()) is not None}
        # What is left of a model around a wrapper gets the same data as the wrapper.
        return [module for module, model in modules.items() if not self._surrounds_a_wrapper(module, model)]

    @staticmethod
    def _surrounds_a_wrapper(module: Any, model: WatchedModel) -> bool:
        is_wrapper = copies.is_ddp(module) or copies.is_fsdp(module)
        return bool(model.skipped) and not is_wrapper and not model.skipped.isdisjoint(module.modules())


def uncompiled(module: Any) -> Any:
    """Return a module without the wrapper that `torch.compile` may have put around it."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def _modules_with_states() -> list[weakref.ref[Any]]:
    """Return the modules that `fully_shard` or one of its relatives has been applied to."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    return [weakref.ref(module) for module in list(states)]
