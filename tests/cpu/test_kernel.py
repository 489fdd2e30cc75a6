"""What the contract's small cases do not reach: pieces, packs, threads, depth and size."""

import functools
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import cpu
from haframe_fast.interface import dense
from haframe_fast.ops.loss import launch
from tests.contract.cases import Case
from tests.contract.test_shards import sharded
from tests.support import (
    ROOT,
    assert_same_results,
    assert_within_contract,
    compare_products_with_reference,
    compare_with_reference,
    dense_loss,
    loss_and_grad,
    relative_error,
    shared_file,
)

if reason := cpu.why_not(torch.device("cpu"), torch.float32, False):
    pytest.skip(reason, allow_module_level=True)

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
TREES = {
    "ranked": lambda: synthetic.ranked_taxonomy(20_000),
    "long": lambda: synthetic.ranked_taxonomy(100_000),  # too long to keep a pack between passes
    "flat": lambda: synthetic.flat_taxonomy(100_000),
    "chain": lambda: synthetic.chain_taxonomy(5000),
    "deep": lambda: synthetic.ragged_taxonomy(20_000, depth_bias=0.999),
}


@functools.cache
def frame_of(name):
    return hf.build_frame(TREES[name](), gamma=3.0)


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instruction_set(request, monkeypatch):
    kernels = cpu.extension().INSTRUCTION_SETS.get(request.param)
    if kernels is None:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(cpu, "_kernels", lambda: kernels)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def compare(frame, features, target, **options):
    compare_with_reference("cpu", frame, features, target, **options)
    compare_products_with_reference("cpu", frame, features)


def results(frame, features, target, backend, **options):
    return loss_and_grad(
        lambda x: hf.fixed_frame_loss(x, target, frame, backend=backend, **options), features
    )


def batch(frame, rows, dtype=torch.float32, soft=False):
    target = (4 * torch.randn(rows, frame.dim)).softmax(1) if soft else torch.randint(frame.dim, (rows,))
    return torch.randn(rows, frame.dim).to(dtype), target


def with_ancestors(frame, labels):
    labels[::2] = frame.dim + torch.randint(len(frame.tables.ancestor_spans), labels[::2].shape)
    return labels


ANY_CUT = {
    "classes": st.integers(8, 400),
    "depth_bias": st.sampled_from([0.0, 0.5, 0.98]),
    "piece_size": st.sampled_from([1, 2, 7, 40, 2048]),
    "rows": st.integers(1, 35),
    "kind": st.sampled_from(["labels", "ancestors", "probabilities"]),
    "smoothing": st.sampled_from([0.0, 0.2]),
    "scale": st.sampled_from([1.0, 1.0, 1e-3, 15.0]),  # at 15, some rows of a pack have large logits
}


def cut_case(monkeypatch, dtype, classes, depth_bias, piece_size, rows, kind, smoothing, scale):
    torch.manual_seed(classes)
    monkeypatch.setattr(cpu, "_piece_size", lambda tables: piece_size)
    taxonomy = synthetic.ragged_taxonomy(classes, seed=rows, depth_bias=depth_bias)
    frame = hf.build_frame(taxonomy, gamma=2.0, seed=piece_size)  # equal frames would share one plan
    features, target = batch(frame, rows, dtype, kind == "probabilities")
    if kind != "probabilities":
        (with_ancestors(frame, target) if kind == "ancestors" else target)[1::5] = -100
    return (
        frame,
        scale * features,
        target,
        {"label_smoothing": smoothing, "partial_labels": kind == "ancestors"},
    )


@given(
    cut=st.fixed_dictionaries(ANY_CUT),
    dtype=st.sampled_from(TYPES),
    weighted=st.booleans(),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_any_cut_of_any_tree(instruction_set, monkeypatch, cut, dtype, weighted, reduction):
    frame, features, target, options = cut_case(monkeypatch, dtype, **cut)
    weight = torch.rand(frame.dim) + 0.1 if weighted else None
    compare(frame, features, target, weight=weight, reduction=reduction, **options)


@given(cut=st.fixed_dictionaries(ANY_CUT), ranks=st.integers(1, 4))
def test_any_cut_of_any_shard(monkeypatch, cut, ranks):
    frame, features, target, options = cut_case(monkeypatch, torch.float32, **cut)
    exact = results(frame, features.double(), target, "reference", alpha=0.4, reduction="none", **options)
    actual = sharded(Case("cpu", "tree"), frame, ranks, features, target, smoothing=cut["smoothing"])
    for ours, theirs in zip(actual, exact):
        assert_within_contract(ours, theirs, torch.float32)


@pytest.mark.parametrize("noise", [0.0, 1e-5, 1e-3])
@pytest.mark.parametrize("stray", [None, 0.0, 1e-7, 1e-4, 0.3], ids=lambda share: f"stray-{share}")
@pytest.mark.parametrize(("method", "piece_size"), [("tree", 40), ("tree", 2048), ("eigen", 0)])
def test_near_collapse(monkeypatch, method, piece_size, stray, noise):
    """Labels, or probabilities with a `stray` share on the nearest class."""
    monkeypatch.setattr(cpu, "_piece_size", lambda tables: piece_size)
    frame = hf.build_frame(synthetic.ranked_taxonomy(300), gamma=1.0, method=method, seed=piece_size)
    vectors = frame(torch.eye(300, dtype=torch.float64)).T
    target = labels = torch.randint(300, (16,))
    shares = torch.eye(300)[labels]
    if stray is not None:
        nearest = (vectors[labels] @ vectors.T).topk(2).indices[:, 1]
        target = shares = shares.lerp(torch.eye(300)[nearest], stray)
    features = (10 * (shares.double() @ vectors + noise * torch.randn(16, 300) / 300**0.5)).float()
    options = {"alpha": 1.0, "beta": 0.0, "reduction": "none"}
    loss, grad = loss_and_grad(
        lambda x: hf.fixed_frame_loss(x, target, frame, backend="cpu", **options), features
    )
    exact = loss_and_grad(lambda x: dense_loss(x, target, vectors, **options), features.double())

    def plain_formula(x):
        unit = vectors.float()
        cosines = x @ unit.T / x.norm(dim=1, keepdim=True)
        return (shares * (cosines[:, None] - unit @ unit.T).square().sum(2)).sum(1)

    eager = loss_and_grad(plain_formula, features)
    assert loss.min() >= 0
    assert ((loss - exact[0]).abs() <= (1e-5 * exact[0]).clamp_min(1e-7)).all()
    assert relative_error(grad, exact[1]) <= max(1e-5, 2 * relative_error(eager[1], exact[1]))


def test_no_thread_keeps_flushing_subnormals():
    """A thread that the kernel starts inherits its floating-point mode, and then serves torch."""
    program = """if True:
        import torch
        from haframe_fast import build_frame, synthetic
        from haframe_fast.backends import cpu

        torch.set_num_threads(1)
        tables = build_frame(synthetic.flat_taxonomy(20_000), gamma=1.0).tables
        plan, tiny = cpu.prepare_tree(tables, None), torch.full((1 << 18,), 1e-40)
        batches = {2: torch.ones(3, 20_000), 3: torch.ones(1, 20_000), 4: torch.ones(200, 20_000)}
        for threads, rows in batches.items():  # threads share a pack's pieces, or take whole packs
            torch.set_num_threads(threads)
            cpu.tree_product(plan, rows, False)
            assert (tiny * 2).view(torch.int32).all(), threads
    """
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", TREES)
@pytest.mark.parametrize(("rows", "soft"), [(1, False), (9, False), (3, True)])
def test_large_wide_and_deep_trees(name, rows, soft):
    compare(frame_of(name), *batch(frame_of(name), rows, soft=soft), label_smoothing=0.1 * soft)


@pytest.mark.parametrize("name", TREES)
def test_trained_looking_features(name):
    """Features near their class vector add up along the tree, where noise would cancel."""
    frame = frame_of(name)
    labels = torch.randint(frame.dim, (4,))
    compare(frame, 12 * frame.vectors(labels) + 4 * torch.randn(4, frame.dim) / frame.dim**0.5, labels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_on_a_long_row(dtype):
    compare(frame_of("long"), *batch(frame_of("long"), 3, dtype))


@pytest.mark.parametrize("file", ["inaturalist19_isa.txt", "inat21.csv", "tiered_imagenet_isa.txt"])
def test_real_taxonomies(instruction_set, file):
    frame = hf.build_frame(hf.Taxonomy.read(shared_file(f"taxonomies/{file}")), gamma=5.0)
    compare(frame, *batch(frame, 21))


@pytest.mark.parametrize(("name", "rows"), [("ranked", 1), ("ranked", 5), ("ranked", 150), ("long", 3)])
@pytest.mark.parametrize("soft", [False, True])
def test_the_threads_do_not_change_a_bit(threads, name, rows, soft):
    features, target = batch(frame_of(name), rows, soft=soft)
    outcomes = []
    for count in (1, 2, 3):
        threads(count)
        frame = frame_of(name)
        outcomes.append(
            [*results(frame, features, target, "cpu"), frame(features), frame.transpose(features)]
        )
        assert_same_results(outcomes[-1], outcomes[0], 0)


def test_a_row_does_not_depend_on_its_pack():
    """Other rows' labels and large logits send a piece down other paths."""
    frame = frame_of("ranked")
    features, labels = batch(frame, 8)
    features[5] *= 100
    together = results(frame, features, labels, "cpu", reduction="none")
    for row in range(8):
        alone = results(frame, features[[row] * 3], labels[[row] * 3], "cpu", reduction="none")
        assert_same_results([part[0] for part in alone], [part[row] for part in together], 0)


@pytest.mark.parametrize(("lead", "rival"), [(15, 0), (70, 0), (15, 40), (30, 48), (15, 200), (70, 200)])
def test_confident_rows_among_many_pieces(lead, rival):
    """The label's logit is `lead` above that of a far class, which is `rival` above the rest."""
    frame = frame_of("ranked")
    logits, labels = batch(frame, 5)
    logits[range(5), labels - 7], logits[range(5), labels] = rival, rival + lead
    features = frame.inverse(logits.double()).float()
    exact = results(frame, features.double(), labels, "reference", alpha=0.0, reduction="none")
    for ours, theirs in zip(results(frame, features, labels, "cpu", alpha=0.0, reduction="none"), exact):
        # A float32 logit is itself off by 6e-8 of its size, and so is its exponential.
        assert relative_error(ours, theirs) <= max(1e-5, 4 * 6e-8 * (rival + lead))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_end_of_a_row(instruction_set, dtype):
    for classes in range(32, 64):
        frame = hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=3.0)
        compare(frame, *batch(frame, 5, dtype), label_smoothing=0.1 * (classes % 3))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    ("name", "rows", "soft"), [("ranked", 21, False), ("ranked", 1, True), ("long", 5, True)]
)
def test_the_gradient_may_replace_the_features(name, rows, soft, dtype):
    frame = frame_of(name)
    features, target = batch(frame, rows, dtype, soft)
    call = hf.FixedFrameLoss(frame, backend="cpu")._prepare(features, target)
    call = call._replace(options=call.options._replace(need_grad=True))
    apart, together = launch(features, call), launch(features, call, features)
    assert torch.equal(together.loss, apart.loss) and torch.equal(features, apart.grad)


@pytest.mark.slow
def test_a_million_rows():
    frame = hf.build_frame(synthetic.ranked_taxonomy(10), gamma=2.0)
    compare(frame, *batch(frame, 1_000_000))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("factor", [1.0, 0.3, 1.5, 3e-4])
def test_every_half_value_rounds_as_in_torch(instruction_set, dtype, factor):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 4 if factor == 1.5 else 64)
    expected = (values.float() * torch.tensor(factor)).to(dtype)
    actual = cpu.scale_grad(values, None, torch.full((len(values),), factor), False)
    normal = ~(
        torch.minimum(values.abs(), expected.abs()).float() <= 2**-126
    )  # the kernels flush the others to 0
    torch.testing.assert_close(actual[normal], expected[normal], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("soft", [False, True])
def test_dense_rows_in_chunks(instruction_set, monkeypatch, dtype, soft):
    monkeypatch.setitem(dense.CHUNK_ELEMENTS, "cpu", 3 * 2100)
    vectors, features = torch.randn(2100, 43) / 6, torch.randn(10, 43).to(dtype)
    target = torch.randn(10, 2100).softmax(1) if soft else torch.randint(2100, (10,))
    options = {"weight": torch.rand(2100), "label_smoothing": 0.1}
    bare = vectors.double() if dtype == torch.float64 else vectors
    actual = loss_and_grad(
        lambda x: hf.fixed_frame_loss(x, target, bare, 0.4, backend="cpu", **options), features
    )
    expected = loss_and_grad(lambda x: dense_loss(x, target, vectors.double(), **options), features.double())
    for ours, theirs in zip(actual, expected):
        assert_within_contract(ours, theirs, dtype)


@pytest.mark.slow
def test_more_than_two_billion_elements():
    from haframe_fast.frame.memory import free_memory

    frame, rows = frame_of("flat"), 21_500
    if (free_memory(torch.device("cpu")) or 0) < 11e9:
        pytest.skip("needs 11 GB of free memory")
    few, few_labels = batch(frame, 4, torch.bfloat16)
    features, labels = few.repeat(rows // 4, 1), few_labels.repeat(rows // 4)
    assert features.numel() > 2**31
    criterion = hf.FixedFrameLoss(frame, reduction="none", backend="cpu")
    expected = loss_and_grad(lambda x: criterion(x, few_labels), few, torch.full((4,), 2.0))
    actual = loss_and_grad(lambda x: criterion(x, labels), features, torch.full((rows,), 2.0))
    assert all(torch.equal(ours[-4:], theirs) for ours, theirs in zip(actual, expected))


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("HAFRAME_FAST_CPU_ISA", "mmx")
    with pytest.raises(hf.BackendError, match="'mmx'.*portable"):
        cpu.instruction_set()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [2, 15, 16, 17, 2051])
def test_dense_rows_with_the_label_in_every_lane(instruction_set, classes, smoothing):
    vectors, features, labels = torch.randn(classes, 19), torch.randn(classes, 19), torch.arange(classes)
    options = {"label_smoothing": smoothing, "reduction": "sum"}
    actual = loss_and_grad(
        lambda x: hf.fixed_frame_loss(x, labels, vectors, 0.4, backend="cpu", **options), features
    )
    expected = loss_and_grad(lambda x: dense_loss(x, labels, vectors.double(), **options), features.double())
    for ours, theirs in zip(actual, expected):
        assert_within_contract(ours, theirs, torch.float32)
