"""Each back end's five functions against float64 formulas, at shapes that fill no block."""

import pytest
import torch

from haframe_fast.backends import cpu, drawn
from haframe_fast.interface.drawn import Affine, Links
from tests.contract.cases import GPU, Case
from tests.support import relative_error

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(params=["reference", "avx512", "avx2", "portable", "triton"])
def backend(request, monkeypatch):
    """A back end's module, and its `Case`."""
    if request.param in ("reference", "triton"):
        case = Case(request.param, "tree", GPU if request.param == "triton" else "cpu").require()
    else:
        case = Case("cpu", "tree").require()
        if (kernels := cpu.extension().INSTRUCTION_SETS.get(request.param)) is None:
            pytest.skip(f"this processor has no {request.param}")
        monkeypatch.setattr(drawn.load("cpu"), "_kernels", lambda: kernels)
    return drawn.load(case.backend), case


def affine(case, rows, width, dtype):
    case.require(dtype)
    real = torch.float64 if dtype == torch.float64 else torch.float32
    return Affine(torch.randn(rows, width).to(case.device, dtype), torch.randn(rows).to(case.device, real))


def random_keys(strata, rows, device):
    return torch.randint(2**31 - 1, (strata, rows), dtype=torch.int32).to(device)


def tolerance(dtype):
    return 1e-12 if dtype == torch.float64 else max(2e-6, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("rows", "classes", "width", "strata"), [(1, 2, 1, 2), (131, 907, 150, 3)])
@pytest.mark.parametrize("inside", [False, True])
def test_each_stratum_gets_its_sum_and_a_class_that_counts(
    backend, dtype, rows, classes, width, strata, inside
):
    module, case = backend
    table, hidden = affine(case, classes, width, dtype), affine(case, rows, width, dtype).matrix / 8
    begin = torch.randint(classes, (rows, 1), device=case.device)
    end = (begin + torch.tensor([1, 0, 2, 5, 500]).to(begin)[torch.arange(rows) % 5, None]).clamp_max(classes)
    keys = random_keys(strata, rows, case.device)
    log_sums, picks = module.draw(hidden, table, torch.cat([begin, end], 1), inside, keys)

    positions = torch.arange(classes, device=case.device)
    counts = ((begin <= positions) & (positions < end)) == inside
    z = torch.where(counts, hidden.double() @ table.matrix.double().T + table.bias, -torch.inf)
    expected = torch.stack([z[:, stratum::strata].logsumexp(1) for stratum in range(strata)])
    assert relative_error(log_sums.exp(), expected.exp()) < 4 * tolerance(dtype)
    assert (picks % strata == positions[:strata, None]).all()
    assert torch.equal(counts.T.gather(0, picks), expected.isfinite())
    assert torch.equal(log_sums.isneginf(), expected.isneginf())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("slope", [-0.01, 0.01])
def test_rivals_follow_the_softmax(backend, dtype, slope):
    """By Pearson's test, over strata of several tiles, whose shift rises or stays."""
    module, case = backend
    rows, classes, strata = 4096 if case.is_interpreted else 2**15, 600, 2
    table = affine(case, classes, 8, dtype)
    table.bias.mul_(0.3).add_(slope * torch.arange(classes, device=case.device) / 3)
    hidden = table.matrix.new_zeros(rows, 8)
    spans = torch.tensor([301, 302], device=case.device).repeat(rows, 1)
    rivals = module.draw(hidden, table, spans, False, random_keys(strata, rows, case.device)).classes

    z = table.bias.cpu().double().index_fill(0, torch.tensor(301), -torch.inf)
    expected = rows * z.view(-1, strata).softmax(0).flatten()
    counts = rivals.cpu().flatten().bincount(minlength=classes)
    assert counts[301] == 0
    statistic, freedom = ((counts - expected) ** 2 / expected).nansum(), classes - 1 - strata
    assert abs(statistic - freedom) < 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("rows", "width", "each"), [(1, 1, 1), (300, 275, 3)])
def test_gather_and_scatter(backend, dtype, rows, width, each):
    module, case = backend
    table, own = affine(case, 150, width, dtype), affine(case, rows, width, dtype)
    links = Links(torch.randint(150, (rows, each), device=case.device), torch.randn(rows, each).to(own.bias))
    dense = own.bias.new_zeros(rows, 150).scatter_add(1, *links).double()
    scales = torch.randn_like(own.bias)

    total = table.new_zeros(150)
    for _ in range(2):
        module.scatter(total, links, own)
    assert relative_error(total.joined(), 2 * dense.T @ own.joined().double()) < tolerance(own.bias.dtype)
    out = own.new_empty(rows)
    module.gather(out, links, table)
    expected = dense @ table.joined().double()
    assert relative_error(out.joined(), expected) < tolerance(own.bias.dtype)
    expected += scales[:, None] * own.joined().double()
    module.gather(own, links, table, own, scales)
    assert relative_error(own.joined(), expected) < tolerance(dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (2500, 64), (433, 301)])
def test_gram_and_product(backend, dtype, rows, width):
    module, case = backend
    values = affine(case, rows, width, dtype)
    exact = values.joined().double()
    assert relative_error(module.gram(values, dtype), exact.T @ exact) < tolerance(dtype)

    square = 1e-9 * torch.randn(width + 1, width + 1).to(values.bias)  # far below the range of float16
    total = values.new_zeros(rows)
    for _ in range(2):
        module.add_product(total, values, square, dtype)
    assert relative_error(total.joined(), 2 * exact @ square.double()) < tolerance(dtype)
