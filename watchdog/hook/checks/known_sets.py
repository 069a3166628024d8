"""Remembers a model's sets of parameters, because finding them takes as long as hashing a small model."""

import weakref
from typing import Any

from watchdog.hook.checks.copies import ParameterSet


class KnownSet:
    """Where a set's parameters are in their model. It keeps none of them alive.

    It refers to their modules, because `swap_tensors` refuses a parameter that has a weak reference.
    """

    def __init__(self, root: Any, found: ParameterSet, check: str) -> None:
        self.check = check
        self._ranks, self._source, self._names = found.ranks, found.source, found.names
        self._process_group = weakref.ref(found.process_group)
        self._places = [_place_of(root, name) for name in found.names]
        self._are_plain = all(own is local for own, local in zip(found.parameters, found.tensors, strict=True))
        self._identity = _identity(found.parameters, found.tensors)

    def read(self) -> ParameterSet | None:
        """Return the set, or None if any of its parameters has been replaced, moved, freed or frozen."""
        try:
            parameters = [module()._parameters[name] for module, name in self._places]
            tensors = parameters if self._are_plain else [parameter._local_tensor for parameter in parameters]
            if _identity(parameters, tensors) != self._identity or (group := self._process_group()) is None:
                return None
        except (AttributeError, KeyError, RuntimeError):
            return None
        return ParameterSet(self._ranks, self._source, group, self._names, parameters, tensors)


def _place_of(root: Any, name: str) -> tuple[Any, str]:
    *path, own_name = name.split(".")
    for key in path:
        root = root._modules[key]
    return weakref.ref(root), own_name


def _identity(parameters: list[Any], tensors: list[Any]) -> tuple[list[int], list[int]]:
    return [id(parameter) for parameter in parameters if parameter.requires_grad], [one.data_ptr() for one in tensors]
