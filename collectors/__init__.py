"""One source of facts a file. Each returns frozen samples.

Installing meshdog must not hide a user's own `collectors`, as this package would hide a folder with no `__init__.py`,
or anything later on the path. So it gives way to any other. meshdog's programs call `use_own_collectors` instead.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _give_way() -> None:
    others = [entry for entry in sys.path if not os.path.isfile(f"{entry or '.'}/collectors/nvml_reader.py")]
    spec = PathFinder.find_spec(__name__, others)
    finders: list[object] = list(sys.meta_path)
    for finder in finders[finders.index(PathFinder) + 1 :] if PathFinder in finders else ():  # Editable installs.
        if spec is None and (find_spec := getattr(finder, "find_spec", None)):
            spec = find_spec(__name__, None)
    if spec is not None and not os.path.isfile(f"{os.path.dirname(spec.origin or '')}/nvml_reader.py"):
        module = sys.modules[__name__] = module_from_spec(spec)
        if spec.loader is not None:
            spec.loader.exec_module(module)


_give_way()
