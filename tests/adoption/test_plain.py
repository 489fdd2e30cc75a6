"""Models of no library."""

import copy
import socket
from collections import OrderedDict

import pytest
import torch
from torch import nn

import haframe_fast as hf
from tests.adoption.checks import CLASSES, TAXONOMY, assert_close, gradient, whole_loss
from tests.support import relative_error

LABELS = torch.tensor([0, 4, 2, 2, 1, 3])


def perceptron(classes=10, **options):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, classes, **options))


def holding(**modules):
    return nn.ModuleDict(modules)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_the_layer_is_like_the_old_head(bias, dtype):
    model = perceptron(bias=bias).to(dtype).eval().requires_grad_(False)
    model.num_classes = 10
    layer = hf.replace_head(model, TAXONOMY, gamma=2.0, seed=3, alpha=0.25)
    assert layer is model[2]
    assert (layer.feature_bias is not None, layer.feature_weight.dtype) == (bias, dtype)
    assert (layer.frame.gamma, layer.frame.seed, layer.alpha, model.num_classes) == (2.0, 3, 0.25, 5)
    assert layer.feature_weight.requires_grad and not layer.training
    assert model(torch.randn(2, 8, 4, dtype=dtype)).shape == (2, 8, 5)  # the classes are known to be last


def test_the_meta_device_is_kept():
    with torch.device("meta"):
        model = perceptron()
    assert hf.replace_head(model, TAXONOMY).feature_weight.is_meta


def test_logits_are_kept_only_when_asked():
    model, inputs = perceptron(5), torch.randn(6, 4)
    logits, other = model(inputs), copy.deepcopy(model)
    hf.replace_head(model, TAXONOMY, keep_logits=True)
    hf.replace_head(other, TAXONOMY)
    assert_close(model(inputs), logits)
    assert relative_error(other(inputs), logits) > 0.1


def test_a_second_adoption_matches_classes_by_name():
    model, inputs = perceptron(), torch.randn(6, 4)
    hf.replace_head(model, TAXONOMY)
    logits = model(inputs)
    layer = hf.replace_head(model, hf.Taxonomy.from_paths(["tree > oak", "pet > cat", "tree > elm"]))
    assert layer.frame.classes == ["oak", "cat", "elm"]
    assert_close(model(inputs)[:, :2], logits[:, [CLASSES.index("oak"), CLASSES.index("cat")]])


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (holding(fc1=nn.Linear(4, 8), fc2=nn.Linear(8, 8), fc3=nn.Linear(8, 10)), "fc3"),
        (holding(fc=nn.Linear(8, 10), late=nn.Conv2d(3, 8, 1)), "fc"),
        (holding(fc=nn.Linear(8, 10), attention=nn.MultiheadAttention(4, 1)), "fc"),
        (holding(colour=nn.Linear(8, 3), kind=nn.Linear(8, 5)), "kind"),
        (nn.Sequential(nn.Linear(4, 4), nn.Conv1d(4, 9, 1), nn.Flatten()), "1"),
    ],
)
def test_it_finds_the_classifier(model, name):
    assert hf.replace_head(model, TAXONOMY) is model.get_submodule(name)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (holding(kind=nn.Linear(8, 10), colour=nn.Linear(8, 3)), "kind"),
        (holding(head=nn.Linear(8, 10), body=nn.Sequential(nn.Linear(4, 8), nn.ReLU())), "head"),
        (nn.Sequential(OrderedDict(head=nn.Linear(4, 5), norm=nn.BatchNorm1d(5))), "head"),
    ],
)
def test_an_unclear_choice_needs_a_name(model, name):
    with pytest.raises(ValueError, match="name="):
        hf.replace_head(model, TAXONOMY)
    assert hf.replace_head(model, TAXONOMY, name=name) is model.get_submodule(name)


def test_a_head_with_two_names_is_replaced_under_both():
    head = nn.Linear(8, 10)
    model = holding(fc=head, classifier=head)
    assert hf.replace_head(model, TAXONOMY) is model.fc is model.classifier


class CosineClassifier(nn.Linear):
    def forward(self, inputs):
        return super().forward(nn.functional.normalize(inputs))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(4, 5), {}, "from_linear"),
        (nn.Sequential(nn.ReLU()), {}, "found no Linear"),
        (nn.Sequential(nn.Conv2d(3, 5, 3)), {}, "1 x 1 convolution"),
        (nn.Sequential(nn.LazyLinear(5)), {}, "call the model once"),
        (nn.Sequential(CosineClassifier(8, 5)), {"keep_logits": True}, "not linear"),
        (perceptron(), {"name": "head"}, "no module named 'head'"),
        (perceptron(), {"name": "1"}, "got ReLU"),
        (perceptron(), {"keep_logits": True}, "10 outputs for 5 classes"),
        (perceptron(), {"bias": False}, "takes no bias="),
        (perceptron(), {"alpha": -1}, "alpha"),
        (perceptron(), {"alpah": 0.1}, "alpah"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(model, options, message):
    before = list(model.modules())
    with pytest.raises((TypeError, ValueError), match=message):
        hf.replace_head(model, TAXONOMY, **options)
    assert list(model.modules()) == before


def test_a_built_frame_takes_no_gamma():
    with pytest.raises(TypeError, match="already built"):
        hf.replace_head(perceptron(), hf.build_frame(TAXONOMY, gamma=2.0), gamma=3.0)


def pooled_convolution():
    return nn.Sequential(nn.Unflatten(1, (4, 1, 1)), nn.Conv2d(4, 8, 1), nn.Conv2d(8, 9, 1), nn.Flatten())


@pytest.mark.parametrize("make", [perceptron, pooled_convolution])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("target", [LABELS, torch.eye(5)[LABELS] * 0.5 + 0.1], ids=["labels", "mixed"])
def test_both_routes_give_the_whole_loss(make, reduction, target):
    model, inputs = make(), torch.randn(6, 4)
    layer = hf.replace_head(model, TAXONOMY, reduction=reduction)
    expected = whole_loss(layer, model(inputs), target, reduction=reduction)
    grad = gradient(model, expected.sum())
    for loss in (hf.fused_loss(model, inputs, target), layer.loss_from_logits(model(inputs), target)):
        assert_close(loss, expected)
        assert relative_error(gradient(model, loss.sum()), grad) < 1e-4


def test_the_fused_route_takes_a_label_for_each_pixel():
    model = nn.Sequential(nn.Conv2d(3, 9, 1))
    images, labels = torch.randn(2, 3, 4, 6), torch.randint(5, (2, 4, 6))
    layer = hf.replace_head(model, TAXONOMY)
    assert_close(
        hf.fused_loss(model, images, labels), whole_loss(layer, model(images).movedim(1, -1), labels)
    )


@pytest.mark.parametrize("tail", [nn.ReLU(inplace=True), nn.LogSoftmax(1), nn.Dropout(0.1)])
def test_the_fused_route_refuses_a_model_that_changes_the_logits(tail):
    model = perceptron().append(tail)
    hf.replace_head(model, TAXONOMY)
    with pytest.raises(ValueError, match="changes its last layer's logits"):
        hf.fused_loss(model, torch.randn(6, 4), LABELS)
    assert model(torch.randn(6, 4)).shape == (6, 5)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.temperature, self.flips = nn.Linear(4, 9), 1.0, False

    def forward(self, rows):
        return (self.fc(rows) + self.fc(-rows)) / 2 if self.flips else self.fc(rows) / self.temperature


def test_the_fused_route_refuses_a_change_that_comes_later_or_averages_two_calls():
    model, inputs = Tempered(), torch.randn(6, 4)
    layer = hf.replace_head(model, TAXONOMY)
    assert_close(hf.fused_loss(model, inputs, LABELS), whole_loss(layer, model(inputs), LABELS))
    model.temperature = 2.0
    with pytest.raises(RuntimeError, match="changes its last layer's logits"):
        hf.fused_loss(model, inputs, LABELS)
    model.flips = True
    with pytest.raises(ValueError, match="calls its last layer 2 times"):
        hf.fused_loss(model, inputs, LABELS)


def test_the_fused_route_compiles_once_beside_the_logits():
    model, inputs, graphs = perceptron(), torch.randn(6, 4), []
    layer = hf.replace_head(model, TAXONOMY)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for labels in (LABELS, LABELS.flip(0), LABELS.roll(1)):
        logits = compiled(inputs)
        assert_close(hf.fused_loss(compiled, inputs, labels), whole_loss(layer, logits, labels))
    assert len(graphs) == 2


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_ddp_comes_after_adoption_and_passes_the_fused_route(one_rank):
    model, inputs = perceptron(), torch.randn(6, 4)
    layer = hf.replace_head(model, TAXONOMY)
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    grad = gradient(model, whole_loss(layer, model(inputs), LABELS))
    hf.fused_loss(wrapped, inputs, LABELS).backward()
    assert relative_error(torch.cat([each.grad.flatten() for each in model.parameters()]), grad) < 1e-4
    with pytest.raises(ValueError, match="DistributedDataParallel would not know"):
        hf.replace_head(wrapped, TAXONOMY)
