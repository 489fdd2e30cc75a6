"""The kernels on the emulator against the reference: real and extreme trees, and the rarer paths."""

import functools

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import cuda
from haframe_fast.backends.cuda import plan as cuda_plan
from haframe_fast.backends.cuda.layout import FLOAT_LEVELS
from tests.cuda.host import DEVICES
from tests.cuda.variants import VARIANTS, use_variant
from tests.support import assert_within_contract, loss_and_grad, relative_error, shared_file

pytestmark = pytest.mark.usefixtures("poisoned_memory")

TREES = {
    "ranked": lambda: synthetic.ranked_taxonomy(10_000),
    "ragged": lambda: synthetic.ragged_taxonomy(3001),
    "deep": lambda: synthetic.ragged_taxonomy(2002, depth_bias=0.99),
    "chain": lambda: synthetic.chain_taxonomy(5000),
    "longest resident chain": lambda: synthetic.chain_taxonomy(FLOAT_LEVELS),
    "flat": lambda: synthetic.flat_taxonomy(5003),
    "small": lambda: synthetic.ranked_taxonomy(203),
    "million": lambda: synthetic.ranked_taxonomy(1_000_003),
}


@functools.cache
def taxonomy(name):
    return TREES[name]() if name in TREES else hf.Taxonomy.read(shared_file(f"taxonomies/{name}"))


def frame_of(name):
    return hf.build_frame(taxonomy(name), gamma=3.0)


def batch(frame, rows, dtype=torch.float32, soft=False):
    features, labels = torch.randn(rows, frame.dim).to(dtype), torch.randint(frame.num_classes, (rows,))
    mixed = 0.7 * F.one_hot(labels, frame.num_classes) + 0.3 * F.one_hot(labels.roll(1), frame.num_classes)
    return features, mixed if soft else labels


def hold_loss(frame, features, target, **options):
    def run(backend, x):
        x = x.detach().requires_grad_()
        details = hf.fixed_frame_loss(x, target, frame, backend=backend, details=True, **options)
        details.loss.sum().backward()
        return *details, x.grad

    for actual, exact in zip(run("cuda", features), run("reference", features.double())):
        assert_within_contract(actual, exact, features.dtype)


def hold_products(frame, values):
    for product in (frame, frame.transpose):
        exact = product(values.double(), backend="reference")
        assert_within_contract(product(values, backend="cuda"), exact, values.dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "kernel"),
    [
        ("inat21.csv", torch.bfloat16, "labels2_bfloat16"),
        ("inat21.csv", torch.float32, "labels1_float32"),
        ("inaturalist19_isa.txt", torch.float16, "labels2_float16"),
        ("tiered_imagenet_isa.txt", torch.float32, "labels2_float32"),
        ("ranked", torch.bfloat16, "labels2_bfloat16"),
    ],
)
def test_resident_rows_take_one_launch(emulator, name, dtype, kernel):
    frame = frame_of(name)
    features, labels = batch(frame, 9, dtype)
    hold_loss(frame, features, labels, label_smoothing=0.1)
    assert emulator.launched == [kernel, "reduce", f"scale_{cuda.TYPE_NAMES[dtype]}"]
    hold_loss(frame, *batch(frame, 2, dtype, soft=True))
    hold_products(frame, features[:5])


@pytest.mark.parametrize("variant", ["two_rows", "streamed"])
@pytest.mark.parametrize("name", ["ragged", "deep", "chain", "flat"])
def test_unbalanced_trees(emulator, monkeypatch, name, variant):
    use_variant(variant, emulator, monkeypatch, tile_bytes=12_000)
    frame = frame_of(name)
    features, labels = batch(frame, 5)
    hold_loss(frame, features, labels, weight=torch.rand(frame.num_classes))
    hold_loss(frame, *batch(frame, 2, soft=True), label_smoothing=0.1)
    hold_products(frame, features)
    assert ("top" in emulator.launched) == (variant == "streamed" or name in ("deep", "chain"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("million", torch.bfloat16), ("greengenes2011.nwk.gz", torch.float32)]
)
def test_the_largest_and_the_deepest_tree(emulator, name, dtype):
    emulator.limits = DEVICES["sm_90"]
    frame = frame_of(name)
    features, labels = batch(frame, 1, dtype)
    hold_loss(frame, features, labels)
    hold_products(frame, features)


def test_a_small_device_streams_only_what_it_must(emulator):
    emulator.limits = DEVICES["sm_86"]
    frame = frame_of("ranked")
    hold_loss(frame, *batch(frame, 2))
    assert "top" not in emulator.launched
    hold_loss(frame, *batch(frame, 2, soft=True))
    assert "streamed_soft1_float32" in emulator.launched


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_at_any_alignment(emulator, monkeypatch, variant, dtype):
    use_variant(variant, emulator, monkeypatch, tile_bytes=1500)
    frame = frame_of("small")
    features, labels = batch(frame, 37, dtype)
    criterion = hf.FixedFrameLoss(frame, backend="cuda")
    hold_loss(frame, features, labels)
    expected = *loss_and_grad(lambda x: criterion(x, labels), features), frame(features, backend="cuda")
    for offset in (1, 3):
        moved = torch.cat([features.new_zeros(offset), features.flatten()])[offset:].view_as(features)
        actual = *loss_and_grad(lambda x: criterion(x, labels), moved), frame(moved, backend="cuda")
        assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_logits_beyond_the_range_of_exp(emulator, monkeypatch, variant, soft):
    use_variant(variant, emulator, monkeypatch, tile_bytes=1500)
    frame = frame_of("small")
    _, target = batch(frame, 8, soft=soft)
    logits = torch.randn(8, frame.num_classes).double()
    # Ordinary rows share their blocks with rows that are far too high, far too low, or both in parts.
    logits += torch.tensor([0, 100, 0, -110, 30, -25, 0, 0])[:, None]
    logits[6, :5] += 95
    logits[7, 5:] -= 120
    features = frame.inverse(logits).float()
    results = [
        loss_and_grad(
            lambda x, name=name: hf.fixed_frame_loss(x, target, frame, reduction="none", backend=name), x
        )
        for name, x in (("cuda", features), ("reference", features.double()))
    ]
    assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.parametrize("spread", [4, 1])
@pytest.mark.parametrize("name", ["ranked", "deep", "chain", "longest resident chain"])
def test_trained_looking_features(emulator, name, spread):
    """Near a class's vector the residual is small, and rounding along a path of the tree shows."""
    frame = frame_of(name)
    noise, labels = batch(frame, 4)
    hold_loss(frame, 12 * frame.vectors(labels) + spread * noise / frame.dim**0.5, labels)
    assert ("top" in emulator.launched) == (name in ("deep", "chain"))


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("variant", ["two_rows", "streamed"])
def test_a_long_batch_in_parts(emulator, monkeypatch, variant, soft):
    use_variant(variant, emulator, monkeypatch, tile_bytes=1500)
    monkeypatch.setattr(cuda_plan, "SCRATCH_BYTES", 3000)
    monkeypatch.setattr(cuda, "LABELS_PER_THREAD", 1)
    frame = frame_of("small")
    features, target = batch(frame, 70, torch.float16, soft)
    if not soft:
        target[::7] = -100
    hold_loss(frame, features, target, weight=torch.rand(frame.num_classes))
    assert ("divisor" in emulator.launched) != soft
    parts = sum("labels" in kernel or "soft" in kernel for kernel in emulator.launched)
    assert parts > {"two_rows": soft, "streamed": 3}[variant]
    hold_products(frame, features)


@pytest.mark.parametrize("variant", VARIANTS)
def test_without_a_gradient(emulator, monkeypatch, variant):
    use_variant(variant, emulator, monkeypatch, tile_bytes=1500)
    frame = frame_of("small")
    features, labels = batch(frame, 6)
    actual = hf.fixed_frame_loss(features, labels, frame, backend="cuda", details=True)
    exact = hf.fixed_frame_loss(features.double(), labels, frame, backend="reference", details=True)
    assert max(map(relative_error, actual, exact)) < 1e-5
    assert len(emulator.launched) == (5 if variant == "streamed" else 2)


@pytest.mark.parametrize("dtype", list(cuda.TYPE_NAMES))
@pytest.mark.parametrize("columns", [2, 7, 8, 13, 1001])
@pytest.mark.parametrize("offset", [0, 1])
def test_scale_grad(emulator, dtype, columns, offset):
    grad = torch.randn(21 * columns + offset).to(dtype)[offset:].view(21, columns)
    for grad_scale in (None, torch.rand(21)):
        for upstream in (torch.tensor(0.3), torch.rand(21)):
            factor = upstream if grad_scale is None else upstream * grad_scale
            expected = (grad.float() * factor.reshape(-1, 1)).to(dtype)
            assert torch.equal(cuda.scale_grad(grad, grad_scale, upstream, False), expected)
            copy = grad.clone()
            assert cuda.scale_grad(copy, grad_scale, upstream, True) is copy
            assert torch.equal(copy, expected)


def test_a_factor_of_one_leaves_the_gradient_untouched(emulator):
    signalling_nans = torch.full((3, 16), 0x7F80_0001, dtype=torch.int32)  # any arithmetic would change them
    cuda.scale_grad(signalling_nans.view(torch.float32), None, torch.tensor(1.0), True)
    assert (signalling_nans == 0x7F80_0001).all()
