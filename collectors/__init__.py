"""Code that reads /proc, sysfs, NVML and other sources of facts, one source in each module.

Not everything here only reads. These functions act on another process:
- `processes.Process.send_signal` sends a signal, through `pidfds.send_signal`. It is how the daemon kills a rank.
- `stacks.dump_by_signal` sends a condemned process its stack dump signal and SIGCONT.
- `stacks.spy` kills the py-spy process that it started, if that takes too long.
- `heartbeats.mark_condemned` writes to a rank's shared memory.
- `ras.fetch` queries NCCL inside a rank, which can crash the rank.

The classes that read the node's sources at an interval are in `watchdog/daemon/hardware`.

A user may have a `collectors` of their own. This package would hide one that is a folder with no `__init__.py`, or
that comes later on the path, so on import it replaces itself with any other that it finds. meshdog's own programs call
`use_own_collectors` to get this one.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _replace_with_users_package() -> None:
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


_replace_with_users_package()
