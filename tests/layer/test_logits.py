"""Logits: they are never taken for features, they give the whole loss, and FX traces them."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import haframe_fast as hf
from haframe_fast import synthetic
from tests.layer.layers import CLASSES, FRAMES, WIDTH, frame_of
from tests.support import dense_loss, relative_error

LABELS = torch.tensor([0, 3, 6, 2])
TWICE = "logits of a FrameLinear or a frame.*applied twice"
STEPS = {
    "as they are": lambda logits: logits,
    "view": lambda logits: logits.view(2, 2, -1).transpose(0, 1).transpose(0, 1).reshape(4, -1),
    "detached": lambda logits: logits.detach(),
    "bfloat16": lambda logits: logits.bfloat16(),
    "float64": lambda logits: logits[None].double()[0],
    "clone": lambda logits: logits.clone(),
    "in place": lambda logits: logits.div_(2),
    "detached and cast": lambda logits: logits.detach().double(),
    "cast after other logits": lambda logits: (logits.half(), frame_of()(torch.randn(4, CLASSES)))[0],
}
SOURCES = {
    "layer": lambda frame: nn.Sequential(nn.Tanh(), hf.FrameLinear(WIDTH, frame)),
    "frame": lambda frame: nn.Sequential(nn.Linear(WIDTH, frame.dim), frame),
    "details": lambda frame: (
        lambda rows: hf.fixed_frame_loss(F.pad(rows, (0, 1)), LABELS, frame, details=True).logits
    ),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("source", "kind"), [*((each, "tree") for each in SOURCES), ("layer", "eigen")])
def test_the_frame_is_never_applied_twice(source, kind, step, mode):
    frame = frame_of(**FRAMES[kind])
    model, criterion = SOURCES[source](frame), hf.FixedFrameLoss(frame)
    with mode(), pytest.raises(ValueError, match=TWICE):
        criterion(STEPS[step](model(torch.randn(4, WIDTH))), LABELS)


@pytest.mark.parametrize(
    "step",
    [
        lambda logits: logits[[3, 2, 1, 0]] / 0.5,
        lambda logits: torch.stack([logits, logits]).mean(0).log_softmax(1),
        lambda logits: F.dropout(torch.cat([logits[2:], logits[:2]]).half()),
    ],
)
def test_training_finds_logits_behind_scaling_and_averaging(step):
    layer = hf.FrameLinear(WIDTH, frame_of())
    with pytest.raises(ValueError, match=TWICE):
        hf.FixedFrameLoss(layer.frame)(step(layer(torch.randn(4, WIDTH))), LABELS)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("run", [lambda layer: layer, partial(torch.compile, backend="aot_eager")])
def test_a_cast_of_the_logits_of_pixels_is_refused(run, mode):
    layer, labels = hf.FrameLinear(WIDTH, frame_of(), class_dim=1), torch.zeros(2, 3, 4).long()
    torch._dynamo.reset()
    with mode(), pytest.raises(ValueError, match=TWICE):
        hf.fixed_frame_loss(run(layer)(torch.randn(2, WIDTH, 3, 4)).half(), labels, layer.frame, class_dim=1)


def test_all_that_takes_features_refuses_logits():
    frame = frame_of(method="eigen")
    logits, targets = frame(torch.randn(4, CLASSES)), frame.similarity(LABELS)
    for call in (
        lambda: frame(logits),
        lambda: hf.fixed_frame_loss(logits, LABELS, frame.vectors()),
        lambda: hf.compat.GeneralSquareCosineSimilarityLoss(CLASSES)(frame.vectors(), logits, targets),
    ):
        with pytest.raises(ValueError, match=TWICE):
            call()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_features_beside_logits_and_made_from_them_pass(mode):
    frame, frozen = frame_of(), nn.Linear(CLASSES, CLASSES).requires_grad_(False)
    criterion, identity = hf.FixedFrameLoss(frame), hf.DenseFrame.from_vectors(torch.eye(CLASSES))
    features = torch.randn(4, CLASSES, requires_grad=True)
    with mode():
        logits = frame(features)
        assert type(logits) is torch.Tensor and b"haframe" not in pickle.dumps(logits.detach())
        for values in (
            features,
            frame.inverse(logits),
            frame.transpose(logits),
            frozen(logits),
            0 * features,
        ):
            identity(values), frame(values)
            assert (
                relative_error(criterion(values, LABELS), dense_loss(values, LABELS, frame.vectors(), 0.5))
                < 1e-5
            )


def test_values_that_came_back_through_the_frame_still_pass_as_features():
    frame, values = frame_of(), torch.randn(4, CLASSES)
    torch.testing.assert_close(frame(frame.inverse(values)), values)
    torch.testing.assert_close(frame.inverse(frame(values)), values)
    layer = hf.FrameLinear(WIDTH, frame, bias=False)
    layer.feature_weight.data.copy_(weight := layer.weight.clone())
    torch.testing.assert_close(layer.to_linear().weight, frame.vectors() @ weight)


def compiled(function):
    return torch.compile(function, backend="aot_eager")


COMPILED = {
    "view": lambda layer, loss, rows: loss(compiled(layer)(rows)[:]),
    "cast": lambda layer, loss, rows: loss(compiled(layer)(rows).half()),
    "cast of a second result": lambda layer, loss, rows: loss(
        compiled(lambda: (layer.feature_bias.cos(), layer(rows)))()[1].double()
    ),
    "loss alone": lambda layer, loss, rows: compiled(loss)(layer(rows).double()),
    "loss on a later call": lambda layer, loss, rows: [
        *map(compiled(loss), [torch.randn(4, CLASSES) * layer.feature_bias, layer(rows)])
    ],
    "two graphs": lambda layer, loss, rows: compiled(loss)(compiled(layer)(rows)),
    "one graph": lambda layer, loss, rows: compiled(lambda: loss(layer(rows).view(4, -1)))(),
    "cast in one graph": lambda layer, loss, rows: compiled(lambda: loss(layer(rows).double()))(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_code_is_refused_too(name, mode):
    if (name, mode) == ("cast in one graph", torch.no_grad):
        pytest.skip("while it is traced, such a cast has neither a node nor values")
    layer = hf.FrameLinear(WIDTH, frame_of(), class_dim=-1)  # as in an adopted model
    criterion = hf.FixedFrameLoss(layer.frame)
    torch._dynamo.reset()
    with mode(), pytest.raises((ValueError, RuntimeError), match=TWICE):
        COMPILED[name](layer, lambda features: criterion(features, LABELS), torch.randn(4, WIDTH))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_features_that_leave_a_compiled_graph_beside_logits_pass(mode):
    linear, rows = nn.Linear(WIDTH, CLASSES), torch.randn(4, WIDTH)
    for frame in (frame_of(), hf.DenseFrame.from_vectors(torch.eye(CLASSES))):
        torch._dynamo.reset()
        with mode():
            _, features = compiled(lambda frame: (frame(features := linear(rows)), features))(frame)
            loss = hf.fixed_frame_loss(features.double(), LABELS, frame)
        assert relative_error(loss, dense_loss(features, LABELS, frame.vectors(), 0.5)) < 1e-5


def loss_and_gradients(loss, *leaves):
    return loss, *torch.autograd.grad((loss * torch.arange(1, loss.numel() + 1).view_as(loss)).sum(), leaves)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 0.2, "beta": 2.0, "label_smoothing": 0.1, "ignore_index": 3, "reduction": "sum"},
        {"weight": torch.linspace(0.5, 2, CLASSES), "partial_labels": True, "reduction": "none"},
    ],
    ids=["plain", "sum", "none"],
)
@pytest.mark.parametrize("kind", ["tree", "eigen"])
def test_the_loss_from_logits_is_the_fused_loss(kind, options, soft):
    layer = hf.FrameLinear(WIDTH, frame_of(**FRAMES[kind]), **options)
    hidden = torch.randn(2, 2, WIDTH, requires_grad=True)
    labels = LABELS + 2 if layer.partial_labels else LABELS
    target = torch.randn(2, 2, CLASSES).softmax(-1) if soft else labels.view(2, 2)
    actual, expected = (
        loss_and_gradients(loss, hidden, *layer.parameters())
        for loss in (layer.loss_from_logits(layer(hidden), target), layer(hidden, target))
    )
    assert max(map(relative_error, actual, expected)) < 1e-5


@pytest.mark.parametrize("depth_bias", [0.0, 0.9])
def test_the_loss_from_logits_holds_on_large_trees_and_under_autocast(depth_bias):
    frame = hf.build_frame(synthetic.ragged_taxonomy(2000, depth_bias=depth_bias), gamma=3.0)
    layer, hidden, labels = hf.FrameLinear(WIDTH, frame), 3 * torch.randn(9, WIDTH), torch.randint(2000, (9,))
    expected = loss_and_gradients(layer(hidden, labels), *layer.parameters())
    for autocast, tolerance in [(False, 1e-5), (True, 0.02)]:
        with torch.autocast("cpu", enabled=autocast):
            loss = layer.loss_from_logits(layer(hidden), labels)
        assert loss.dtype == torch.float32
        assert max(map(relative_error, loss_and_gradients(loss, *layer.parameters()), expected)) < tolerance


def test_the_loss_from_logits_takes_any_logits_in_the_layers_class_dim():
    layer = hf.FrameLinear(WIDTH, frame_of(), alpha=0.0, class_dim=1)
    logits, labels = torch.randn(2, CLASSES, 3, CLASSES), torch.randint(CLASSES, (2, 3, CLASSES))
    for values, target in [(logits, labels), (logits[..., 0, 0], labels[:, 0, 0])]:
        actual = layer.loss_from_logits(values, target, reduction="none")
        torch.testing.assert_close(actual, F.cross_entropy(values, target, reduction="none"))
    assert layer.reduction == "mean"


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, -1e4])
def test_the_loss_from_logits_refuses_a_mask(mask):
    layer = hf.FrameLinear(WIDTH, frame_of(), alpha=0.0)
    logits = 1e3 * layer(torch.randn(4, WIDTH))
    torch.testing.assert_close(layer.loss_from_logits(logits, LABELS), F.cross_entropy(logits, LABELS))
    with pytest.raises(RuntimeError, match="masked.*F.cross_entropy"):
        layer.loss_from_logits((logits / 100).index_fill(1, torch.tensor(1), mask), LABELS)


def test_the_loss_from_logits_refuses_a_softmax_that_changes_it():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of()), torch.randn(4, WIDTH)
    for step in (F.softmax, F.log_softmax):
        with pytest.raises(ValueError, match="output of a softmax"):
            layer.loss_from_logits(step(layer(hidden), 1), LABELS)
    layer.alpha = 0.0
    torch.testing.assert_close(
        layer.loss_from_logits(layer(hidden).log_softmax(1), LABELS), layer(hidden, LABELS)
    )


def test_the_marks_add_no_graph():
    layer, graphs = hf.FrameLinear(WIDTH, frame_of()), []
    criterion = hf.FixedFrameLoss(layer.frame)
    torch._dynamo.reset()
    for module, *inputs in [(layer, torch.randn(4, WIDTH)), (criterion, torch.randn(4, CLASSES), LABELS)]:
        run = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(2):
            torch.testing.assert_close(run(*inputs), module(*inputs))
    assert len(graphs) == 2


def test_the_loss_from_logits_compiles():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of()), torch.randn(4, WIDTH)
    step = torch.compile(
        lambda: layer.loss_from_logits(layer(hidden), LABELS), fullgraph=True, backend="aot_eager"
    )
    actual, expected = (
        loss_and_gradients(loss, *layer.parameters()) for loss in (step(), layer(hidden, LABELS))
    )
    assert max(map(relative_error, actual, expected)) < 1e-5
    torch._dynamo.reset()


@pytest.mark.parametrize(
    "frame", [frame_of(**FRAMES["wide"]), hf.simplex_etf(CLASSES)], ids=["wide", "simplex"]
)
def test_logits_that_hide_some_features_give_no_cosine_term(frame):
    layer, hidden = hf.FrameLinear(WIDTH, frame), torch.randn(4, WIDTH)
    with pytest.raises(ValueError, match=r"call layer\(hidden, target\), build the frame with dim=[67]"):
        layer.loss_from_logits(layer(hidden), LABELS)
    layer.alpha = 0.0
    torch.testing.assert_close(layer.loss_from_logits(layer(hidden), LABELS), layer(hidden, LABELS))


class Network(nn.Module):
    def __init__(self, frame):
        super().__init__()
        self.fc, self.frame, self.criterion = hf.FrameLinear(WIDTH, frame), frame, hf.FixedFrameLoss(frame)
        self.head = nn.Linear(WIDTH, frame.dim)

    def forward(self, hidden, labels):
        by_class, features = F.linear(hidden, self.fc.weight, self.fc.bias), self.head(hidden)
        losses = self.fc(hidden, labels) + self.criterion(features, labels)
        return self.fc(hidden.tanh()), self.frame(features), by_class, losses


@pytest.mark.parametrize("kind", ["tree", "wide"])
def test_fx_records_the_layer_the_frame_and_the_loss_as_calls(kind):
    model, hidden = Network(frame_of(**FRAMES[kind])), torch.randn(4, WIDTH)
    traced = fx.symbolic_trace(model)
    assert {"fc", "frame", "criterion"} <= {node.target for node in traced.graph.find_nodes(op="call_module")}
    torch.testing.assert_close(traced(hidden, LABELS), model(hidden, LABELS))
    assert set(traced.parameters()) == set(model.parameters())


def test_fx_traces_a_layer_alone_and_runs_its_hooks_once():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of()), torch.randn(4, WIDTH)
    traced = fx.symbolic_trace(layer)
    torch.testing.assert_close(
        (traced(hidden), traced(hidden, LABELS)), (layer(hidden), layer(hidden, LABELS))
    )
    layer.register_forward_hook(lambda module, inputs, logits: logits / 2)
    torch.testing.assert_close(fx.symbolic_trace(nn.Sequential(layer))(hidden), layer(hidden))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_traces_the_logits_alike_with_and_without_gradients():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of()), torch.randn(4, WIDTH)
    torch.testing.assert_close(torch.jit.trace(layer, hidden)(2 * hidden), layer(2 * hidden))
