"""Randomness, autograd, the compiler and parallel training, and when the exact path is taken."""

import copy
import os
import pickle
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import drawn
from haframe_fast.ops import self_check
from haframe_fast.ops.drawn_costs import draws_are_faster
from tests.contract.cases import GPU, Case
from tests.drawn.cases import CPU, always_drawing, exact_step, make_layer, step
from tests.support import assert_same_results, relative_error, run_page


def batch(rows=11, width=5, classes=37):
    return torch.randn(rows, width), torch.randint(classes, (rows,))


def seeded(seed, *arguments, **options):
    torch.manual_seed(seed)
    return step(*arguments, **options)


class Operators(TorchDispatchMode):
    """Keeps the arguments of each operator's last call."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function.name()] = args
        return function(*args, **kwargs or {})


def is_drawn(layer, hidden, target):
    with Operators() as seen:
        layer(hidden, target)
    return "haframe_fast::drawn_loss" in seen.calls


@pytest.mark.usefixtures("drawing")
class TestDrawing:
    def test_a_seed_repeats_a_step_on_any_number_of_threads(self):
        layer, inputs = make_layer(CPU, classes=3000, width=70), batch(200, 70, 3000)
        first, threads = seeded(1, layer, *inputs), torch.get_num_threads()
        assert_same_results(seeded(1, layer, *inputs), first, 0)
        try:
            torch.set_num_threads(3)
            assert_same_results(seeded(1, layer, *inputs), first, 1e-6)  # torch's own sums may differ
        finally:
            torch.set_num_threads(threads)
        loss, *grads = step(layer, *inputs)
        assert loss == first[0] and min(map(relative_error, grads, first[1:])) > 0.01

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing_changes_no_draw(self, reentrant):
        layer, (hidden, labels) = make_layer(CPU, reduction="none"), batch()

        def body(hidden):
            return nn.functional.dropout(layer(hidden, labels)).sum()

        def two_steps(run):
            torch.manual_seed(1)
            leaf = hidden.clone().requires_grad_()
            layer.zero_grad()
            for _ in range(2):
                run(leaf).backward()
            return leaf.grad, layer.feature_weight.grad

        checkpointed = two_steps(lambda leaf: checkpoint(body, leaf, use_reentrant=reentrant))
        assert_same_results(checkpointed, two_steps(body), 0)

    def test_evaluation_is_exact_and_leaves_the_random_state(self):
        layer, inputs = make_layer(CPU).eval(), batch()
        state = torch.get_rng_state()
        with torch.no_grad():
            assert not is_drawn(layer, *inputs)
        assert torch.equal(torch.get_rng_state(), state)

    def test_a_run_can_switch_at_any_step(self):
        layer, inputs = make_layer(CPU), batch()
        state = copy.deepcopy(layer.state_dict())
        assert is_drawn(layer, *inputs) and is_drawn(pickle.loads(pickle.dumps(layer)), *inputs)
        layer.draws = None
        assert not is_drawn(layer, *inputs)
        torch.testing.assert_close(layer.state_dict(), state)

    def test_a_second_backward_gives_the_same_and_a_second_derivative_is_refused(self):
        layer, (hidden, labels) = make_layer(CPU), batch()
        leaves = [hidden.requires_grad_(), *layer.parameters()]
        loss = layer(hidden, labels)
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        layer.alpha = 0.9
        assert_same_results(torch.autograd.grad(loss, leaves, retain_graph=True), first, 0)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(loss, leaves, create_graph=True)

    def test_frozen_parts(self):
        layer, (hidden, labels) = make_layer(CPU, draws=37), batch()
        _, of_hidden, of_matrix, _ = exact_step(CPU, layer, hidden, labels)
        layer(hidden, labels).backward()
        assert relative_error(layer.feature_weight.grad, of_matrix) < 1e-5
        loss = layer.requires_grad_(False)(hidden.requires_grad_(), labels)
        with Operators() as seen:
            loss.backward()
        assert "haframe_fast::drawn_grads" not in seen.calls
        assert relative_error(hidden.grad, of_hidden) < 1e-5

    def test_strided_tensors(self):
        layer = make_layer(CPU, draws=37, reduction="none", weight=(0.5 + torch.rand(74))[::2])
        layer.feature_weight.data = layer.feature_weight.data.T.contiguous().T
        inputs = torch.randn(5, 11).T, torch.randint(37, (22,))[::2], torch.tensor(3.0).expand(11)
        assert_same_results(step(layer, *inputs), exact_step(CPU, layer, *inputs), 1e-5)

    @pytest.mark.parametrize(("name", "shape"), [("feature_weight", (36, 5)), ("feature_bias", (36,))])
    def test_a_parameter_of_another_shape_is_refused(self, name, shape):
        layer = make_layer(CPU)
        setattr(layer, name, nn.Parameter(torch.zeros(shape)))
        with pytest.raises(ValueError, match=rf"expected a {name} of shape \(37,"):
            layer(*batch())

    def test_what_draws_cannot_speed_up_is_exact(self):
        hidden, labels = batch()
        assert not is_drawn(make_layer(CPU), hidden, torch.rand(11, 37).softmax(1))
        assert not is_drawn(make_layer(Case("cpu", "narrow")), hidden, labels)

    def test_ancestor_labels_of_an_ontology_are_exact(self):
        edges = [
            ("all", "pet"),
            ("all", "wild"),
            ("pet", "cat"),
            ("pet", "dog"),
            ("wild", "fox"),
            ("wild", "owl"),
            ("wild", "cat"),
        ]
        frame = hf.build_frame(hf.Taxonomy.from_edges(edges), gamma=2.0)
        layer, inputs = hf.FrameLinear(5, frame, draws=2), batch(classes=4)
        assert is_drawn(layer, *inputs)
        layer.partial_labels = True
        assert not is_drawn(layer, *inputs)

    def test_the_operators_pass_opcheck(self):
        layer, (hidden, labels) = make_layer(CPU, label_smoothing=0.1), batch()
        with Operators() as seen:
            step(layer, hidden, labels)
        torch.library.opcheck(torch.ops.haframe_fast.drawn_loss, seen.calls["haframe_fast::drawn_loss"])
        with torch.no_grad():
            arguments = seen.calls["haframe_fast::drawn_grads"]
            checks = ("test_schema", "test_faketensor")
            torch.library.opcheck(torch.ops.haframe_fast.drawn_grads, arguments, test_utils=checks)


@pytest.mark.parametrize("broken", [None, "draw", "gather", "scatter"])
def test_the_self_check_passes_the_kernels_and_catches_wrong_ones(broken, drawing, monkeypatch):
    case = Case("triton", "tree", GPU).require()
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", {case.device})
    monkeypatch.setattr(self_check, "_faults", {})
    layer, inputs = make_layer(case), [tensor.to(case.device) for tensor in batch()]
    if broken is None:
        assert relative_error(step(layer, *inputs)[0], exact_step(case, layer, *inputs)[0]) < 1e-5
        assert list(self_check._faults.values()) == [None]
        return
    kernels, reference = drawn.load("triton"), drawn.load("reference")
    wrong = {
        "draw": lambda *given: reference.draw(*given)._replace(classes=reference.draw(*given).classes % 48),
        "gather": lambda out, links, table, *own: reference.gather(out, links, table),
        "scatter": lambda total, links, rows: None,
    }
    for name in wrong:
        monkeypatch.setattr(kernels, name, wrong[name] if name == broken else getattr(reference, name))
    with pytest.raises(hf.BackendError, match=f"its {broken} differs"):
        step(layer, *inputs)


@pytest.fixture(scope="module")
def large_layer():
    frame = hf.build_frame(synthetic.ranked_taxonomy(10_000), gamma=3.0)
    return hf.FrameLinear(32, frame, draws=8)


def test_many_rows_are_drawn_and_few_are_not(large_layer):
    assert is_drawn(large_layer, *batch(2048, 32, 10_000))
    for rows in (0, 32):
        assert not is_drawn(large_layer, *batch(rows, 32, 10_000))


@pytest.mark.parametrize(
    ("rows", "classes", "width", "draws", "levels", "expected"),
    [
        (4096, 57_708, 256, 32, 18, True),
        (1024, 57_708, 256, 32, 18, True),
        (256, 57_708, 256, 32, 18, False),
        (2048, 1_000_000, 128, 32, 7, True),
        (4096, 100, 256, 32, 5, False),
        (2048, 10_000, 64, 32, 5000, False),
        (10**6, 10_000, 256, 10_001, 7, False),
    ],
)
def test_the_rule(rows, classes, width, draws, levels, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    matrix = torch.empty(classes, width, device="meta", requires_grad=True)
    assert draws_are_faster(rows, matrix, torch.float32, draws, levels, False) == expected


@pytest.mark.slow
def test_a_compiled_step_draws_anew_and_follows_the_seed(large_layer):
    torch.compiler.reset()
    compiled, inputs = torch.compile(large_layer, fullgraph=True), batch(2048, 32, 10_000)
    first = seeded(1, large_layer, *inputs, run=compiled)
    assert_same_results(seeded(1, large_layer, *inputs, run=compiled), first, 0)
    second, eager = step(large_layer, *inputs, run=compiled), step(large_layer, *inputs)
    assert relative_error(first[0], eager[0]) < 1e-6
    noise = relative_error(second[2], first[2])
    assert 0.01 < noise < 0.5 and relative_error(first[2], eager[2]) == pytest.approx(noise, rel=0.2)
    for rows in (3000, 16):  # with symbolic sizes, on either side of the rule
        inputs = batch(rows, 32, 10_000)
        assert relative_error(step(large_layer, *inputs, run=compiled)[0], large_layer(*inputs)) < 1e-6


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew(drawing):
    layer = make_layer(Case("auto", "tree", "cuda"), classes=3000, width=64)
    inputs = [tensor.cuda() for tensor in batch(256, 64, 3000)]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step(layer, *inputs)[0]
    with torch.cuda.graph(graph, stream=stream):
        loss, hidden_grad, *_ = step(layer, *inputs)
    graph.replay()
    first = hidden_grad.clone()
    graph.replay()
    assert relative_error(loss, expected) < 1e-5 and relative_error(hidden_grad, first) > 0.01


def run_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(0)
    layer, (hidden, labels) = make_layer(CPU, draws=37), batch(10)
    expected = exact_step(CPU, layer, hidden, labels)[2:]
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(layer))
    sharded = fully_shard(layer, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    with always_drawing():
        for model in (replicated, sharded):
            model(hidden[rank::2], labels[rank::2]).backward()
    assert_same_results([each.grad for each in replicated.parameters()], expected, 1e-5)
    assert_same_results([each.grad.full_tensor() for each in sharded.parameters()], expected, 1e-5)
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp_match_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def test_the_page_runs_and_draws():
    page = run_page("docs/draws.md")
    page["layer"].draws = 32
    assert is_drawn(page["layer"], page["hidden"], page["labels"])
