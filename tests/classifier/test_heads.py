import subprocess
import sys

import pytest
import torch
from torch import nn

import haframe_fast as hf
from haframe_fast import synthetic
from tests.support import relative_error

CLASSES, WIDTH = 23, 12
MODELS = {
    "narrow": lambda dim: hf.NarrowHead(WIDTH, dim),
    "projected": lambda dim: hf.NarrowHead(WIDTH, dim, width=7, blocks=1),
    "paper": lambda dim: hf.PaperHead(WIDTH, dim),
    "linear": lambda dim: nn.Linear(WIDTH, dim, bias=False),
    "nested": lambda dim: nn.Sequential(nn.Tanh(), nn.Sequential(hf.PaperHead(WIDTH, dim))),
}


def frame_of(**settings):
    return hf.build_frame(synthetic.ragged_taxonomy(CLASSES), gamma=2, **settings)


def trained(name, frame):
    model = MODELS[name](frame.dim)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        hf.fixed_frame_loss(
            model(torch.randn(32, WIDTH) + 1), torch.randint(CLASSES, (32,)), frame
        ).backward()
        optimizer.step()
    return model


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_the_paper_head_has_the_paper_layers():
    head = hf.PaperHead(WIDTH, CLASSES)
    # Five BatchNorms with two values a channel, four PReLUs with one, and no bias anywhere.
    assert size(head) == WIDTH * CLASSES + 4 * CLASSES**2 + (5 * 2 + 4) * CLASSES
    inputs = torch.randn(9, WIDTH)
    expected = head.norm(head.projection(inputs))
    for block in head.blocks:
        assert [type(layer) for layer in block] == [nn.Linear, nn.BatchNorm1d, nn.PReLU] * 2
        expected = expected + nn.Sequential(*block)(expected)
    assert torch.equal(head(inputs), expected)


def test_the_narrow_head_costs_what_a_linear_classifier_costs():
    with torch.device("meta"):
        assert size(hf.NarrowHead(2048, 100_000)) < 1.05 * size(nn.Linear(512, 100_000))


@pytest.mark.parametrize("name", ["narrow", "paper"])
def test_leading_dimensions_are_rows(name):
    head, inputs = MODELS[name](CLASSES), torch.randn(3, WIDTH, WIDTH)
    assert torch.allclose(head(inputs), head(inputs.flatten(0, 1)).reshape(3, WIDTH, CLASSES))
    assert head.eval()(inputs[0, 0]).shape == (CLASSES,)
    assert head(inputs[0, :0]).shape == (0, CLASSES)


@pytest.mark.parametrize("settings", [{}, {"method": "eigen", "dim": 30}], ids=["tree", "wide"])
@pytest.mark.parametrize("name", MODELS)
def test_folding_keeps_the_logits_and_leaves_the_model_alone(name, settings):
    frame, inputs = frame_of(**settings), torch.randn(5, WIDTH)
    model = trained(name, frame)
    with torch.autocast("cpu"):
        folded = hf.fold_frame(model, frame)
    assert model.training and not folded.training
    assert not {id(value) for value in model.parameters()} & {id(value) for value in folded.parameters()}
    assert relative_error(folded(inputs), frame(model.eval()(inputs))) < 1e-5


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-12), (torch.bfloat16, 0.02)])
def test_folding_keeps_the_type(dtype, limit):
    frame, inputs = frame_of(), torch.randn(5, WIDTH, dtype=dtype)
    model = trained("narrow", frame).to(dtype).eval()
    assert relative_error(hf.fold_frame(model, frame)(inputs), frame(model(inputs))) < limit


@pytest.mark.parametrize("settings", [{}, {"method": "eigen", "dim": 30}], ids=["tree", "wide"])
@pytest.mark.parametrize("sizes", [(1,), (3, 2, 1)], ids=["1x1", "strided"])
def test_a_convolution_is_folded(sizes, settings):
    frame, images = frame_of(**settings), torch.randn(2, WIDTH, 5, 4)
    model = nn.Sequential(nn.ReLU(), nn.Conv2d(WIDTH, frame.dim, *sizes))
    assert relative_error(hf.fold_frame(model, frame)(images), frame(model(images), class_dim=1)) < 1e-5


def test_a_subclass_is_folded_only_where_its_weights_give_its_output():
    class Cosine(nn.Linear):
        def forward(self, inputs):
            return 10 * nn.functional.normalize(inputs) @ nn.functional.normalize(self.weight).T

    class Centred(nn.Conv2d):
        def forward(self, images):
            return super().forward(images - images.mean(1, keepdim=True))

    frame, images = frame_of(), torch.randn(2, WIDTH, 3, 3)
    for layer in (Cosine(WIDTH, CLASSES), Centred(WIDTH, CLASSES, 1)):
        with pytest.raises(TypeError, match=f"plain Linear.*got {type(layer).__name__}"):
            hf.fold_frame(layer, frame)
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(WIDTH, CLASSES, 1))
    assert relative_error(hf.fold_frame(normed, frame)(images), frame(normed(images), class_dim=1)) < 1e-5


def test_folding_100_000_classes():
    frame = hf.build_frame(synthetic.ranked_taxonomy(100_000), gamma=3)
    head, inputs = hf.NarrowHead(8, frame.dim).eval(), torch.randn(2, 8)
    assert relative_error(hf.fold_frame(head, frame)(inputs), frame(head(inputs))) < 1e-5


RUN_ALONE = """
import sys
sys.modules["haframe_fast"] = None  # importing it now fails
import onnxruntime, torch
inputs = torch.load("inputs.pt")
results = {}
for name in sys.argv[1:]:
    session = onnxruntime.InferenceSession(f"{name}.onnx", providers=["CPUExecutionProvider"])
    from_onnx = torch.tensor(session.run(None, {"inputs": inputs.numpy()})[0])
    results[name] = [torch.export.load(f"{name}.pt2").module()(inputs).detach(), from_onnx]
torch.save(results, "results.pt")
"""


@pytest.mark.slow
def test_exported_models_run_without_the_package(tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    frame, inputs = frame_of(), torch.randn(7, WIDTH)
    models = {name: trained(name, frame).eval() for name in ("narrow", "paper")}
    folded = {name: hf.fold_frame(model, frame) for name, model in models.items()}
    for name, model in folded.items():
        shapes = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(model, (inputs[:2],), dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.onnx.export(program, f=tmp_path / f"{name}.onnx", input_names=["inputs"])
    torch.save(inputs, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", RUN_ALONE, *models], cwd=tmp_path, check=True)
    for name, both in torch.load(tmp_path / "results.pt").items():
        assert [relative_error(logits, frame(models[name](inputs))) < 1e-5 for logits in both] == [True, True]


def test_bad_arguments_are_named():
    frame = frame_of()
    with pytest.raises(ValueError, match="23 features, got 5"):
        hf.fold_frame(hf.NarrowHead(WIDTH, 5), frame)
    with pytest.raises(TypeError, match="got ReLU"):
        hf.fold_frame(nn.Sequential(nn.Linear(WIDTH, CLASSES), nn.ReLU()), frame)
    with pytest.raises(TypeError, match="got Conv2d"):
        hf.fold_frame(nn.Conv2d(CLASSES, CLASSES, 1, groups=CLASSES), frame)
    with pytest.raises(ValueError, match=r"\(\.\.\., 12\), got \(2, 24\)"):
        hf.NarrowHead(WIDTH, 5)(torch.zeros(2, 24))
    with pytest.raises(ValueError, match="width of at least 1"):
        hf.NarrowHead(WIDTH, 5, width=0)
    with pytest.raises(ValueError, match="0 or more blocks"):
        hf.NarrowHead(WIDTH, 5, blocks=-1)
