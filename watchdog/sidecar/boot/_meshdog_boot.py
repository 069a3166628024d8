"""Installs automatic beats when torch is imported, and runs the `sitecustomize` that ours shadows, if there is one.

Every Python from 3.8 on that starts under `meshdog run` runs this file, even one without meshdog installed.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_LAUNCHERS = ("/torchrun", "/torch/distributed/run.py", "/accelerate", "/accelerate-launch")


def _is_users_module(spec: importlib.machinery.ModuleSpec) -> bool:
    """Return whether this `watchdog` is the user's own module, not meshdog or PyPI's. It is not safe to import."""
    folders = spec.submodule_search_locations or ()
    marks = (os.path.join(folder, mark) for folder in folders for mark in ("hook", "observers"))
    return spec.origin is not None and not any(map(os.path.isdir, marks))


def _watch(torch: object) -> None:
    """Import meshdog's hook, from this copy if it is not installed, and install automatic beats."""
    try:
        if (found := importlib.util.find_spec("watchdog")) is None:
            spec = importlib.util.spec_from_file_location(
                "watchdog", os.path.join(_PACKAGE, "api.py"), submodule_search_locations=[_PACKAGE]
            )
            assert spec is not None and spec.loader is not None
            sys.modules["watchdog"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["watchdog"])
        elif _is_users_module(found):
            raise ImportError(f"{found.origin} hides meshdog's module; rename it")
        folders = importlib.import_module("watchdog").__path__
        if _PACKAGE not in folders:  # The environment has PyPI's file watcher, and not meshdog.
            folders.append(_PACKAGE)
        importlib.import_module("watchdog.hook.automatic").Automatic(torch).install()
    except Exception as error:
        when = importlib.import_module("time").strftime("%Y-%m-%d %H:%M:%S %Z")
        print(f"meshdog: pid {os.getpid()} is not watched automatically: {error} [{when}]", file=sys.stderr)


def _hold_signals(multiprocessing_api: object) -> None:
    """Keep torchrun alive during a save. The hook in use may be of a release that cannot, or may have failed."""
    if (signals := sys.modules.get("watchdog.hook.saves.signals")) is not None:
        with contextlib.suppress(Exception):
            signals.hold_in_torchrun(multiprocessing_api)


def _exit_quickly_if_ranks_failed() -> None:
    """Skip a launcher's last garbage collections. They take most of the time of its exit, and delay a restart."""
    has_failed = type(getattr(sys, "last_value", None)).__name__ in ("ChildFailedError", "SignalException")
    if has_failed and "".join(sys.argv[:1]).endswith(_LAUNCHERS):
        gc.freeze()


def _prepare_launcher(multiprocessing_api: object) -> None:
    _hold_signals(multiprocessing_api)
    atexit.register(_exit_quickly_if_ranks_failed)


_AFTER_IMPORT = {"torch": _watch, "torch.distributed.elastic.multiprocessing.api": _prepare_launcher}


class _AfterTorch:
    """An import finder that calls a function of `_AFTER_IMPORT` as soon as its module has been imported."""

    def __init__(self) -> None:
        self.meshdog_boots: set[str] = set()  # The copies of this folder that have run, so that none runs twice.
        self._is_searching = False  # Prevents recursion, because another finder may call all the finders too.

    def find_spec(self, name: str, path: list[str] | None = None, target: ModuleType | None = None) -> object:
        if name not in _AFTER_IMPORT or self._is_searching:
            return None
        self._is_searching = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._is_searching = False
        if spec is not None and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            execute = loader.exec_module

            def execute_and_watch(module: object) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)  # type: ignore[arg-type]
                _AFTER_IMPORT[name](module)

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize(boots: set[str]) -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) not in boots]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _load(name: str) -> ModuleType:
    """Return a module of this folder, which need not be on the path any more."""
    spec = importlib.util.spec_from_file_location(name, f"{_HERE}/{name}.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _report_exception(socket_path: str) -> None:
    """At exit, tell the sidecar of an uncaught exception. Whatever goes wrong, the process ends as it would have."""
    # Not after Ctrl-C: an import may make Python forget that it must die of SIGINT.
    if isinstance(error := getattr(sys, "last_value", None), Exception):
        with contextlib.suppress(Exception):
            _load("_meshdog_exception").report(socket_path, error)


def _boot() -> None:
    installed = (finder.meshdog_boots for finder in sys.meta_path if hasattr(finder, "meshdog_boots"))
    boots: set[str] | None = next(installed, None)
    if boots is None:
        finder = _AfterTorch()
        sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
        boots = finder.meshdog_boots
        atexit.register(_report_exception, os.environ.get("MESHDOG_SOCKET", ""))
    if _HERE not in boots:
        boots.add(_HERE)
        _run_shadowed_sitecustomize(boots)


def _boot_and_stand_by() -> None:
    """Boot, and hold a standby back until its run is due. No error may let a standby go on to its script."""
    report_to, orders = os.environ.pop("_MESHDOG_REPORT_TO", ""), os.environ.pop("_MESHDOG_STANDBY", "")
    try:
        _boot()
        if orders:
            _load("_meshdog_standby").stand_by(orders)
    except BaseException:
        if orders:
            os._exit(1)
        raise
    if report_to:
        _load("_meshdog_standby").report(report_to)


_boot_and_stand_by()
