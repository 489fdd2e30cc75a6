"""timm's and torchvision's models, made shallow where they can be."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import haframe_fast as hf
from tests.adoption.checks import CLASSES, TAXONOMY, assert_close, train, whole_loss
from tests.examples.libraries import require

timm, models = require("timm"), require("torchvision.models")

SMALL_VIT = {"img_size": 32, "embed_dim": 24, "depth": 1}
MODELS = {
    "timm resnet18": partial(timm.create_model, "resnet18"),
    "timm vit": partial(timm.create_model, "vit_tiny_patch16_224", **SMALL_VIT),
    "timm convnext": partial(timm.create_model, "convnext_atto", depths=(1, 1, 1, 1)),
    "timm dla, a convolution": partial(timm.create_model, "dla46_c"),
    "torchvision resnet18": models.resnet18,
    "torchvision vit": partial(models.VisionTransformer, 32, 16, 1, 2, 24, 24),
    "torchvision mobilenet": models.mobilenet_v3_small,
}
LABELS = torch.tensor([0, 4, 2, 1])


@pytest.fixture
def images():
    return torch.randn(4, 3, 32, 32)


@pytest.mark.parametrize("name", MODELS)
def test_it_adopts_trains_saves_and_reloads(name, images, tmp_path):
    model = MODELS[name]()
    layer = hf.replace_head(model, TAXONOMY)
    assert getattr(model, "num_classes", 5) == 5
    train(model, lambda: layer.loss_from_logits(model(images), LABELS))
    logits = model(images)
    assert_close(layer.loss_from_logits(logits, LABELS), whole_loss(layer, logits, LABELS))
    assert_close(hf.fused_loss(model, images, LABELS), whole_loss(layer, logits, LABELS))

    torch.save([model.state_dict(), hf.fold_frame(model).state_dict()], tmp_path / "states.pt")
    own, folded = torch.load(tmp_path / "states.pt")
    again = MODELS[name](num_classes=5).eval()
    again.load_state_dict(folded)
    assert_close(again(images), logits)
    hf.replace_head(again, TAXONOMY)
    again.load_state_dict(own)
    assert torch.equal(again(images), logits)


@pytest.mark.parametrize("name", ["timm resnet18", "timm vit", "torchvision mobilenet"])
def test_a_feature_extractor_gives_the_logits(name, images):
    extraction = require("torchvision.models.feature_extraction")
    model = MODELS[name]().eval()
    layer = hf.replace_head(model, TAXONOMY)
    head = next(name for name, module in model.named_modules() if module is layer)
    extractor = extraction.create_feature_extractor(model, {head: "logits"})
    assert_close(extractor(images)["logits"], model(images))


def test_label_names_carry_the_logits_and_are_saved(images, tmp_path):
    names = ["oak", "fox", "rock", "dog", "cat", "fir"]
    model = MODELS["timm resnet18"](num_classes=6, pretrained_cfg_overlay={"label_names": names}).eval()
    logits = model(images)[:, [names.index(name) for name in CLASSES]]
    hf.replace_head(model, TAXONOMY)
    assert_close(model(images), logits)
    timm.models._hub.save_for_hf(hf.fold_frame(model), tmp_path, safe_serialization=True)
    served = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert served.pretrained_cfg["label_names"] == CLASSES
    assert_close(served(images), logits)


@pytest.mark.parametrize("name", ["timm resnet18", "timm vit", "timm dla, a convolution"])
def test_a_model_without_classes_gains_a_head(name, images):
    model = MODELS[name](num_classes=0, global_pool="max").double().eval()
    pooled = model(images.double())
    layer = hf.replace_head(model, TAXONOMY)
    assert model.num_classes == 5
    assert_close(model(images.double()), layer(pooled))


@pytest.mark.parametrize(
    "make",
    [
        partial(timm.create_model, "deit_tiny_distilled_patch16_224", **SMALL_VIT),
        partial(timm.create_model, "repvit_m0_9", embed_dim=(8, 16, 32, 64), depth=(1, 1, 1, 1)),
    ],
    ids=["deit", "repvit"],
)
def test_both_heads_of_a_distilled_model_are_replaced(make, images):
    model = make(num_classes=5).eval()
    logits = model(images)
    layer = hf.replace_head(model, TAXONOMY, keep_logits=True)
    assert sum(isinstance(module, hf.FrameLinear) for module in model.modules()) == 2
    assert_close(layer.loss_from_logits(model(images), LABELS), whole_loss(layer, logits, LABELS))
    with pytest.raises(ValueError, match="2 heads"):
        hf.fused_loss(model, images, LABELS)


def test_auxiliary_heads_get_the_classes(images):
    model = models.googlenet(init_weights=False)
    assert hf.replace_head(model, TAXONOMY) is model.fc
    assert [logits.shape for logits in model(images)] == [(4, 5)] * 3


def test_squeezenet_has_no_fused_route(images):
    model = models.squeezenet1_1(num_classes=5).eval()  # a ReLU and the pooling follow its classifier
    logits = model(images)
    hf.replace_head(model, TAXONOMY, keep_logits=True)
    assert_close(model(images), logits)
    with pytest.raises(ValueError, match="loss_from_logits"):
        hf.fused_loss(model, images, LABELS)


def test_a_library_model_is_found_inside_ones_own():
    backbone = MODELS["timm vit"]()
    model = nn.Sequential(nn.Conv2d(1, 3, 1), copy.deepcopy(backbone))
    assert hf.replace_head(model, TAXONOMY) is model[1].head
    assert model[1].num_classes == 5
    model = nn.ModuleDict({"backbone": backbone, "head": nn.Linear(1000, 10)})
    assert hf.replace_head(model, TAXONOMY) is model.head
    assert backbone.num_classes == 1000


@pytest.mark.parametrize("num_classes", [0, 24])
def test_a_backbone_is_not_taken_for_the_head_that_was_made_before_it(num_classes):
    model = nn.ModuleDict(
        {"head": nn.Linear(24, 10), "backbone": MODELS["timm vit"](num_classes=num_classes)}
    )
    with pytest.raises(ValueError, match="name="):
        hf.replace_head(model, TAXONOMY)


def test_a_detector_is_refused():
    with torch.device("meta"):
        model = models.detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None)
    with pytest.raises(ValueError, match="is a detector"):
        hf.replace_head(model, TAXONOMY)
