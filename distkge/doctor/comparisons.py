"""Calls a kernel and its plain-torch twin on the same inputs. The tests use this too."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distkge.models.algebra import Comparator
from distkge.optim import OPTIMIZERS, state_width

FLOAT32, BFLOAT16 = 1e-4, 3e-2  # tolerances, as shares of the largest expected value


@dataclass
class Outcome:
    value: Tensor | None
    gradients: list[Tensor]  # of the leading tensors, if there was an upstream gradient
    arguments: list[Any]  # as the call left them


@dataclass(frozen=True)
class Case:
    label: str
    name: str  # of the kernel
    arguments: tuple[Any, ...]
    upstream: Tensor | None = None
    rounds: bool = False  # whether a card multiplies bfloat16 operands here


def call(
    package: str,
    device: str | torch.device,
    dtype: torch.dtype,
    name: str,
    *arguments: Any,
    upstream: Tensor | None = None,
    strided: bool = False,
    compiler: str | None = None,
) -> Outcome:
    """Run `name` of a kernel package on copies of host tensors, and bring the results back."""

    def copy(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [copy(item) for item in value]
        if not torch.is_tensor(value):
            return value
        value = value.to(
            device, dtype if value.dtype in (torch.float32, torch.float64) else None, copy=True
        )
        return torch.stack([value, value], -1)[..., 1] if strided else value

    def fetch(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [fetch(item) for item in value]
        return value.detach().cpu() if torch.is_tensor(value) else value

    function = getattr(importlib.import_module(f"distkge.kernels.{package}"), name)
    if compiler:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend=compiler)
    copies = copy(arguments)
    leaves = [x.requires_grad_() for x in copies[:2] if upstream is not None and torch.is_tensor(x)]
    value = function(*copies)
    gradients = torch.autograd.grad(value, leaves, copy(upstream).to(value.dtype)) if leaves else []
    return Outcome(fetch(value), fetch(gradients), fetch(copies))


call_reference = partial(call, "reference", "cpu", torch.float64)


def cases() -> Iterator[Case]:
    """One or more for every kernel, with sizes that fill no tile."""
    groups, m, n, width = 2, 37, 70, 22
    operands, upstream = vectors(groups, m, n, width), normal(groups, m, n)
    pair, by_query = (operands[0], operands[1][:, :m]), normal(groups, m)
    for one in Comparator:
        rounds = one in (Comparator.DOT, Comparator.L2)
        yield Case(f"pairwise {one}", "pairwise", (*operands, one), upstream, rounds)
        yield Case(f"paired {one}", "paired", (*pair, one), by_query)
        yield Case(f"exact_scores {one}", "exact_scores", (*operands, one))
    ids = integers(0, 9, groups, m), integers(-1, 30, groups, n, seed=1)
    yield Case(
        "dot_logsumexp",
        "dot_logsumexp",
        (*operands, *ids, normal(groups, n)),
        by_query,
        rounds=True,
    )
    yield Case("times", "times", pair, normal(groups, m, width))
    yield Case("cubes", "cubes", (operands[0], True), by_query)
    scores = integers(0, 5, m, n).float()
    rows = integers(0, m, 2 * m + 1).long()
    yield Case("count_higher", "count_higher", (scores, rows, scores[rows, 0]))
    rows, starts = integers(0, m, 9), 1 + (width + 3) * torch.arange(9).flip(0)
    table, message = normal(m, width), normal(10 * (width + 3), seed=1)
    parts = [(integers(-1, m + 1, k * n, seed=k), normal(k * n, width, seed=k)) for k in (1, 2, 3)]
    for wire in message, message.bfloat16():
        kind = str(wire.dtype).removeprefix("torch.")
        yield Case(f"pack_rows {kind}", "pack_rows", (table.bfloat16().float(), wire, rows, starts))
        yield Case(f"unpack_rows {kind}", "unpack_rows", (wire, table, starts))
    yield Case("add_rows", "add_rows", (5, message, starts, parts))
    for optimizer in OPTIMIZERS:
        table, state = normal(m, width), normal(m, state_width(optimizer, width)).abs()
        arguments = optimizer, table, state, parts, 0.3, integers(0, 9, m)
        yield Case(f"update_rows {optimizer}", "update_rows", arguments)


def deviation(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest expected value; NaN if there is one."""
    if actual.shape != expected.shape:
        return float("nan")
    if not actual.numel():
        return 0.0
    difference = (actual.double() - expected.double()).abs().max()
    return float(difference / expected.double().abs().max().clamp(min=1e-300))


def outcome_deviation(actual: Outcome, expected: Outcome) -> float:
    """That of the value and the gradients; or, with no value, of the tensors changed in place."""
    found, wanted = (
        one.arguments[1:3] if one.value is None else [one.value, *one.gradients]
        for one in (actual, expected)
    )
    return float(torch.tensor([deviation(*pair) for pair in zip(found, wanted, strict=True)]).max())


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def integers(low: int, high: int, *shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=generator, dtype=torch.int32)


def vectors(groups: int, m: int, n: int, width: int) -> tuple[Tensor, Tensor]:
    """Queries and candidates whose dot products have a variance of one."""
    scale = width**-0.25
    return normal(groups, m, width, seed=1) * scale, normal(groups, n, width, seed=2) * scale
