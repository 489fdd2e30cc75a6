"""The kernels on the emulator against the reference: real and extreme trees, and the rarer paths."""

import functools

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import cuda
from haframe_fast.backends.cuda import plan as cuda_plan
from haframe_fast.backends.cuda.forest import FLOAT_LEVELS
from haframe_fast.interface.backend import Call, LossOptions
from tests.cuda.host import DEVICES
from tests.cuda.variants import VARIANTS, use_variant
from tests.support import (
    compare_products_with_reference,
    compare_with_reference,
    loss_and_grad,
    relative_error,
    shared_file,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")

TREES = {
    "ranked": lambda: synthetic.ranked_taxonomy(10_000),
    "ragged": lambda: synthetic.ragged_taxonomy(1501),  # 20 levels, so it can be resident
    "deep": lambda: synthetic.ragged_taxonomy(2002, depth_bias=0.99),
    "chain": lambda: synthetic.chain_taxonomy(1200),
    "longest resident chain": lambda: synthetic.chain_taxonomy(FLOAT_LEVELS),
    "flat": lambda: synthetic.flat_taxonomy(5003),
    "small": lambda: synthetic.ranked_taxonomy(203),
    "even": lambda: synthetic.ranked_taxonomy(602),
    "wide": lambda: hf.Taxonomy.from_paths([[f"a{k // 330}", f"b{k // 11}", f"c{k}"] for k in range(400)]),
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


compare_loss = functools.partial(compare_with_reference, "cuda")
compare_products = functools.partial(compare_products_with_reference, "cuda")


@pytest.mark.parametrize(
    ("name", "dtype", "kernel"),
    [
        ("inat21.csv", torch.bfloat16, "labels4_bfloat16"),
        ("inat21.csv", torch.float32, "labels2_float32"),
        ("inaturalist19_isa.txt", torch.float16, "labels4_float16"),
        ("tiered_imagenet_isa.txt", torch.float32, "labels4_float32"),
        ("ranked", torch.bfloat16, "labels4_bfloat16"),
    ],
)
def test_resident_rows_take_one_launch(emulator, name, dtype, kernel):
    frame = frame_of(name)
    (features, labels), type_name = batch(frame, 9, dtype), cuda.TYPE_NAMES[dtype]
    compare_loss(frame, features, labels, label_smoothing=0.1)
    assert emulator.launched == [kernel, "reduce", f"product2_{type_name}", f"scale_{type_name}"]
    compare_loss(frame, *batch(frame, 2, dtype, soft=True))
    compare_products(frame, features[:5])


@pytest.mark.parametrize("variant", ["four_rows", "streamed"])
@pytest.mark.parametrize("name", ["ragged", "deep", "chain", "flat"])
def test_unbalanced_trees(emulator, monkeypatch, name, variant):
    use_variant(variant, monkeypatch, tile_classes=400)
    frame = frame_of(name)
    features, labels = batch(frame, 5)
    compare_loss(frame, features, labels, weight=torch.rand(frame.num_classes))
    compare_loss(frame, *batch(frame, 2, soft=True), label_smoothing=0.1)
    compare_products(frame, features)
    assert ("top" in emulator.launched) == (variant == "streamed" or name in ("deep", "chain"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("million", torch.bfloat16), ("greengenes2011.nwk.gz", torch.float32)]
)
def test_the_largest_and_the_deepest_tree(emulator, name, dtype):
    emulator.limits = DEVICES["sm_90"]
    frame = frame_of(name)
    features, labels = batch(frame, 1, dtype)
    compare_loss(frame, features, labels)
    compare_products(frame, features)


def test_a_small_device_streams_only_what_it_must(emulator):
    emulator.limits = DEVICES["sm_86"]
    frame = frame_of("ranked")
    compare_loss(frame, *batch(frame, 2))
    assert "top" not in emulator.launched
    compare_loss(frame, *batch(frame, 2, soft=True))
    assert "top" in emulator.launched


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_at_any_alignment(emulator, monkeypatch, variant, dtype):
    use_variant(variant, monkeypatch, tile_classes=50)
    frame = frame_of("even")
    features, labels = batch(frame, 11, dtype)
    criterion = hf.FixedFrameLoss(frame, backend="cuda")
    compare_loss(frame, features, labels)
    expected = *loss_and_grad(lambda x: criterion(x, labels), features), frame(features, backend="cuda")
    for offset in (1, 2):
        moved = torch.cat([features.new_zeros(offset), features.flatten()])[offset:].view_as(features)
        actual = *loss_and_grad(lambda x: criterion(x, labels), moved), frame(moved, backend="cuda")
        assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_logits_beyond_the_range_of_exp(emulator, monkeypatch, variant, soft):
    use_variant(variant, monkeypatch, tile_classes=50)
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
    compare_loss(frame, 12 * frame.vectors(labels) + spread * noise / frame.dim**0.5, labels)
    assert ("top" in emulator.launched) == (name in ("deep", "chain"))


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("variant", ["four_rows", "streamed"])
def test_a_long_batch_in_chunks(emulator, monkeypatch, variant, soft):
    use_variant(variant, monkeypatch, tile_classes=50)
    monkeypatch.setattr(cuda_plan, "SCRATCH_BYTES", 1500 if variant == "four_rows" else 100_000)
    monkeypatch.setattr(cuda, "LABELS_PER_THREAD", 1)
    frame = frame_of("small")
    features, target = batch(frame, 70, torch.float16, soft)
    if not soft:
        target[::7] = -100
    compare_loss(frame, features, target, weight=torch.rand(frame.num_classes))
    assert ("divisor" in emulator.launched) != soft
    launches = sum("labels" in kernel or "soft" in kernel for kernel in emulator.launched)
    assert launches > {"four_rows": soft, "streamed": 2}[variant]
    compare_products(frame, features)


@pytest.mark.parametrize("variant", VARIANTS)
def test_without_a_gradient(emulator, monkeypatch, variant):
    use_variant(variant, monkeypatch, tile_classes=50)
    frame = frame_of("small")
    features, labels = batch(frame, 6)
    actual = hf.fixed_frame_loss(features, labels, frame, backend="cuda", details=True)
    exact = hf.fixed_frame_loss(features.double(), labels, frame, backend="reference", details=True)
    assert max(map(relative_error, actual, exact)) < 1e-5
    assert sum("labels" in kernel for kernel in emulator.launched) == 1


@pytest.mark.parametrize("variant", ["four_rows", "streamed"])
@pytest.mark.parametrize("name", ["small", "wide"])
def test_every_ancestor_label(emulator, monkeypatch, name, variant):
    """Each kind of slot gets named: a leaf, a group, a node above helpers, a piece and a node of the top."""
    use_variant(variant, monkeypatch, tile_classes=50)
    frame = frame_of(name)
    labels = frame.num_classes + torch.arange(len(frame.tables.ancestor_spans))
    features = 3 * torch.randn(len(labels), frame.dim)
    compare_loss(frame, features, labels, partial_labels=True, reduction="none")


@pytest.mark.parametrize("variant", ["four_rows", "streamed"])
@pytest.mark.parametrize("name", ["ranked", "inat21.csv"])
def test_collapsed_rows_of_a_large_tree(emulator, monkeypatch, name, variant):
    use_variant(variant, monkeypatch, tile_classes=3000)
    frame = frame_of(name)
    noise, labels = batch(frame, 4, torch.bfloat16 if variant == "four_rows" else torch.float32)
    features = (30 * frame.vectors(labels) + 1e-5 * noise).to(noise.dtype)
    for target in (labels, F.one_hot(labels, frame.num_classes).float()):
        actual, exact = (
            hf.fixed_frame_loss(x, target, frame, alpha=1.0, reduction="none", backend=backend)
            for backend, x in (("cuda", features), ("reference", features.double()))
        )
        assert (actual >= 0).all()
        torch.testing.assert_close(actual.double(), exact, rtol=1e-4, atol=1e-7)


def test_the_gradient_goes_into_a_given_buffer(emulator):
    frame = frame_of("small")
    (features, labels), options = batch(frame, 5), LossOptions(-100, "sum", 0.0, True, False)
    layout, out = cuda.prepare_tree(frame.tables, features.device), torch.empty(5 * 203 + 1)[1:].view(5, 203)
    arguments = (
        layout,
        features,
        Call(frame.tables, labels, None, torch.tensor([0.4, 0.6]).double(), options),
    )
    assert cuda.tree_loss(*arguments, out).grad is out
    assert torch.equal(out, cuda.tree_loss(*arguments).grad)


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


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize(("tree", "stride"), [("small", 208), ("even", 608), ("even", 605)])
def test_padded_rows_give_the_same_results(emulator, monkeypatch, variant, soft, tree, stride):
    use_variant(variant, monkeypatch, tile_classes=100)
    frame = frame_of(tree)
    features, target = batch(frame, 6, torch.bfloat16, soft)
    layout, count = cuda.prepare_tree(frame.tables, features.device), frame.num_classes
    options = LossOptions(need_grad=True, need_logits=True)
    call = Call(frame.tables, target, None, torch.tensor([0.4, 0.6]).double(), options)
    padded, grad = torch.full((2, 6, stride), 7.0, dtype=torch.bfloat16)
    padded[:, :count] = features

    expected = cuda.tree_loss(layout, features, call)
    actual = cuda.tree_loss(layout, padded[:, :count], call, grad[:, :count])
    for name in ("loss", "grad", "logits"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))
    assert (grad[:, count:] == 7).all()
