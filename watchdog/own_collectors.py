"""Make `import collectors` give meshdog's package, in meshdog's own programs.

The name is a common one, and everywhere else a user's module or folder of that name comes first.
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
        del sys.modules[name]  # The site's start-up code has imported another.
    # Its `__init__.py` is not run: ours would give way to the user's, and PyPI's `collectors` overwrites it.
    spec = ModuleSpec("collectors", None, is_package=True)
    spec.submodule_search_locations = [_FOLDER]
    sys.modules["collectors"] = module_from_spec(spec)
