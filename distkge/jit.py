"""numba compilation: at the first call, cached on disk, and by one process at a time."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
from filelock import FileLock

_compiling = threading.Lock()

# For small functions that only kernels call.
inline = functools.partial(numba.njit, inline="always", error_model="numpy")


def kernel(signature: str, **flags: Any) -> Callable[[Callable], Callable]:
    """Declare a function that runs without the GIL, for arguments of one signature."""

    def declare(function: Callable) -> Callable:
        @functools.cache
        def compiled() -> Callable:
            with _compiling:
                return _compile(function, signature, nogil=True, error_model="numpy", **flags)

        return functools.wraps(function)(lambda *arguments: compiled()(*arguments))

    return declare


def _compile(function: Callable, signature: str, **flags: Any) -> Callable:
    try:
        dispatcher = numba.njit(cache=True, **flags)(function)
    except RuntimeError:  # no folder is writable
        return numba.njit(signature, **flags)(function)
    # numba's cache has no lock of its own, and ranks would compile the same code side by side.
    with FileLock(os.path.join(dispatcher.stats.cache_path, f"{function.__name__}.lock")):
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher
