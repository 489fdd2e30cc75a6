"""The fused layer against a float64 Linear in front of the loss's definition."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import haframe_fast as hf
from haframe_fast.ops.chunks import default_chunk_size, even_chunks
from tests.contract.cases import CASES, HALF_TYPES, Case
from tests.support import assert_within_contract, dense_loss, relative_error

CLASSES, WIDTH, ROWS = 37, 6, 11
CPU_TREE = Case("cpu", "tree")


def make(case=CPU_TREE, **options):
    options = {"alpha": 0.3, "chunk_size": 4} | options
    return hf.FrameLinear(WIDTH, case.frame(CLASSES), backend=case.backend, **options)


def batch(case=CPU_TREE, soft=False, rows=ROWS):
    target = (3 * torch.randn(rows, CLASSES)).softmax(1) if soft else torch.randint(CLASSES, (rows,))
    if not soft:
        target[2::5] = -100
    return 2 * torch.randn(rows, WIDTH, device=case.device), target.to(case.device)


def results(loss_of, hidden, parameters, upstream=None):
    hidden = hidden.detach().requires_grad_()
    loss = loss_of(hidden)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    return loss.detach(), *torch.autograd.grad(loss, [hidden, *parameters], upstream)


def exact(layer, case, hidden, target, upstream=None, **options):
    parameters = [value.detach().cpu().double().requires_grad_() for value in layer.parameters()]
    vectors, options = case.vectors(CLASSES), {"alpha": layer.alpha} | options
    return results(
        lambda rows: dense_loss(F.linear(rows, *parameters), target.cpu(), vectors, **options),
        hidden.cpu().double(),
        parameters,
        upstream,
    )


def unfused(layer, target):
    return lambda rows: layer.criterion(F.linear(rows, *layer.parameters()), target)


def assert_all_within_contract(actual, expected, dtype=torch.float32):
    for value, wanted in zip(actual, expected, strict=True):
        assert_within_contract(value, wanted, dtype)


OPTIONS = {
    "plain": {},
    "sum": {"reduction": "sum", "beta": 0.5, "label_smoothing": 0.1},
    "weighted": {"weight": torch.linspace(0.2, 3, CLASSES), "label_smoothing": 0.2},
    "none": {"reduction": "none", "weight": torch.linspace(0.2, 3, CLASSES)},
}


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_the_definition(case, name, soft):
    if (case.backend, case.device) == ("triton", "cpu") and (name, soft) != ("none", False):
        pytest.skip("Triton's interpreter is slow, and one setting reaches all of the layer's code")
    options = OPTIONS[name]
    layer, (hidden, target) = make(case.require(), bias=name != "sum", **options), batch(case, soft)
    upstream = torch.randn(ROWS) if name == "none" else torch.tensor(1.7)
    actual = results(lambda rows: layer(rows, target), hidden, layer.parameters(), upstream)
    assert_all_within_contract(actual, exact(layer, case, hidden, target, upstream, **options))


@pytest.mark.parametrize("chunk_size", [1, ROWS - 1, ROWS, None])
@pytest.mark.parametrize("name", ["weighted", "none"])
def test_any_chunk_size_and_leading_dimensions(name, chunk_size):
    layer, (hidden, target) = make(chunk_size=chunk_size, **OPTIONS[name]), batch()
    actual = results(
        lambda x: layer(x.T.contiguous().T[None], target[None]).squeeze(), hidden, layer.parameters()
    )
    assert_all_within_contract(actual, exact(layer, CPU_TREE, hidden, target, **OPTIONS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tree", "narrow"])
def test_inductor_takes_any_rows_under_autocast(kind):
    case = Case("cpu", kind)
    layer = make(case)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows in (ROWS, 14, 3):
        hidden, target = batch(rows=rows)
        actual, expected = (
            results(torch.autocast("cpu")(lambda x, run=run, y=target: run(x, y)), hidden, layer.parameters())
            for run in (compiled, layer)
        )
        assert max(map(relative_error, actual, expected)) < 0.01
    top_k = torch.compile(layer.top_k, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(top_k(hidden, 2), layer.top_k(hidden, 2))
    torch._dynamo.reset()


@pytest.mark.slow
def test_the_logits_export_without_folding():
    layer, hidden = make(), torch.randn(5, WIDTH)
    program = torch.export.export(layer, (hidden[:2],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert "haframe_fast" not in program.graph_module.code
    torch.testing.assert_close(program.module()(hidden), layer(hidden))


@pytest.mark.parametrize(("reduction", "chunk_size"), [("mean", 4), ("none", 4), ("mean", None)])
def test_it_compiles_into_one_graph(reduction, chunk_size):
    layer, (hidden, target) = make(reduction=reduction, chunk_size=chunk_size), batch()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    upstream = torch.randn(ROWS if reduction == "none" else ())
    for alpha in (0.3, 0.1):
        layer.alpha = alpha
        with torch._dynamo.config.patch(error_on_recompile=alpha == 0.1):
            actual = results(lambda rows: compiled(rows, target), hidden, layer.parameters(), upstream)
        expected = exact(layer, CPU_TREE, hidden, target, upstream, reduction=reduction)
        assert_all_within_contract(actual, expected)
    torch.testing.assert_close(compiled(hidden), layer(hidden))
    torch._dynamo.reset()


def test_top_k_gives_the_best_of_the_softmax():
    layer, hidden = make(), torch.randn(3, 5, WIDTH)
    labels, probabilities = layer.top_k(hidden, 4)
    expected = layer.to_linear()(hidden).softmax(-1).topk(4)
    assert torch.equal(labels, expected.indices)
    torch.testing.assert_close(probabilities, expected.values)


@pytest.mark.parametrize("kind", ["tree", "eigen"])
@pytest.mark.parametrize("name", OPTIONS)
def test_ancestor_labels_equal_the_unfused_loss(name, kind):
    frame = hf.build_frame(CPU_TREE.frame(CLASSES).taxonomy, gamma=2.0, method=kind)
    layer = hf.FrameLinear(WIDTH, frame, partial_labels=True, chunk_size=3, **OPTIONS[name]).double()
    hidden, target = batch()
    target[::3] = CLASSES + torch.arange(4)
    actual = results(lambda rows: layer(rows, target), hidden.double(), layer.parameters())
    expected = results(unfused(layer, target), hidden.double(), layer.parameters())
    assert_all_within_contract(actual, expected, torch.float64)


@pytest.mark.parametrize("soft", [False, True])
def test_class_dim_works_as_in_cross_entropy(soft):
    layer, hidden = make(class_dim=1, alpha=0.0, reduction="none"), torch.randn(2, WIDTH, 3, WIDTH)
    target = torch.randn(2, CLASSES, 3, WIDTH).softmax(1) if soft else torch.randint(CLASSES, (2, 3, WIDTH))
    actual = results(lambda rows: layer(rows, target), hidden, layer.parameters())
    expected = results(
        lambda rows: F.cross_entropy(layer(rows), target, reduction="none"), hidden, layer.parameters()
    )
    assert_all_within_contract(actual, expected)
    assert torch.equal(layer.top_k(hidden, 2).labels, layer(hidden).topk(2, dim=1).indices)
    layer.class_dim = None
    with pytest.raises(ValueError, match="class_dim=1"):
        layer(hidden[..., :2])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "case", [CPU_TREE, Case("cpu", "wide"), pytest.param(Case("cuda", "tree", "cuda"), marks=pytest.mark.gpu)]
)
def test_half_types_lose_no_more_than_the_unfused_layer(case, dtype, autocast, reduction):
    layer, (hidden, target) = make(case.require(), reduction=reduction, chunk_size=2), batch(case, rows=201)
    if not autocast:
        layer, hidden = layer.to(dtype), hidden.to(dtype)
    upstream = torch.randn(201) if reduction == "none" else torch.tensor(1024.0)
    expected = exact(layer, case, hidden, target, upstream, reduction=reduction)
    ours, theirs = (
        results(torch.autocast(case.device, dtype, autocast)(loss_of), hidden, layer.parameters(), upstream)
        for loss_of in (lambda rows: layer(rows, target), unfused(layer, target))
    )
    for value, other, wanted in zip(ours, theirs, expected):
        assert value.dtype == other.dtype
        assert relative_error(value, wanted) <= 2 * relative_error(other, wanted) + 1e-6


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_float16_keeps_tiny_and_huge_gradients(scale):
    weight = torch.full((CLASSES,), scale)
    layer, (hidden, target) = make(weight=weight, reduction="sum"), batch()
    actual = results(
        torch.autocast("cpu", torch.float16)(lambda x: layer(x, target)), hidden, layer.parameters()
    )
    expected = exact(layer, CPU_TREE, hidden, target, weight=weight, reduction="sum")
    assert max(map(relative_error, actual, expected)) < 2e-3


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_may_be_repeated_checkpointed_and_follow_a_new_alpha(reduction):
    layer, (hidden, target) = make(reduction=reduction), batch()
    expected = exact(layer, CPU_TREE, hidden, target, reduction=reduction)
    checkpointed = results(
        lambda x: checkpoint(layer, x, target, use_reentrant=False), hidden, layer.parameters()
    )
    assert_all_within_contract(checkpointed, expected)
    loss = layer(hidden.requires_grad_(), target).sum()
    layer.alpha = 0.9
    (3 * loss).backward(retain_graph=True)
    (-2 * loss).backward()
    assert_all_within_contract([leaf.grad for leaf in (hidden, *layer.parameters())], expected[1:])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(layer(hidden, target).sum(), hidden, create_graph=True)


def test_forward_mode_is_refused():
    layer, (hidden, target) = make(), batch()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        layer(torch.autograd.forward_ad.make_dual(hidden, hidden), target)
    with pytest.raises(RuntimeError, match="torch.func"):
        torch.func.grad(lambda rows: layer(rows, target))(hidden)


def profile(step):
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    return profiler.events()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [0, 1])
def test_what_is_frozen_costs_no_product(frozen, reduction):
    layer, (hidden, target) = make(chunk_size=6, reduction=reduction), batch()
    expected = exact(layer, CPU_TREE, hidden, target, reduction=reduction)[1:]
    leaves = [hidden.requires_grad_(), *layer.parameters()]
    leaves[frozen].requires_grad_(False)
    events = profile(lambda: layer(hidden, target).sum().backward())
    assert [event.name for event in events].count("aten::addmm_") == 2  # one for each chunk
    assert leaves.pop(frozen).grad is None
    assert_all_within_contract([leaf.grad for leaf in leaves], expected[:frozen] + expected[frozen + 1 :])
    with torch.inference_mode():
        assert "aten::addmm_" not in [event.name for event in profile(lambda: layer(hidden, target))]


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("name", ["weighted", "none"])
def test_no_tensor_has_all_rows_and_classes(name, soft):
    layer, (hidden, target) = make(chunk_size=100, **OPTIONS[name]), batch(soft=soft, rows=1000)
    events = profile(
        lambda: (layer(hidden.requires_grad_(), target).sum().backward(), layer.top_k(hidden, 1))
    )
    sizes = [event.self_cpu_memory_usage for event in events if event.name.startswith("aten::")]
    assert 100 * CLASSES * 4 <= max(sizes) <= hidden.nbytes


@pytest.mark.parametrize("rows", [0, 9])
def test_a_batch_with_nothing_to_count(rows):
    layer, target = make(), torch.full((rows,), -100)
    loss, *grads = results(lambda x: layer(x, target), torch.randn(rows, WIDTH), layer.parameters())
    assert loss.isnan() and not any(grad.any() for grad in grads)
    assert layer.top_k(torch.randn(rows, WIDTH), 2).labels.shape == (rows, 2)


@pytest.mark.parametrize("frame_too", [False, True])
@pytest.mark.parametrize("kind", ["tree", "narrow"])
def test_it_is_made_on_the_meta_device(kind, frame_too):
    case, weight = Case("cpu", kind), torch.linspace(1, 2, CLASSES)
    frame, (hidden, target) = case.frame(CLASSES), batch()
    with torch.device("meta"):
        layer = hf.FrameLinear(WIDTH, frame.to("meta") if frame_too else frame, weight=weight)
    assert all(parameter.is_meta for parameter in layer.parameters())
    assigned = copy.deepcopy(layer)
    layer.to_empty(device="cpu").reset_parameters()
    assigned.load_state_dict(layer.state_dict(), assign=True)
    expected = exact(layer, case, hidden, target, weight=weight)
    for each in (layer, assigned):
        assert_all_within_contract(
            results(lambda x, each=each: each(x, target), hidden, each.parameters()), expected
        )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_operator_passes_opcheck(reduction, monkeypatch):
    layer, (hidden, target), calls = make(reduction=reduction), batch(), []
    operator = torch.ops.haframe_fast.linear_loss
    with monkeypatch.context() as patch:
        patch.setattr("haframe_fast.ops.dispatch.is_direct", lambda *tensors: False)
        patch.setattr(
            torch.ops.haframe_fast, "linear_loss", lambda *call: calls.append(call) or operator(*call)
        )
        layer(hidden.requires_grad_(), target)
    assert set(torch.library.opcheck(operator.default, calls[0]).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_labels_and_alpha():
    case = Case("cuda", "tree", "cuda").require()
    layer, (hidden, target), graph = make(case), batch(case), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        results(lambda rows: layer(rows, target), hidden, layer.parameters())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        actual = results(lambda rows: layer(rows, target), hidden, layer.parameters())
    target.copy_(batch(case)[1])
    layer.alpha = 0.1
    graph.replay()
    assert_all_within_contract(actual, exact(layer, case, hidden, target))


def test_chunks_are_even_and_bounded():
    assert even_chunks(10, 4) == [slice(0, 4), slice(4, 7), slice(7, 10)]
    assert 2 * 4 * 10**6 * default_chunk_size(10**6, torch.float32, torch.device("cpu")) < 1e9


def test_bad_input_is_named():
    layer, (hidden, target) = make(), batch()
    for call, error, message in [
        (lambda: layer(hidden[:, :5], target), ValueError, r"hidden of shape \(\.\.\., 6\), got \(11, 5\)"),
        (lambda: layer(hidden.double()), TypeError, "float32, got torch.float64"),
        (lambda: layer(hidden, target[:3]), ValueError, r"labels of shape \(11,\)"),
        (lambda: layer(hidden, target.clamp_min(99)), IndexError, "label 99"),
        (lambda: layer.top_k(hidden, 38), ValueError, "k from 1 to 37"),
        (lambda: make(chunk_size=0), ValueError, "chunk_size of at least 1"),
        (lambda: hf.FrameLinear(WIDTH, CLASSES), TypeError, "expected a frame, got int"),
    ]:
        with pytest.raises(error, match=message):
            call()
