"""Matrix products of bfloat16 operands with float32 sums.

A processor with AMX gets them from the MKL that torch is built with. Any other gets `compare`, as
MKL leaves AMD's bfloat16 instructions unused.
"""

import ctypes
import functools
import timeit
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from numba import float32, types, uint32

from distkge.kernels.cpu import simd
from distkge.kernels.cpu.comparators import PAIRS, compare
from distkge.kernels.cpu.simd import LANES, load_row, splat, store, strided, to_bfloat16
from distkge.support.jit import called, inline

ROW_MAJOR, AS_IT_IS, TRANSPOSED = 101, 111, 112  # CBLAS's codes
LEAST_GAIN = 2  # of MKL's bare product, that repays rounding its operands
_INT, _FLOAT, _ADDRESS = ctypes.c_int32, ctypes.c_float, ctypes.c_size_t
_ARGUMENTS = *[_INT] * 6, _FLOAT, _ADDRESS, _INT, _ADDRESS, _INT, _FLOAT, _ADDRESS, _INT
_TYPES = {_INT: types.int32, _FLOAT: types.float32, _ADDRESS: types.uintp, None: types.void}
_LIBRARY = ctypes.CDLL(torch._C.__file__)
GEMM, SWAP_THREADS = "cblas_gemm_bf16bf16f32", "MKL_Set_Num_Threads_Local"
HAS_MKL = hasattr(_LIBRARY, GEMM) and hasattr(_LIBRARY, SWAP_THREADS)
BY_MKL = HAS_MKL and "+amx-bf16" in simd.FEATURES


def _linked(name: str, result: Any, *arguments: Any) -> types.ExternalFunction:
    """By name, so that a kernel can be cached. Without MKL it links, and is never called."""
    function = getattr(_LIBRARY, name if HAS_MKL else "abort")
    function.restype, function.argtypes = result, arguments
    binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction(name, _TYPES[result](*map(_TYPES.get, arguments)))


_gemm = _linked(GEMM, None, *_ARGUMENTS)
_swap_threads = _linked(SWAP_THREADS, _INT, _INT)


@inline
def narrow(values: np.ndarray, out: np.ndarray) -> None:
    """The bits of each value's nearest bfloat16; of two, the even one."""
    bits = values.view(np.uint32)
    for x in range(len(bits)):
        out[x] = uint32(bits[x] + uint32(0x7FFF + (bits[x] >> 16 & 1))) >> 16


@called
def round_rows(rows: np.ndarray) -> None:
    for i in range(len(rows)):
        for x in range(0, rows.shape[1], LANES):
            store(rows, i, x, to_bfloat16(load_row(rows, i, x)))


def room_for(height: int, depth: int, width: int) -> int:
    """The floats that `multiply` needs for its operands."""
    return (height + width) * (depth // 2 + 1)


@called
def _paired(matrix: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Half as many columns, each paired with one of the second half. It is laid out alike."""
    height, half = len(matrix), (matrix.shape[1] + 1) // 2
    is_by_rows = matrix.strides[1] == 4
    if is_by_rows:
        out = room[: height * half].reshape(height, half)
        first, second = matrix[:, :half], matrix[:, half:]
    else:
        out = room[: height * half].reshape(half, height)
        first, second = matrix.T[:half], matrix.T[half:]
    for i in range(len(out)):
        for x in range(0, out.shape[1], LANES):
            other = to_bfloat16(load_row(second, i, x)) if i < len(second) else splat(0)
            store(out, i, x, simd.pair(to_bfloat16(load_row(first, i, x)), other))
    return strided(out) if is_by_rows else strided(out.T)


@called
def _by_pairs(a: np.ndarray, b: np.ndarray, room: np.ndarray, out: np.ndarray) -> None:
    left, ones = _paired(a, room), np.ones((1, 1), np.float32)
    compare(left, _paired(b.T, room[left.size :]).T, PAIRS, ones, out)


@called
def _narrowed(matrix: np.ndarray, room: np.ndarray) -> tuple[int, int]:
    """Copy a matrix as it is laid out. Returns CBLAS's code for that, and the length of a row."""
    rows = matrix if matrix.strides[1] == 4 else matrix.T
    for i in range(len(rows)):
        narrow(np.ascontiguousarray(rows[i]), room[i * rows.shape[1] :])
    return AS_IT_IS if matrix.strides[1] == 4 else TRANSPOSED, rows.shape[1]


@called
def _by_mkl(a: np.ndarray, b: np.ndarray, room: np.ndarray, out: np.ndarray) -> None:
    left, right = room.view(np.uint16), room.view(np.uint16)[a.size :]
    (a_order, a_step), (b_order, b_step) = _narrowed(a, left), _narrowed(b, right)
    operands = float32(1), left.ctypes.data, a_step, right.ctypes.data, b_step, float32(0)
    arguments = (ROW_MAJOR, a_order, b_order, *out.shape, len(b), *operands)
    threads = _swap_threads(1)
    _gemm(*arguments, out.ctypes.data, out.strides[0] // 4)
    _swap_threads(threads)


# multiply(a, b, room, out): out = a @ b on this thread, for `strided` matrices.
multiply = _by_mkl if BY_MKL else _by_pairs


@functools.cache
def is_faster() -> bool:
    """AMX works only if the system allows it. Only AMD's AVX-512 BF16 has twice float32's rate."""
    is_amd = "+sse4a" in simd.FEATURES
    return gain() > LEAST_GAIN if BY_MKL else simd.HAS_PAIRS and is_amd


def gain(size: int = 256) -> float:
    """How many times faster than in float32 MKL multiplies two square matrices."""
    wide, out = torch.ones(2, size, size, dtype=torch.float32, device="cpu")
    narrowed = wide.bfloat16()
    operand, shape = (narrowed.data_ptr(), size), (ROW_MAJOR, AS_IT_IS, AS_IT_IS, size, size, size)
    products = (
        lambda: torch.mm(wide, wide, out=out),
        lambda: getattr(_LIBRARY, GEMM)(*shape, 1, *operand * 2, 0, out.data_ptr(), size),
    )
    slow, fast = (min(timeit.repeat(one, number=1, repeat=20)) for one in products)
    return slow / fast
