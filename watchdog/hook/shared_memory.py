"""The two memory files (memfds) that a rank shares with its daemon: one for its cells, and one for stack dumps.

This calls the C library, because conda's Python lacks `os.memfd_create`, and Python's `mmap` keeps an extra descriptor.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import faulthandler
import fcntl

from watchdog.common import shm_layout
from watchdog.hook.isolation.descriptors import Descriptor
from watchdog.hook.isolation.unpatched import last_error, libc, posix

_ADD_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 2, 4
_CLOEXEC, _ALLOW_SEALING = 1, 2
_READ_AND_WRITE, _SHARED, _FIXED = 3, 1, 0x10
_DUMP_SIGNALS = range(_signal.SIGRTMAX - 3, _signal.SIGRTMAX - 8, -1)

libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


class SharedMemory:
    """Both files, with the first one mapped as `cells`. `shm_layout` says what each cell holds."""

    def __init__(self) -> None:
        self.address = self.dump_signal = 0
        self._open(bytes(shm_layout.SIZE))
        # Never unmapped, since the exit status is written here after the interpreter has ended.
        self.bytes = memoryview((ctypes.c_char * shm_layout.SIZE).from_address(self.address)).cast("B")
        self.cells = self.bytes.cast("q")

    def _open(self, contents: bytes) -> None:
        """Create both files, and map the cells. A second call maps them at the same address."""
        self.cells_file = _create(b"meshdog")
        try:
            posix.pwrite(self.cells_file.number, contents, 0)
            fcntl.fcntl(self.cells_file.number, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
            flags = _SHARED | (_FIXED if self.address else 0)
            address = libc.mmap(self.address, shm_layout.SIZE, _READ_AND_WRITE, flags, self.cells_file.number, 0)
            if address == -1:
                raise last_error()
            self.address, self.dump_file = address, _create(b"meshdog-stacks")
        except OSError:
            self.cells_file.close()
            raise

    def register_dump_signal(self) -> None:
        """Make an unused real-time signal write all threads' stacks to the dump file.

        This works even while another thread holds the GIL. Forked workers inherit the handler.
        """
        for number in [self.dump_signal] if self.dump_signal else _DUMP_SIGNALS:
            if _signal.getsignal(number) == _signal.SIG_DFL:
                faulthandler.register(number, self.dump_file.number, all_threads=True)
                self.dump_signal = number
                return
        self.dump_signal = 0

    def is_open(self) -> bool:
        return self.cells_file.is_ours() and self.dump_file.is_ours()

    def reopen(self) -> None:
        """Replace files that the program has closed. The cells keep their address and their values."""
        self.close()
        self._open(self.bytes.tobytes())
        self.register_dump_signal()

    def close(self) -> None:
        self.cells_file.close()
        self.dump_file.close()


def _create(name: bytes) -> Descriptor:
    if (fd := libc.memfd_create(name, _CLOEXEC | _ALLOW_SEALING)) < 0:
        raise last_error()
    return Descriptor(fd)
