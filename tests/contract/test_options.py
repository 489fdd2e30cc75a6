"""`partial_labels` and `class_dim`, which are handled above the back ends."""

import pytest
import torch
import torch.nn.functional as F

import haframe_fast as hf
from haframe_fast import backends
from tests.support import assert_same_results, loss_and_grad, relative_error

TAXONOMY = hf.Taxonomy.from_paths(
    ["pet > cat", "tree > oak", "pet > dog", "tree > conifer > fir", "pet > rat"]
)
BELOW = {"cat": [0], "pet": [0, 2, 4], "tree": [1, 3], "conifer": [3], "oak": [1]}
FRAMES = {
    "tree": lambda: hf.build_frame(TAXONOMY, gamma=2.0),
    "eigen": lambda: hf.build_frame(TAXONOMY, gamma=2.0, method="eigen", dim=7),
    "vectors": lambda: hf.DenseFrame.from_vectors(torch.randn(5, 6), taxonomy=TAXONOMY),
}


@pytest.fixture(params=FRAMES)
def frame(request):
    return FRAMES[request.param]()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_an_ancestor_label_takes_the_mean_weight_below_it(frame, compiled):
    weight, labels = torch.tensor([1.0, 2.0, 4.0, 8.0, 16.0]), TAXONOMY.encode(list(BELOW))
    criterion = hf.FixedFrameLoss(frame, 0, weight=weight, partial_labels=True, backend="reference")
    if compiled:
        criterion = torch.compile(criterion, fullgraph=True, backend="eager")

    def by_hand(x):
        rows = zip(frame(x).softmax(1), BELOW.values())
        total = sum(-weight[below].mean() * row[below].sum().log() for row, below in rows)
        return total / sum(weight[below].mean() for below in BELOW.values())

    x = torch.randn(5, frame.dim)
    assert_same_results(loss_and_grad(lambda x: criterion(x, labels), x), loss_and_grad(by_hand, x))


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_the_option_changes_nothing_for_classes(frame, soft):
    x, target = torch.randn(5, frame.dim), torch.rand(5, 5) if soft else torch.arange(5)
    options = {"weight": torch.rand(5), "label_smoothing": 0.1}
    losses = [hf.fixed_frame_loss(x, target, frame, partial_labels=on, **options) for on in (False, True)]
    assert relative_error(*losses) < 1e-6


def test_an_ancestor_label_without_the_option_names_it(frame):
    x, beyond = torch.randn(1, frame.dim), torch.tensor([TAXONOMY.tree.num_nodes])
    with pytest.raises(IndexError, match="out of range.*partial_labels=True"):
        hf.fixed_frame_loss(x, TAXONOMY.encode(["pet"]), frame)
    for partial_labels in (False, True):
        with pytest.raises(IndexError, match="label 9 is out of range[^;]*$"):
            hf.fixed_frame_loss(x, beyond, frame, partial_labels=partial_labels)


def test_ancestor_labels_need_a_tree():
    grades = hf.build_frame([[0, 1, 2], [1, 0, 1], [2, 1, 0]], gamma=2.0, method="eigen")
    for frame in (hf.simplex_etf(3), torch.eye(3), grades):
        with pytest.raises(ValueError, match="needs a frame whose taxonomy is a tree"):
            hf.FixedFrameLoss(frame, partial_labels=True)
        with pytest.raises(ValueError, match="needs a frame whose taxonomy is a tree"):
            hf.fixed_frame_loss(torch.ones(3, 3), torch.arange(3), frame, partial_labels=True)


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("class_dim", [1, -3])
def test_class_dim_is_that_of_cross_entropy(frame, soft, class_dim):
    x, upstream = torch.randn(2, frame.dim, 3, frame.dim), torch.rand(2, 3, frame.dim)
    target = torch.rand(2, 5, 3, frame.dim) if soft else torch.randint(5, (2, 3, frame.dim))
    criterion = hf.FixedFrameLoss(frame, 0, reduction="none", class_dim=class_dim)

    def logits(x):
        return torch.einsum("kd,ndhw->nkhw", frame.vectors(), x)

    expected = loss_and_grad(lambda x: F.cross_entropy(logits(x), target, reduction="none"), x, upstream)
    assert_same_results(loss_and_grad(lambda x: criterion(x, target), x, upstream), expected)
    assert relative_error(criterion(x, target, details=True).logits, logits(x)) < 1e-6


def test_the_frames_maps_take_class_dim(frame):
    for method, width in ((frame, frame.dim), (frame.transpose, 5), (frame.inverse, 5)):
        x = torch.randn(2, width, 3, 4)
        assert torch.equal(method(x, class_dim=1), method(x.movedim(1, -1)).movedim(-1, 1))


@pytest.mark.parametrize("name", ["tree_loss", "tree_product"])
def test_channels_last_is_not_copied(name, monkeypatch):
    frame, backend, seen = FRAMES["tree"](), backends.load("reference"), []
    run = getattr(backend, name)
    monkeypatch.setattr(backend, name, lambda *args: seen.append(args[1].data_ptr()) or run(*args))
    x = torch.randn(2, 5, 3, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    options = {"class_dim": 1, "backend": "reference"}
    if name == "tree_loss":
        (result,) = torch.autograd.grad(
            hf.fixed_frame_loss(x, torch.ones(2, 3, 4).long(), frame, **options), x
        )
    else:
        result = frame(x, **options)
    assert seen == [x.data_ptr()]
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [False, True], ids=["logits", "loss"])
def test_a_doubtful_class_dim_is_named(frame, loss):
    def call(*shape, **options):
        x, labels = torch.randn(shape), torch.zeros(shape[:-1]).long()
        return hf.fixed_frame_loss(x, labels, frame, **options) if loss else frame(x, **options)

    width = frame.dim
    with pytest.raises(ValueError, match="dimension 1 or in the last.*class_dim=-1"):
        call(2, width, width)
    call(2, width, width, class_dim=-1), call(width, width), call(width, 2, width)
    with pytest.raises(ValueError, match="class_dim=1 if"):
        call(2, width, 3)
    for class_dim in (2, 3, -4):
        with pytest.raises(ValueError, match=f"class_dim={class_dim}, got shape"):
            call(2, width, 3, class_dim=class_dim)
    with pytest.raises(TypeError, match="class_dim to be an integer"):
        call(2, width, 3, class_dim=1.0)
