"""Every backend against the plain-torch reference in float64."""

import pytest
import torch
from kernel_backends import BACKENDS, assert_same_outcome, open_backend

from distkge.doctor.comparisons import call_reference, cases, integers, normal, vectors
from distkge.kernels.reference import joined
from distkge.models.algebra import Comparator
from distkge.models.losses import MASKED
from distkge.optim import OPTIMIZERS, state_width

FLOAT32, BFLOAT16 = 2e-5, 3e-2
DISTANCES = [Comparator.L1, Comparator.L2, Comparator.MODULI]
SHAPES = [(1, 1, 1, 2), (3, 5, 7, 6), (1, 37, 33, 22), (1, 3, 2, 262)]  # groups, m, n, width


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def run(backend):
    with open_backend(backend) as call:
        yield call


def tolerance(backend, comparator=Comparator.DOT):
    """Training on a GPU rounds the operands of matrix products."""
    rounds = backend == "cuda" and comparator in (Comparator.DOT, Comparator.L2)
    return BFLOAT16 if rounds else FLOAT32


@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case.label)
def test_the_cases_of_the_doctor(run, backend, case):
    actual, expected = (
        f(case.name, *case.arguments, upstream=case.upstream) for f in (run, call_reference)
    )
    assert_same_outcome(actual, expected, tolerance(backend) if case.rounds else FLOAT32)


def softmax_arguments(groups, m, n, width):
    """Few distinct ids, so that targets and padding are common. The first candidate is neither."""
    candidate_ids = integers(-1, 5, groups, n, seed=3)
    candidate_ids[:, 0] = 5
    target_ids = integers(0, 5, groups, m, seed=4)
    return *vectors(groups, m, n, width), target_ids, candidate_ids, normal(groups, n, seed=5)


@pytest.mark.parametrize("comparator", Comparator)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_pairwise(run, backend, comparator, shape):
    arguments = "pairwise", *vectors(*shape), comparator
    options = {"upstream": normal(*shape[:3]), "strided": shape[0] > 1}
    expected = call_reference(*arguments, **options)
    assert_same_outcome(run(*arguments, **options), expected, tolerance(backend, comparator))


@pytest.mark.parametrize("comparator", DISTANCES)
def test_a_zero_distance_has_a_zero_gradient(run, comparator):
    queries = normal(1, 4, 10)
    queries[0, 0] = 0
    outcome = run("pairwise", queries, queries, comparator, upstream=torch.eye(4)[None])
    assert outcome.value[0].diagonal().abs().max() < 1e-2
    for gradient in outcome.gradients:
        assert gradient.abs().max() < 1e-2


@pytest.mark.parametrize("comparator", Comparator)
def test_a_nan_reaches_the_scores(run, comparator):
    queries, candidates = vectors(1, 2, 3, 4)
    queries[0, 1, 2] = torch.nan
    for name in "pairwise", "exact_scores":
        scores = run(name, queries, candidates, comparator).value
        assert scores[0].isnan().tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize(
    "shape", [*SHAPES, (2, 70, 131, 100), (1, 3, 5, 255), (2, 3, 1100, 7), (2, 1100, 3, 7)], ids=str
)
def test_dot_logsumexp(run, backend, shape):
    arguments = "dot_logsumexp", *softmax_arguments(*shape)
    upstream = normal(*shape[:2])
    upstream[:, 1::3] = 0
    options = {"upstream": upstream, "strided": shape[0] > 1}
    expected = call_reference(*arguments, **options)
    assert_same_outcome(run(*arguments, **options), expected, tolerance(backend))


def test_dot_logsumexp_keeps_tiny_gradients(run, backend):
    arguments, upstream = ("dot_logsumexp", *softmax_arguments(1, 5, 9, 8)), normal(1, 5) * 1e-20
    expected = call_reference(*arguments, upstream=upstream)
    assert_same_outcome(run(*arguments, upstream=upstream), expected, tolerance(backend))


def test_dot_logsumexp_of_huge_scores(run):
    queries = torch.tensor([[[128.0, 0], [-128, 0]]])
    candidates = torch.tensor([[[64.0, 1], [96, 2], [-128, 3], [128, 4]]])
    ids = (
        torch.tensor([[2, 2]], dtype=torch.int32),
        torch.tensor([[0, 1, 2, -1]], dtype=torch.int32),
    )
    arguments, upstream = (
        ("dot_logsumexp", queries, candidates, *ids, torch.zeros(1, 4)),
        torch.ones(1, 2),
    )
    expected = call_reference(*arguments, upstream=upstream)
    assert_same_outcome(run(*arguments, upstream=upstream), expected, 1e-2)


@pytest.mark.parametrize(("n", "width"), [(5, 8), (1100, 8), (5, 260)])
def test_a_query_with_every_candidate_excluded(run, backend, n, width):
    target_ids = torch.tensor([[7, 8]], dtype=torch.int32)
    candidate_ids = torch.full((1, n), -1, dtype=torch.int32)
    candidate_ids[0, -2:] = 7
    arguments = "dot_logsumexp", *vectors(1, 2, n, width), target_ids, candidate_ids, normal(1, n)
    actual = run(*arguments, upstream=torch.ones(1, 2))
    expected = call_reference(*arguments, upstream=torch.ones(1, 2))
    assert actual.value[0, 0].item() == pytest.approx(MASKED, rel=1e-2)
    assert not actual.gradients[0][0, 0].any()
    assert not actual.gradients[1][0, :-2].any()
    actual.value[0, 0] = expected.value[0, 0] = 0
    assert_same_outcome(actual, expected, tolerance(backend))


def test_a_nan_reaches_the_logsumexp(run):
    queries, *others = softmax_arguments(1, 2, 3, 4)
    queries[0, 1, 2] = torch.nan
    assert run("dot_logsumexp", queries, *others).value.isnan().tolist() == [[False, True]]


@pytest.mark.parametrize("comparator", [*Comparator, None])
def test_training_kernels_compile_as_one_graph(run, backend, comparator):
    if backend == "cpu":
        pytest.skip("the CPU kernels are not called under torch.compile")
    if comparator:
        arguments, upstream = ("pairwise", *vectors(2, 3, 5, 6), comparator), normal(2, 3, 5)
    else:
        arguments, upstream = ("dot_logsumexp", *softmax_arguments(2, 3, 5, 6)), normal(2, 3)
    actual = run(*arguments, upstream=upstream, compiler="aot_eager")
    expected = call_reference(*arguments, upstream=upstream)
    assert_same_outcome(actual, expected, tolerance(backend))


@pytest.mark.parametrize("comparator", Comparator)
@pytest.mark.parametrize("shape", [*SHAPES, (2, 65, 130, 4)], ids=str)
def test_exact_scores(run, comparator, shape):
    arguments = "exact_scores", *vectors(*shape), comparator
    actual = run(*arguments, strided=shape[0] > 1)
    assert_same_outcome(actual, call_reference(*arguments), 2e-6)


@pytest.mark.parametrize("comparator", Comparator)
def test_an_exact_score_depends_on_its_pair_alone(run, backend, comparator):
    if (backend, comparator) == ("interpreter", Comparator.DOT):
        pytest.skip("the interpreter hands tl.dot to NumPy, which orders its sums as it likes")
    queries, candidates = vectors(1, 5, 7, 26)
    i, j = integers(0, 5, 35), integers(0, 7, 131)
    small = run("exact_scores", queries, candidates, comparator).value[0]
    large = run("exact_scores", queries[:, i], candidates[:, j], comparator).value[0]
    assert torch.equal(large, small[i][:, j])
    alone = run("exact_scores", queries[0, :, None], candidates[0, :5, None], comparator).value
    assert torch.equal(alone.flatten(), small.diagonal())


@pytest.mark.parametrize("comparator", DISTANCES)
def test_equal_vectors_are_at_exactly_zero_distance(run, comparator):
    queries = 100 * normal(1, 9, 14)
    scores = run("exact_scores", queries, queries, comparator).value[0]
    assert torch.equal(scores.abs() < 1e-12, torch.eye(9, dtype=torch.bool))


@pytest.mark.parametrize(("m", "n"), [(1, 1), (7, 37), (2, 17_001), (0, 3), (3, 0)])
def test_count_rivals(run, m, n):
    values = torch.tensor([-torch.inf, 0.0, -0.0, 1.0, -1.0, torch.inf, torch.nan])
    rows = torch.arange(m).flip(0).repeat_interleave(2)
    arguments = "count_higher", values[integers(0, 7, m, n)], rows, values[:m].repeat(2)
    actual = run(*arguments, strided=m == 7).value
    torch.testing.assert_close(actual, call_reference(*arguments).value)


def check_update(run, optimizer, size, width, rows):
    table = normal(size, width, seed=1)
    state = normal(size, state_width(optimizer, width), seed=2).abs()
    state[::2] = 0
    gradients = normal(len(rows), width, seed=3)
    gradients[rows == 2] = 0  # with no state either: 0 / 0 must not arise
    slots = integers(-5, 5, size)
    parts = list(zip(rows.tensor_split(2), gradients.tensor_split(2), strict=True))
    arguments = "update_rows", optimizer, table, state, parts, 0.3, slots
    actual, expected = run(*arguments).arguments, call_reference(*arguments).arguments
    untouched = ~torch.isin(torch.arange(size), rows)
    for at, before in (1, table), (2, state):
        torch.testing.assert_close(actual[at], expected[at].float(), rtol=1e-3, atol=1e-4)
        assert torch.equal(actual[at][untouched], before[untouched])
    skipped = (rows < 0) | (rows >= size)
    rows_after, gradients_after = joined(actual[3])
    assert torch.equal(gradients_after[skipped], gradients[skipped])
    assert torch.equal(rows_after, rows)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("size", "width", "count"), [(1, 1, 1), (40, 1, 90), (30, 100, 41), (4, 4099, 9), (3, 5, 0)]
)
def test_update_rows(run, optimizer, size, width, count):
    rows = integers(-2, size + 2, count)
    rows[:1] = size - 1
    check_update(run, optimizer, size, width, rows)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_hub_is_stepped_once_by_its_summed_gradient(run, optimizer):
    rows = torch.full((2500,), 3, dtype=torch.int32)
    rows[::500] = torch.tensor([0, 2, 2**31 - 1, -(2**31), 5])
    check_update(run, optimizer, 5, 3, rows)
