"""The models that a rank watches: those passed to `watch`, and under `meshdog run` every DDP and FSDP2 model."""

import sys
import weakref
from typing import Any

from watchdog.hook.checks import copies, rank_groups
from watchdog.hook.checks.instances import ddp_class, instances_of
from watchdog.hook.checks.rank_groups import RankGroup
from watchdog.hook.checks.watched_model import WatchedModel


class Models:
    """Finds the models, and which of them each optimizer trains. It holds only weak references to the script's."""

    def __init__(self, cells: memoryview) -> None:
        self._cells = cells
        self._watches_all = False
        self._given: weakref.WeakKeyDictionary[Any, weakref.ref[Any] | None] = weakref.WeakKeyDictionary()
        self._ddps: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._watched: weakref.WeakKeyDictionary[Any, WatchedModel] = weakref.WeakKeyDictionary()
        self._by_optimizer: weakref.WeakKeyDictionary[Any, list[WatchedModel]] = weakref.WeakKeyDictionary()
        self._list: list[WatchedModel] | None = []  # None after a change.

    def watch_all(self) -> None:
        self._watches_all = True

    def add(self, module: Any, group: Any) -> None:
        """Add a module that was passed to `watch`. If DDP wraps it, now or later, the wrapper is watched."""
        if module not in self._given:
            if copies.is_ddp(module):
                self._ddps[module] = None
            elif not (self._watches_all or copies.is_fsdp(module)):
                self._find_ddps()
        self._given[module], self._list = None if group is None else weakref.ref(group), None

    def add_ddp(self, ddp: Any) -> None:
        """Record a DDP wrapper that is being constructed."""
        self._ddps[ddp], self._list = None, None

    def _find_ddps(self) -> None:
        self._ddps.update(dict.fromkeys(instances_of(ddp_class())))

    def all(self) -> list[WatchedModel]:
        if self._list is None:
            self._by_optimizer.clear()
            self._list = []  # If the search fails, it is not tried again at every step.
            self._list = self._search()
        return self._list

    def trained_by(self, optimizer: Any) -> list[WatchedModel]:
        if self._list is None or optimizer not in self._by_optimizer:
            known = dict(self._by_optimizer) if self._list is not None else {}
            self._list = None  # Nothing reports a call of `fully_shard`, so look for new models with each optimizer.
            models = self.all()
            self._by_optimizer.update(known | {optimizer: []})
            self._by_optimizer[optimizer] = [model for model in models if model.is_trained_by(optimizer)]
        return self._by_optimizer[optimizer]

    def _wrappers(self) -> dict[Any, set[Any]]:
        """Return every DDP model and outermost FSDP2 module, each with the set of its modules."""
        states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
        sharded = [module for module in list(states) if copies.is_fsdp(module)]
        inner = {part for module in sharded for part in module.modules() if part is not module}
        ddps = [ddp for ddp in self._ddps if "reducer" in vars(ddp)]  # Its constructor may have failed.
        return {module: set(module.modules()) for module in (*ddps, *sharded) if module not in inner}

    def _search(self) -> list[WatchedModel]:
        wrappers, given = self._wrappers(), dict(self._given)
        in_given = {part for module in given for part in module.modules()}
        is_given = {wrapper: not parts.isdisjoint(in_given) for wrapper, parts in wrappers.items()}
        roots = [wrapper for wrapper in wrappers if self._watches_all or is_given[wrapper]]
        roots += [module for module in given if not any(module in parts for parts in wrappers.values())]
        for root in roots:
            model = self._watched[root] = self._watched.get(root) or WatchedModel(root, self._cells)
            model.is_given, model.group = is_given.get(root, True), given.get(root)
            model.skipped = weakref.WeakSet(wrapper for wrapper in wrappers if wrapper is not root)
        return [self._watched[root] for root in roots]

    def data_parallel_groups(self, search_heap: bool) -> list[RankGroup]:
        """Return the groups of ranks that should have different losses, according to one DDP or FSDP2 model.

        A watched model is preferred. `search_heap` allows the slow search for DDP models that are not yet known.
        """
        wrappers = self._wrappers()
        if not wrappers and search_heap:
            self._find_ddps()
            wrappers = self._wrappers()
        watched = {model.module() for model in self.all()}
        wrapper = min(wrappers, key=lambda module: module not in watched, default=None)
        found = map(rank_groups.of_process_group, copies.data_parallel_groups(wrapper)) if wrapper is not None else ()
        return [group for group in found if group is not None]
