"""What only a card can show: offsets past 2^31, grid limits, races, and graph capture."""

import pytest
import torch
from kernel_backends import assert_near, assert_same_outcome

from distkge import optim
from distkge.doctor.comparisons import call, integers, normal, vectors
from distkge.kernels import reference
from distkge.models.algebra import Comparator

pytestmark = pytest.mark.gpu
gpu = pytest.importorskip("distkge.kernels.gpu", exc_type=ModuleNotFoundError)


def require_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free device memory")


@pytest.mark.parametrize("optimizer", optim.OPTIMIZERS)
def test_the_last_rows_of_a_table_above_2_31_elements(optimizer):
    width, tail = 128, 50
    size, extra = 2**31 // width + tail, optim.state_width(optimizer, width)
    require_memory(size * (width + extra) * 4 / 2**30 + 1)
    table, state = (torch.zeros(size, columns, device="cuda") for columns in (width, extra))
    slots = torch.empty(size, dtype=torch.int32, device="cuda")
    rows, gradients = integers(0, tail, 300), normal(300, width)
    expected = torch.zeros(tail, width).double(), torch.zeros(tail, extra).double()
    for values in gradients.abs(), gradients:
        reference.update_rows(optimizer, *expected, [(rows, values.double())], 0.1, slots)
        last = rows.cuda() + size - tail
        gpu.update_rows(optimizer, table, state, [(last, values.cuda())], 0.1, slots)
    for actual, wanted in zip((table, state), expected, strict=True):
        torch.testing.assert_close(actual[-tail:].cpu(), wanted.float(), rtol=1e-4, atol=1e-5)
    assert not any(block.any() for block in table[:-tail].split(2**20))


@pytest.mark.parametrize("comparator", [Comparator.DOT, Comparator.L1])
def test_the_last_row_of_a_block_above_2_31_scores(comparator):
    require_memory(10)
    queries, candidates = (x.cuda() for x in vectors(1, 2**11 + 64, 2**20, 8))
    scores = gpu.exact_scores(queries, candidates, comparator)[0]
    last = gpu.exact_scores(queries[:, -1:], candidates, comparator)[0]
    assert torch.equal(scores[-1:], last)
    rows = torch.arange(len(scores), device="cuda")
    counts = gpu.count_higher(scores, rows, scores[:, 5])
    assert torch.equal(counts[-1:], reference.count_higher(last, rows[:1], last[:, 5]))


@pytest.mark.parametrize("width", [100, 2048, 262_144])
def test_row_adagrad_across_many_programs(width):
    count = 2**24 // width
    size = count // 4
    rows = (integers(0, size, count).double() ** 3 / size**2).int()
    tensors = normal(size, width), torch.ones(size, 1), [(rows, normal(count, width, seed=1))]
    arguments = "update_rows", "row-adagrad", *tensors, 0.1, integers(0, 9, size)
    actual = call("gpu", "cuda", torch.float32, *arguments).arguments
    expected = call("reference", "cuda", torch.float64, *arguments).arguments
    for at in 1, 2:
        torch.testing.assert_close(actual[at], expected[at].float(), rtol=1e-4, atol=1e-4)


def training_case(comparator, groups, m, n, width):
    """(name, arguments, upstream gradient); no comparator stands for the fused softmax."""
    operands = vectors(groups, m, n, width)
    if comparator:
        return "pairwise", [*operands, comparator], normal(groups, m, n)
    ids = integers(0, 50, groups, m), integers(-1, 50, groups, n, seed=1)
    ids[1][:, 0] = 50
    return "dot_logsumexp", [*operands, *ids, normal(groups, n)], normal(groups, m)


@pytest.mark.parametrize("comparator", [*Comparator, None])
@pytest.mark.parametrize(
    "shape", [(70_000, 3, 5, 16), (2, 1200, 200, 100), (1, 70, 9000, 40)], ids=str
)
def test_many_groups_and_large_groups(comparator, shape):
    require_memory(4)
    name, arguments, upstream = training_case(comparator, *shape)
    actual = call("gpu", "cuda", torch.float32, name, *arguments, upstream=upstream)
    expected = call("reference", "cuda", torch.float64, name, *arguments, upstream=upstream)
    exact = comparator in (Comparator.L1, Comparator.MODULI)
    assert_same_outcome(actual, expected, 1e-4 if exact else 3e-2)


@pytest.mark.parametrize("comparator", [*Comparator, None])
def test_a_compiled_step_replays_from_a_cuda_graph(comparator):
    name, arguments, upstream = training_case(comparator, 2, 70, 130, 100)
    arguments = [x.cuda() if torch.is_tensor(x) else x for x in arguments]
    upstream = upstream.cuda()
    torch.compiler.reset()
    compiled = torch.compile(getattr(gpu, name), fullgraph=True, dynamic=False)

    def step(function):
        leaves = [x.detach().requires_grad_() for x in arguments[:2]]
        value = function(*leaves, *arguments[2:]).float()
        return value.detach(), *torch.autograd.grad(value, leaves, upstream)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step(compiled)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(compiled)
    for seed in 5, 6:
        arguments[0].copy_(0.3 * normal(2, 70, 100, seed=seed))
        graph.replay()
        for actual, expected in zip(results, step(getattr(reference, name)), strict=True):
            assert_near(actual, expected, 3e-2)
