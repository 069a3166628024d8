"""Makes `import collectors` load meshdog's package, in meshdog's own programs.

The name is a common one, so in any other program a user's module or folder of that name takes priority.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "collectors")


def use_own_collectors() -> None:
    if list(getattr(sys.modules.get("collectors"), "__path__", ())) == [_FOLDER]:
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == "collectors"]:
        del sys.modules[name]  # Start-up code such as `sitecustomize` has imported a different `collectors`.
    # Skip `__init__.py`: ours would defer to the user's module, and installing PyPI's `collectors` overwrites it.
    spec = ModuleSpec("collectors", None, is_package=True)
    spec.submodule_search_locations = [_FOLDER]
    sys.modules["collectors"] = module_from_spec(spec)
