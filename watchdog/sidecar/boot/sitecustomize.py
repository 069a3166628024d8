"""`meshdog run` puts this folder on PYTHONPATH, so every Python that the command starts runs this file.

That includes Python 2.7, so keep to its syntax. A Python that is too old for meshdog only runs the `sitecustomize`
that this one shadows.
"""

import os
import sys

_BOOT = "_meshdog_boot"

if sys.hexversion >= 0x03080000:
    import importlib.util

    # Load it by path, because the path may hold several copies of this folder, and each must record that it has run.
    _spec = importlib.util.spec_from_file_location(_BOOT, os.path.join(os.path.dirname(__file__), _BOOT + ".py"))
    assert _spec is not None and _spec.loader is not None
    try:
        _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
    finally:
        if "_MESHDOG_STANDBY" in os.environ:  # Nothing has held this standby, so it would run beside the job.
            os._exit(1)
else:
    import pkgutil

    for _folder in sys.path:
        _finder = None if os.path.isfile(os.path.join(_folder, _BOOT + ".py")) else pkgutil.get_importer(_folder)
        _loader = _finder.find_module("sitecustomize") if hasattr(_finder, "find_module") else None  # type: ignore
        if _loader is not None:
            _loader.load_module("sitecustomize")
            break
