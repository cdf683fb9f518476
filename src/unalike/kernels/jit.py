"""Compile kernels with numba, and cache the machine code on disk if a cache directory is writable."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def compile_kernel(**options: Any) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function with `numba.njit(**options)` and releases the GIL while it runs.

    numba caches next to the source file or in the user's cache directory. If neither is writable, every process
    compiles the kernel again.
    """

    def decorator(function: Function) -> Any:
        try:
            return njit(function, nogil=True, cache=True, **options)
        except RuntimeError:
            return njit(function, nogil=True, **options)

    return decorator
