"""`layer.weight` and `layer.bias` against those of the Linear that the layer stands for."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.loss import class_view
from tests.layer.layers import CLASSES, FRAMES, WIDTH, frame_of

VALUES = torch.arange(CLASSES * WIDTH).view(CLASSES, WIDTH).sin()


def pair(kind="tree", **options):
    linear = nn.Linear(WIDTH, CLASSES, **options)
    return hf.FrameLinear.from_linear(linear, frame_of(**FRAMES[kind])), linear


def through_save(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@torch.inference_mode(False)
def copied_to_a_linear(module):
    other = nn.Linear(WIDTH, CLASSES)
    other.load_state_dict({"weight": module.weight, "bias": module.bias})
    other.bias.data = module.bias.data[:]
    return other.weight * other.bias[:, None]


READS = {
    "whole": lambda module: module.weight,
    "bias": lambda module: module.bias,
    "row": lambda module: module.weight[2],
    "rows": lambda module: module.weight[[4, 1]],
    "loop": lambda module: [row.norm() for row in module.weight],
    "views": lambda module: module.weight.T[1:, ::2].reshape(-1),
    "cast": lambda module: module.weight.data.to(torch.float64).float().contiguous(),
    "joined": lambda module: torch.cat([module.weight, module.bias[:, None]], 1),
    "item": lambda module: torch.tensor(module.bias[3].item()),
    "text": lambda module: torch.tensor(float(f"{module.bias[3]:.3f}")),
    "list": lambda module: torch.tensor(module.weight.tolist()),
    "numpy": lambda module: torch.tensor(np.asarray(module.weight.detach().cpu())),
    "pickle": lambda module: pickle.loads(pickle.dumps(module.weight)),
    "save": lambda module: through_save(module.weight.data),
    "deepcopy": lambda module: copy.deepcopy(module.weight),
    "parameter": lambda module: nn.Parameter(module.weight.clone()),
    "loaded": copied_to_a_linear,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READS)
def test_a_read_gives_what_a_linear_gives(name, mode):
    layer, linear = pair()
    with mode():
        torch.testing.assert_close(READS[name](layer), READS[name](linear))


WRITES = [
    "m.weight = nn.Parameter(VALUES.clone())",
    "m.bias = nn.Parameter(VALUES[:, 0].clone())",
    "m.bias = None",
    "m.weight.data = VALUES.clone()",
    "m.weight.data *= 2",
    "old = m.bias; m.bias = None; m.bias = old",
    "old = m.weight; m.weight = nn.Parameter(VALUES.clone()); old.data.mul_(2); m.weight = old",
    "old = m.weight.data; m.weight.data = VALUES.clone(); m.weight.data = old",
    "held = m.weight; m.weight.data = VALUES.clone(); held.data.mul_(2)",
    "torch.func.functional_call(m, {'weight': VALUES}, VALUES)",
    "m.weight.data.normal_(0, 0.02)",
    "m.weight.data.mul_(3).add_(1)",
    "m.bias.data.fill_(-4.6)",
    "m.bias.detach().zero_()",
    "nn.init.xavier_uniform_(m.weight)",
    "nn.init.kaiming_normal_(m.weight)",
    "nn.init.trunc_normal_(m.weight, std=0.02)",
    "nn.init.orthogonal_(m.weight)",
    "nn.init.eye_(m.weight)",
    "nn.init.zeros_(m.weight)",
    "nn.init.constant_(m.bias, -2.0)",
    "m.bias.data[3] = 5.0",
    "m.weight.data[[0, 5]] = VALUES[:2]",
    "m.weight.data[VALUES > 0] = 0",
    "m.weight.data[1], m.weight.data[2] = VALUES[0], m.weight.data[3]",
    "m.weight.data.view(-1)[::5].fill_(1)",
    "m.weight.data.T[2].neg_()",
    "for row in m.weight.data: row /= row.norm()",
    "with torch.no_grad(): m.weight[:, 0] += m.bias",
    "with torch.no_grad(): torch.add(VALUES, 1, out=m.weight)",
    "with torch.no_grad(): torch._foreach_mul_([m.weight, m.bias], 0.5)",
    "with torch.inference_mode(): m.weight.copy_(VALUES)",
]


@pytest.mark.parametrize("kind", ["tree", "wide"])
@pytest.mark.parametrize("code", WRITES)
def test_a_write_does_what_it_does_to_a_linear(code, kind):
    (layer, linear), hidden = pair(kind), torch.randn(5, WIDTH)
    parameter = layer.feature_weight
    for module in (layer, linear):
        torch.manual_seed(1)
        exec(code, globals(), {"m": module})
    torch.testing.assert_close(layer(hidden), linear(hidden), atol=2e-5, rtol=1e-5)
    assert layer.feature_weight is parameter  # which an optimiser may hold


def as_function(code):
    exec(f"def write(m):\n    {code}", globals(), names := {})
    torch._dynamo.reset()
    return names["write"]


@pytest.mark.parametrize(
    "code",
    [
        "with torch.no_grad(): m.weight.clamp_(-0.1, 0.1)",
        "with torch.no_grad(): m.weight[:, 0] += m.bias",
        "with torch.no_grad(): torch._foreach_mul_([m.weight, m.bias], 0.5)",
        "m.weight.data.T[2].neg_()",
        "nn.init.constant_(m.bias, -2.0)",
    ],
)
def test_a_write_in_compiled_code_takes_effect_or_is_refused_in_a_full_graph(code):
    (layer, linear), hidden = pair(), torch.randn(5, WIDTH)
    with pytest.raises(RuntimeError, match="write outside the compiled code"):
        torch.compile(as_function(code), backend="aot_eager", fullgraph=True)(layer)
    torch.compile(as_function(code), backend="aot_eager")(layer)
    as_function(code)(linear)
    torch.testing.assert_close(layer(hidden), linear(hidden))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("m.weight.grad", "feature_weight.grad"),
        ("m.bias.grad = None", "feature_bias.grad"),
        ("m.weight.register_hook(print)", "no gradient of its own"),
        ("torch.optim.SGD([m.weight], 0.1)", r"optimise layer.parameters\(\)"),
        ("m.weight.detach().numpy()[0] = 1", "read-only"),
        ("nn.Parameter(m.weight.data)", r"\.clone\(\)"),
        ("m.weight.data.t_()", r"\.clone\(\)"),
        ("m.weight.data.view(torch.int32).zero_()", r"\.clone\(\)"),
        ("safetensors.torch.save({'weight': m.weight.data})", r"\.clone\(\)"),
        ("m.bias.data[0] = -math.inf", "finite.*mask the logits"),
        ("m.bias.data[0] = -1e9", "too large beside the others"),
        ("m.weight = VALUES.T", r"shape \(7, 6\), got \(6, 7\)"),
        ("m.weight = torch.ones(CLASSES)", "layer.criterion.weight"),
        ("m.weight = None", "a tensor, got NoneType"),
    ],
)
def test_what_cannot_take_effect_raises_an_error_and_changes_nothing(code, message):
    layer, _ = pair()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        exec(code, globals() | {"safetensors": safetensors}, {"m": layer})
    torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0)


def test_a_simplex_takes_only_what_it_can_give():
    layer = hf.FrameLinear(WIDTH, hf.simplex_etf(CLASSES))
    with pytest.raises(ValueError, match="add up to 0"):
        layer.bias.data.fill_(-4.6)
    layer.weight = VALUES - VALUES.mean(0)
    torch.testing.assert_close(layer.weight, VALUES - VALUES.mean(0))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
def test_a_prior_bias_gives_its_probability(dtype, tolerance):
    frame = hf.build_frame(synthetic.ragged_taxonomy(2000), gamma=3.0)
    layer = hf.FrameLinear(WIDTH, frame, bias=False, dtype=dtype)
    assert layer.bias is None
    layer.bias = torch.zeros(2000)
    nn.init.constant_(layer.bias, -math.log(1999))
    probabilities = layer(torch.zeros(WIDTH, dtype=dtype)).float().sigmoid()
    torch.testing.assert_close(probabilities, torch.full((2000,), 1 / 2000), rtol=tolerance, atol=0)


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("fullgraph", [None, False, True])
def test_gradients_pass_through_a_read(kind, fullgraph):
    (layer, _), hidden = pair(kind), torch.randn(5, WIDTH)

    def by_class(rows):
        return F.linear(rows.to(layer.weight.dtype), layer.weight, layer.bias)

    run = by_class if fullgraph is None else torch.compile(by_class, fullgraph=fullgraph, backend="aot_eager")
    grads = [torch.autograd.grad(each(hidden).square().sum(), layer.parameters()) for each in (run, layer)]
    torch.testing.assert_close(*grads)
    with torch.inference_mode():
        torch.testing.assert_close(run(hidden), layer(hidden))
    torch._dynamo.reset()


def test_a_held_weight_follows_training_and_can_freeze_it():
    (layer, _), hidden = pair(), torch.randn(5, WIDTH)
    weight, row = layer.weight, layer.weight.data[1]
    layer.feature_weight.data.mul_(2)
    torch.testing.assert_close(F.linear(hidden, weight, layer.bias), layer(hidden))
    torch.testing.assert_close(row, layer.to_linear().weight[1])
    weight.requires_grad = False
    layer.bias.requires_grad_(False)
    assert not any(each.requires_grad for each in (weight, layer.bias, *layer.parameters()))
    layer.weight.requires_grad_()
    assert [parameter.requires_grad for parameter in layer.parameters()] == [True, False]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_shape_type_and_device_cost_nothing(device, monkeypatch):
    layer = hf.FrameLinear(WIDTH, frame_of(**FRAMES["wide"]), device=device, dtype=torch.float16)
    monkeypatch.setattr(class_view, "to_classes", None)
    for values in (layer.weight, layer.weight[:]):
        assert (values.shape, values.dtype, values.device.type) == ((CLASSES, WIDTH), torch.float16, device)
    assert (layer.bias.size(), len(layer.weight), layer.weight.numel()) == ((CLASSES,), CLASSES, 42)


def test_a_layer_on_the_meta_device_takes_real_values():
    layer, hidden = hf.FrameLinear(WIDTH, frame_of(), bias=False, device="meta"), torch.randn(2, WIDTH)
    nn.init.normal_(layer.weight)
    layer.weight = VALUES
    torch.testing.assert_close(layer(hidden), hidden @ VALUES.T)
