"""Matrix products of bfloat16 operands with float32 sums, by the MKL that torch is built with."""

import ctypes
import functools
import timeit
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from numba import float32, types, uint32
from numba.core.codegen import get_host_cpu_features

from distkge.support.jit import called, inline

ROW_MAJOR, AS_IT_IS, TRANSPOSED = 101, 111, 112  # CBLAS's codes
LEAST_GAIN = 2  # of the bare product, that repays rounding its operands
_INT, _FLOAT, _ADDRESS = ctypes.c_int32, ctypes.c_float, ctypes.c_size_t
_ARGUMENTS = *[_INT] * 6, _FLOAT, _ADDRESS, _INT, _ADDRESS, _INT, _FLOAT, _ADDRESS, _INT
_TYPES = {_INT: types.int32, _FLOAT: types.float32, _ADDRESS: types.uintp, None: types.void}
_LIBRARY = ctypes.CDLL(torch._C.__file__)
GEMM, SWAP_THREADS = "cblas_gemm_bf16bf16f32", "MKL_Set_Num_Threads_Local"
IS_AVAILABLE = hasattr(_LIBRARY, GEMM) and hasattr(_LIBRARY, SWAP_THREADS)  # ARM has no MKL


def _linked(name: str, result: Any, *arguments: Any) -> types.ExternalFunction:
    """By name, so that a kernel can be cached. Without MKL it links, and is never called."""
    function = getattr(_LIBRARY, name if IS_AVAILABLE else "abort")
    function.restype, function.argtypes = result, arguments
    binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction(name, _TYPES[result](*map(_TYPES.get, arguments)))


_gemm = _linked(GEMM, None, *_ARGUMENTS)
_swap_threads = _linked(SWAP_THREADS, _INT, _INT)


@called
def narrow(rows: np.ndarray, out: np.ndarray) -> None:
    """Round the rows to the nearest bfloat16 in place, and give `out` their upper halves."""
    for i in range(len(out)):
        source, target = rows[i].view(np.uint32), out[i]
        for x in range(len(target)):
            half = uint32(source[x] + uint32(0x7FFF) + (source[x] >> 16 & 1)) >> 16
            source[x], target[x] = half << 16, half


@inline
def multiply(a: np.ndarray, a_order: int, b: np.ndarray, b_order: int, out: np.ndarray) -> None:
    """out = a @ b on this thread, for narrowed matrices that are each AS_IT_IS or TRANSPOSED."""
    columns = b.shape[1] if b_order == AS_IT_IS else len(b)
    sizes = len(out), columns, a.shape[1] if a_order == AS_IT_IS else len(a)
    operands = a.ctypes.data, a.shape[1], b.ctypes.data, b.shape[1]
    arguments = (ROW_MAJOR, a_order, b_order, *sizes, float32(1), *operands, float32(0))
    threads = _swap_threads(1)
    _gemm(*arguments, out.ctypes.data, out.shape[1])
    _swap_threads(threads)


@functools.cache
def is_faster() -> bool:
    """A processor's instructions do not settle it: MKL uses them only on some, and if allowed."""
    features = get_host_cpu_features()
    return (
        IS_AVAILABLE
        and ("+amx-bf16" in features or "+avx512bf16" in features)
        and gain() > LEAST_GAIN
    )


def gain(size: int = 256) -> float:
    """How many times faster than in float32 the library multiplies two square matrices."""
    wide, out = torch.ones(2, size, size, dtype=torch.float32, device="cpu")
    narrowed = wide.bfloat16()
    operand, shape = (narrowed.data_ptr(), size), (ROW_MAJOR, AS_IT_IS, AS_IT_IS, size, size, size)
    products = (
        lambda: torch.mm(wide, wide, out=out),
        lambda: getattr(_LIBRARY, GEMM)(*shape, 1, *operand * 2, 0, out.data_ptr(), size),
    )
    slow, fast = (min(timeit.repeat(one, number=1, repeat=20)) for one in products)
    return slow / fast
