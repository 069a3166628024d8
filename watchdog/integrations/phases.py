"""Helpers for opening phases from a framework's callbacks, where a `with` block is not possible."""

from typing import Any

import watchdog

Timeout = float | str | None


class Switch:
    """A phase that is entered and left by separate calls. Repeating a call has no effect."""

    def __init__(self, phase: watchdog.phase) -> None:
        self._phase, self._is_on = phase, False

    def on(self) -> None:
        if not self._is_on:
            self._is_on = True
            self._phase.__enter__()

    def off(self) -> None:
        if self._is_on:
            self._is_on = False
            self._phase.__exit__()


class _InPhase:
    """Calls an object's method inside a phase. It is not a closure, because frameworks pickle their trainers."""

    def __init__(self, owner: Any, method: str, phase: watchdog.phase) -> None:
        self._owner, self._method, self._phase = owner, method, phase

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._phase:
            return getattr(type(self._owner), self._method)(self._owner, *args, **kwargs)


def in_phase(owner: Any, method: str, phase: watchdog.phase) -> None:
    """Make one object's method run inside a phase. The object's class is not changed."""
    vars(owner).setdefault(method, _InPhase(owner, method, phase))
