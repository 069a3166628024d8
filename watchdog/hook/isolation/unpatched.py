"""Private copies of the built-in modules that the hook's thread uses, and the C library.

The program may patch the usual copies. gevent would then turn the hook's thread into a greenlet, and the hook would
use up the values of a test's mock of `time.monotonic`.
"""

import ctypes
import posix
from importlib.machinery import BuiltinImporter
from typing import TYPE_CHECKING, Any

__all__ = ["libc", "posix", "thread", "time"]


def _load_again(name: str) -> Any:
    """Return a new instance of a built-in module, which is not in `sys.modules`."""
    spec = BuiltinImporter.find_spec(name)
    assert spec is not None
    module = BuiltinImporter.create_module(spec)
    assert module is not None
    BuiltinImporter.exec_module(module)
    return module


if TYPE_CHECKING:
    import _thread as thread
    import time
else:
    thread, time = _load_again("_thread"), _load_again("time")

libc = ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    """Return the error of this thread's last call into `libc`."""
    return OSError(number := ctypes.get_errno(), posix.strerror(number))
