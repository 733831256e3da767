"""numba compilation: at the first call, cached on disk, and by one process at a time."""

import functools
import hashlib
import inspect
import json
import os
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import cgutils
from numba.core.sigutils import normalize_signature
from numba.extending import intrinsic

from distkge.support.console import say_once

# For functions that only kernels call. LLVM inlines them: numba's own inlining is slow to compile.
inline = functools.partial(
    numba.njit,
    forceinline=True,
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
)

# For a little code around a large callee, which would otherwise be compiled once more in it.
pasted = functools.partial(inline, inline="always")

# For large ones, which are compiled once however often they are called.
called = functools.partial(inline, forceinline=False)


class _Process:
    compiling = threading.Lock()
    is_forked = False
    seconds = 0.0  # spent on compiling kernels, or loading them


def _after_fork() -> None:
    _Process.compiling, _Process.is_forked = threading.Lock(), True


os.register_at_fork(after_in_child=_after_fork)


def is_forked() -> bool:
    """Whether this process is a fork, where OpenMP's threads would end or hang it."""
    return _Process.is_forked


def clock() -> float:
    """Seconds, but for those that went to compiling: a first run is timed like a later one."""
    return time.perf_counter() - _Process.seconds


@contextmanager
def _compiling() -> Iterator[None]:
    with _Process.compiling:
        started = time.perf_counter()
        yield
        _Process.seconds += time.perf_counter() - started


def kernel(signature: str, parallel: bool = False, **flags: Any) -> Callable[[Callable], Callable]:
    """Declare a function that runs without the GIL, for arguments of one signature."""

    def declare(function: Callable) -> Callable:
        @functools.cache
        def compiled(threaded: bool) -> Callable:
            with _compiling():
                return _compile(function, signature, parallel=threaded, **flags)

        return functools.wraps(function)(lambda *x: compiled(parallel and not is_forked())(*x))

    return declare


def apart(signature: str) -> Callable[[Callable], Callable[[], int]]:
    """Declare a large function that kernels reach through `caller`. It gives its address instead.

    numba would optimise it again inside each function above it, and thrice in a parallel loop.
    """

    def declare(function: Callable) -> Callable[[], int]:
        @functools.cache
        def compiled() -> Any:
            with _compiling():
                (result,) = _compile(function, signature, parallel=False).overloads.values()
            return result

        return lambda: compiled().library.get_pointer_to_function(compiled().fndesc.llvm_func_name)

    return declare


def caller(signature: str) -> Any:
    """For kernels: call(address, arguments), of a function that is `apart` with this signature."""
    kinds, result = normalize_signature(signature)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convention, arguments = context.call_conv, cgutils.unpack_tuple(builder, values[1])
        kind = convention.get_function_type(result, kinds).as_pointer()
        function = builder.inttoptr(values[0], kind)
        return convention.call_function(builder, function, result, kinds, arguments)[1]

    typed = result(numba.intp, numba.types.Tuple(kinds))
    call = intrinsic(lambda _, address, arguments: (typed, generate))
    call.callee_signature = signature
    return call


def _compile(function: Any, signature: str, **flags: Any) -> Any:
    # numba's cache looks only at the kernel's own file. Its name brings in all that it calls.
    stem = function.__name__ + "_threaded" * flags["parallel"]
    sources = json.dumps([flags, signature, set(_sources(function, set()))], default=sorted)
    copy = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    copy.__qualname__ = f"{stem}_v{hashlib.sha256(sources.encode()).hexdigest()[:12]}"
    flags |= {"nogil": True, "error_model": "numpy"}
    try:
        dispatcher = numba.njit(cache=True, **flags)(copy)
    except RuntimeError:  # no folder is writable
        say_once("compiling kernels; set NUMBA_CACHE_DIR to a writable folder to keep them")
        return numba.njit(signature, **flags)(copy)
    # The cache has no lock of its own, and ranks would compile the same code side by side.
    folder, module = Path(dispatcher.stats.cache_path), Path(inspect.getfile(function)).stem
    with FileLock(folder / f"{module}.{stem}.lock"):
        files = list(folder.glob(f"{module}.{stem}_v*"))
        if not any(copy.__qualname__ in file.name for file in files):
            say_once("compiling kernels, which later runs will find in the cache")
            for outdated in files:
                outdated.unlink(missing_ok=True)
        dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _sources(function: Any, seen: set[Any]) -> Iterator[str]:
    """The text of the files of a function and of all that it calls, and the constants they use."""
    seen.add(function)
    yield Path(inspect.getfile(function)).read_text(encoding="utf-8")
    names, package = function.__code__.co_names, function.__module__.partition(".")[0]
    values = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for _, module in values[:]:
        if inspect.ismodule(module) and module.__name__.partition(".")[0] == package:
            values += [(name, getattr(module, name)) for name in names if hasattr(module, name)]
    for name, value in values:
        callee = getattr(value, "__wrapped__", None)
        if isinstance(value, int | float | str | tuple):
            yield f"{name} = {value!r}"
        elif hasattr(value, "callee_signature"):
            yield value.callee_signature
        elif inspect.isfunction(callee) and callee not in seen:
            yield from _sources(callee, seen)
