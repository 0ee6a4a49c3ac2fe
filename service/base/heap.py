"""glibc keeps memory that was freed, and a container's limit counts that too."""

import ctypes
import sys
import threading

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_lock = threading.Lock()

# From malloc.h, with the values to which glibc raises them itself once large blocks are freed.
_TRIM_THRESHOLD, _USUAL_TRIM = -1, 64 * 2**20
_MMAP_THRESHOLD, _USUAL_MMAP = -3, 32 * 2**20


def trim_heap() -> None:
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def trim_own_heap() -> None:
    """Also the end of this thread's heap, of which `trim_heap` would leave up to 64 MiB."""
    if _libc is None or not hasattr(_libc, "malloc_trim"):
        return
    with _lock:
        _libc.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP)
        _libc.mallopt(_TRIM_THRESHOLD, 0)
        bytearray(2**17)  # Only freeing a block of 64 KiB or more makes glibc look at that end.
        _libc.mallopt(_TRIM_THRESHOLD, _USUAL_TRIM)
    trim_heap()
