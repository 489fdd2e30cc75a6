"""Values at sizes that fill a GPU, which neither the interpreter nor the emulator can reach."""

import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from tests.contract.cases import GPU
from tests.support import (
    assert_within_contract,
    compare_products_with_reference,
    compare_with_reference,
    loss_and_grad,
    relative_error,
    shared_file,
)
from tests.triton_kernels.batches import batch, compare_plain_loss

pytestmark = pytest.mark.gpu


def compare(backend, taxonomy, rows):
    frame = hf.build_frame(taxonomy, gamma=3.0, device=GPU)
    for dtype, soft in [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]:
        compare_with_reference(backend, frame, *batch(frame, rows, dtype, soft))
    features, labels = batch(frame, rows)
    compare_products_with_reference(backend, frame, features)
    compare_plain_loss(backend, frame, features.bfloat16(), labels)
    criterion = hf.FixedFrameLoss(frame, backend=backend)
    first, *others = (loss_and_grad(lambda x: criterion(x, labels), features) for _ in range(5))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other))  # a race would differ


@pytest.mark.parametrize(
    ("rows", "classes"), [(20_000, 100), (3000, 1010), (1000, 10_000), (150, 100_003), (3, 1_000_000)]
)
def test_generated_taxonomies(backend, rows, classes):
    compare(backend, synthetic.ranked_taxonomy(classes), rows)


@pytest.mark.parametrize(("name", "rows"), [("inat21.csv", 300), ("greengenes2011.nwk.gz", 4)])
def test_real_taxonomies(backend, name, rows):
    compare(backend, hf.Taxonomy.read(shared_file(f"taxonomies/{name}")), rows)


def assert_last_rows_right(backend, frame):
    rows = 2**31 // frame.dim + 70
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    try:
        features = torch.randn(rows, frame.dim, dtype=torch.bfloat16, device=GPU).requires_grad_()
        labels = torch.randint(frame.num_classes, (rows,), device=GPU)
        losses = hf.fixed_frame_loss(features, labels, frame, reduction="none", backend=backend)
        (grad,) = torch.autograd.grad(losses, features, torch.full_like(losses, 2.0))
        expected = loss_and_grad(
            lambda x: 2 * hf.fixed_frame_loss(x, labels[-64:], frame, reduction="none", backend="reference"),
            features[-64:].double(),
        )
        assert_within_contract(2 * losses[-64:], expected[0], torch.bfloat16)
        assert_within_contract(grad[-64:], expected[1], torch.bfloat16)
    finally:
        features = grad = losses = None
        torch.cuda.empty_cache()  # other workers share the device


@pytest.mark.parametrize("classes", [10_000, 100_000])
def test_more_than_2_31_elements(backend, classes):
    assert_last_rows_right(backend, hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=3.0, device=GPU))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("classes", [100, 200])
def test_more_than_2_31_elements_with_a_dense_frame(backend, classes):
    frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=3.0, method="eigen", device=GPU)
    assert_last_rows_right(backend, frame)


def test_one_seed_gives_one_eigen_frame_on_every_device():
    """At this size most eigenvalues repeat, and LAPACK and cuSOLVER return other eigenvectors for them."""
    taxonomy = synthetic.ranked_taxonomy(1010)
    on_cpu, on_gpu = (
        hf.build_frames(taxonomy, gamma=[1.0, 5.0], method="eigen", device=device, dtype=torch.float64)
        for device in ("cpu", GPU)
    )
    for expected, actual in zip(on_cpu, on_gpu, strict=True):
        assert actual.s_min == expected.s_min
        assert relative_error(actual.vectors(), expected.vectors()) < 1e-9
