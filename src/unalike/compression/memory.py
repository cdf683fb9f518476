"""The release of freed heap memory, gigabytes of which glibc retains when long-lived tensors fragment the heap."""

import ctypes
import platform
from time import monotonic

# Released pages are slow to allocate again, so releases are at least this far apart.
_MIN_INTERVAL_SECONDS = 2.0
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_last_release_time = monotonic()


def release_freed_memory() -> None:
    """Return freed heap memory to the operating system. Call this between steps that allocate many tensors."""
    global _last_release_time
    if _IS_GLIBC and monotonic() - _last_release_time > _MIN_INTERVAL_SECONDS:
        ctypes.CDLL(None).malloc_trim(0)
        _last_release_time = monotonic()
