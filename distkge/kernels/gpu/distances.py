"""Distances summed one component at a time, with no [m, n, width] intermediate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from distkge.kernels import reference
from distkge.kernels.gpu.tiles import as_columns, launch, place, split_sum
from distkge.models.algebra import Comparator

TINY = tl.constexpr(reference.TINY)
STEEP = tl.constexpr(2.0**64)  # clamp(x * STEEP, -1, 1) is sign(x), unless 0 < |x| < 5e-20
TILE = 32
GRADIENT_ROWS = 16


@triton.jit
def _distances(
    queries: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    parts: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    COMPARATOR: tl.constexpr,
    EXACT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The vectors are columns, and m and n whole tiles. A program sums `span` components."""
    COMPONENTS: tl.constexpr = WIDTH // 2 if COMPARATOR == "moduli" else WIDTH
    outer, tile_j, tile_i = place(m // TILE, n // TILE)
    group, first = outer // parts, outer % parts * span
    i = (tile_i * TILE + tl.arange(0, TILE))[:, None]
    j = (tile_j * TILE + tl.arange(0, TILE))[None, :]
    query = queries + (group * WIDTH + first) * m
    candidate = candidates + (group * WIDTH + first) * n
    query_half, candidate_half = COMPONENTS * m.to(tl.int64), COMPONENTS * n.to(tl.int64)
    total = tl.zeros([TILE, TILE], tl.float32)
    for _ in tl.range(tl.minimum(span, COMPONENTS - first).to(tl.int32), loop_unroll_factor=4):
        real = tl.load(query + i) - tl.load(candidate + j)
        if COMPARATOR == "moduli":
            imaginary = tl.load(query + query_half + i) - tl.load(candidate + candidate_half + j)
            total += tl.sqrt(tl.fma(real, real, imaginary * imaginary))
        elif COMPARATOR == "l2":
            total = tl.fma(real, real, total)
        else:
            total += tl.abs(real)
        query += m
        candidate += n
    at = out + (group * m + i) * n + j
    if EXACT:
        tl.store(at, -tl.sqrt(total) if COMPARATOR == "l2" else -total)
    else:
        tl.atomic_add(at, total, sem="relaxed")


@triton.jit
def _gradient(
    own: tl.tensor,
    others: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    COMPLEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[i] = the sum over j of weights[j, i] * unit(own[i] - others[j]), by component."""
    COMPONENTS: tl.constexpr = WIDTH // 2 if COMPLEX else WIDTH
    group, tile_x, tile_i = place(tl.cdiv(m, ROWS), (COMPONENTS + COLUMNS - 1) // COLUMNS)
    i = (tile_i * ROWS + tl.arange(0, ROWS))[:, None]
    x = (tile_x * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (i < m) & (x < COMPONENTS)
    at = (group * m + i) * WIDTH + x
    own_real = tl.load(own + at, inside)
    sum_real = tl.zeros([ROWS, COLUMNS], tl.float32)
    if COMPLEX:
        own_imaginary = tl.load(own + at + COMPONENTS, inside)
        sum_imaginary = tl.zeros([ROWS, COLUMNS], tl.float32)
    else:
        own_real *= STEEP
    padded = tl.cdiv(m, ROWS) * ROWS
    other = others + group * n * WIDTH + x
    weight_at = weights + group * n * padded + i
    for _ in tl.range(n, loop_unroll_factor=4):
        weight = tl.load(weight_at)
        other_real = tl.load(other, x < COMPONENTS)
        if COMPLEX:
            real = own_real - other_real
            imaginary = own_imaginary - tl.load(other + COMPONENTS, x < COMPONENTS)
            scale = weight * tl.rsqrt(real * real + (imaginary * imaginary + TINY))
            sum_real += scale * real
            sum_imaginary += scale * imaginary
        else:  # the clamp is one instruction on Hopper, where comparing and selecting take four
            sum_real += weight * tl.clamp(own_real - other_real * STEEP, -1.0, 1.0)
        other += WIDTH
        weight_at += padded
    tl.store(out + at, sum_real, inside)
    if COMPLEX:
        tl.store(out + at + COMPONENTS, sum_imaginary, inside)


def _components(vectors: Tensor, comparator: str) -> int:
    return vectors.shape[-1] // (2 if comparator == Comparator.MODULI else 1)


def sum_components(queries: Tensor, candidates: Tensor, comparator: str, exact: bool) -> Tensor:
    """Distances; or, if `exact`, negated distances that each come from one sum in one order."""
    left, right = as_columns(queries, TILE), as_columns(candidates, TILE)
    (groups, width, m), n = left.shape, right.shape[-1]
    tiles = groups * (m // TILE) * (n // TILE)
    parts, span = split_sum(_components(queries, comparator), tiles, 1 if exact else 8192, 64)
    out = left.new_empty(groups, m, n) if exact else left.new_zeros(groups, m, n)
    arguments = left, right, out, m, n, parts, span, width, str(comparator), exact, TILE
    # Left to itself, the compiler may fuse a product and a sum differently from pair to pair.
    launch(_distances, tiles * parts, *arguments, num_warps=1, enable_fp_fusion=False)
    return out[:, : queries.shape[1], : candidates.shape[1]].contiguous()


@torch.library.custom_op("distkge_gpu::distances", mutates_args=())
def distances(queries: Tensor, candidates: Tensor, comparator: str) -> Tensor:
    """[groups, m, n]: L1 distances or sums of moduli, differentiable."""
    return sum_components(queries, candidates, comparator, exact=False)


@torch.library.custom_op("distkge_gpu::distance_gradient", mutates_args=())
def _distance_gradient(own: Tensor, others: Tensor, weights: Tensor, comparator: str) -> Tensor:
    """The gradient of `own`, given that of the [groups, own, others] distances."""
    (groups, m, width), n = own.shape, others.shape[1]
    components = _components(own, comparator)
    rows, columns = GRADIENT_ROWS, min(max(triton.next_power_of_2(components), 32), 128)
    out = own.new_empty(own.shape)
    tiles = groups * triton.cdiv(m, rows) * triton.cdiv(components, columns)
    tensors = own.contiguous(), others.contiguous(), as_columns(weights, rows), out
    sizes = m, n, width, comparator == Comparator.MODULI, rows, columns
    launch(_gradient, tiles, *tensors, *sizes, num_warps=columns // 32)
    return out


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    queries, candidates, ctx.comparator = inputs
    ctx.save_for_backward(queries, candidates)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    queries, candidates = ctx.saved_tensors
    return (
        _distance_gradient(queries, candidates, gradient, ctx.comparator),
        _distance_gradient(candidates, queries, gradient.mT, ctx.comparator),
        None,
    )


distances.register_fake(lambda left, right, _: left.new_empty(*left.shape[:2], right.shape[1]))
distances.register_autograd(_backward, setup_context=_save)
_distance_gradient.register_fake(lambda own, *_: own.new_empty(own.shape))
