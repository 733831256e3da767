"""numba compilation: at the first call, cached on disk, and by one process at a time."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
from filelock import FileLock

_compiling = threading.Lock()

# For functions that only kernels call. LLVM inlines them: numba's own inlining is slow to compile.
inline = functools.partial(
    numba.njit,
    forceinline=True,
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)

# The same for large ones, which are compiled once however often they are called.
called = functools.partial(inline, forceinline=False)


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
