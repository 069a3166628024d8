"""Start watching once torch is imported, and run the site's own `sitecustomize`.

Any Python from 3.8 on that the command of `meshdog run` starts runs this, perhaps one without meshdog installed.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def _is_the_users(spec: importlib.machinery.ModuleSpec) -> bool:
    """Neither meshdog nor PyPI's file-watching library, so importing it could do anything."""
    marks = (
        os.path.join(each, mark) for each in spec.submodule_search_locations or () for mark in ("hook", "observers")
    )
    return spec.origin is not None and not any(map(os.path.isdir, marks))


def _watch(torch: object) -> None:
    try:
        if (found := importlib.util.find_spec("watchdog")) is None:
            spec = importlib.util.spec_from_file_location(
                "watchdog", os.path.join(_PACKAGE, "api.py"), submodule_search_locations=[_PACKAGE]
            )
            assert spec is not None and spec.loader is not None
            sys.modules["watchdog"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["watchdog"])
        elif _is_the_users(found):
            raise ImportError(f"{found.origin} hides meshdog's module; rename it")
        folders = importlib.import_module("watchdog").__path__
        if _PACKAGE not in folders:  # PyPI's file-watching library, in an environment without us.
            folders.append(_PACKAGE)
        importlib.import_module("watchdog.hook.automatic").Automatic(torch).install()
    except Exception as error:
        print(f"meshdog: pid {os.getpid()} is not watched by itself: {error}", file=sys.stderr)


class _AfterTorch:
    def __init__(self) -> None:
        self.meshdog_boots: set[str] = set()  # This file may be run twice, or have copies.
        self._asking = False  # Another finder may ask all the others too.

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> object:
        if name != "torch" or self._asking:
            return None
        self._asking = True
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, None, target) for finder in finders)), None)
        finally:
            self._asking = False
        if spec is not None and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            execute = loader.exec_module

            def execute_and_watch(module: object) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)  # type: ignore[arg-type]
                _watch(module)

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def _run_the_sites_own(boots: set[str]) -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) not in boots]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _boot() -> None:
    boots: set[str] | None = next(
        (each.meshdog_boots for each in sys.meta_path if hasattr(each, "meshdog_boots")), None
    )
    if boots is None:
        finder = _AfterTorch()
        sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
        boots = finder.meshdog_boots
    if _HERE not in boots:
        boots.add(_HERE)
        _run_the_sites_own(boots)


_boot()
