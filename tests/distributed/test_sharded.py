"""A sharded layer on real gloo processes, compared with one process. Each world size starts once."""

import copy
import math
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import haframe_fast as hf
from haframe_fast import backends, synthetic
from haframe_fast.ops import chunks
from tests.classifier.trees import random_ontology
from tests.distributed.launch import launch
from tests.support import assert_within_contract, relative_error

WIDTH, ROWS = 6, 13
SHARES = {1: [13], 2: [4, 9], 3: [8, 0, 5], 4: [0, 6, 2, 5]}
TREES = {
    "ragged": lambda: synthetic.ragged_taxonomy(37),
    "deep": lambda: synthetic.chain_taxonomy(60),
    "five": lambda: synthetic.ragged_taxonomy(5),  # the last of four ranks gets no class
}
WEIGHT = torch.linspace(0.2, 2, 37)
RUNS = {
    "plain": {},
    "deep": {"tree": "deep", "reduction": "sum", "alpha": 0.1},
    "five": {"tree": "five", "bias": False},
    "options": {"weight": WEIGHT, "label_smoothing": 0.2, "ignore_index": 3, "wrap": "fully_shard"},
    "none": {"reduction": "none", "weight": WEIGHT},
    "probabilities": {"targets": "soft", "weight": WEIGHT, "label_smoothing": 0.1},
    "ancestors": {"targets": "ancestors", "partial_labels": True, "weight": WEIGHT, "label_smoothing": 0.1},
    "logits": {"targets": "logits"},
    "reference": {"backend": "reference"},
    "frozen": {"frozen": True},
    "foreach": {"form": {"foreach": True}, "norm_type": 2.0},
    "fused": {"form": {"fused": True}, "norm_type": math.inf},
    "meshes": {"form": {"foreach": True}, "norm_type": 2.0, "wrap": "fully_shard", "tree": "five"},
}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def own(rows, mesh):
    return rows if mesh is None else rows.split(SHARES[mesh.size()])[dist.get_rank()]


def make(mesh, tree="ragged", wrap="ddp", seed=0, **options):
    torch.manual_seed(0)
    frame = hf.build_frame(TREES[tree](), gamma=2.0, seed=seed)
    backbone, layer = nn.Linear(WIDTH, WIDTH), hf.FrameLinear(WIDTH, frame, chunk_size=5, **options)
    if mesh is not None:
        assert hf.distributed.shard_classes(layer, mesh) is layer
        flat = init_device_mesh("cpu", (mesh.size(),))
        backbone = DistributedDataParallel(backbone) if wrap == "ddp" else fully_shard(backbone, mesh=flat)
    return nn.ModuleDict({"backbone": backbone, "layer": layer})


def loss_of(model, mesh, step, targets="labels"):
    generator, layer = torch.Generator().manual_seed(step), model["layer"]
    hidden = model["backbone"](own(torch.randn(ROWS, WIDTH, generator=generator), mesh)).tanh()
    count = layer.out_features + 5 * (targets == "ancestors")
    target = torch.randint(count, (ROWS,), generator=generator)
    if targets == "logits":  # any loss of the logits, as the mean of the ranks' objectives
        ranks = 1 if mesh is None else mesh.size()
        return F.cross_entropy(layer(hidden), own(target, mesh), reduction="sum") * ranks / ROWS
    target[0], target[1] = layer.ignore_index, count - 1
    if targets == "soft":
        target = (3 * torch.randn(ROWS, count, generator=generator)).softmax(1)
    loss = layer(hidden, own(target, mesh))
    return loss if loss.dim() == 0 else loss @ torch.rand(ROWS, generator=generator)


def train(mesh, targets="labels", frozen=False, form=None, norm_type=None, **options):
    """The losses and gradients of three steps, and the parameters after them."""
    model, seen = make(mesh, **options), []
    model["layer"].requires_grad_(not frozen)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if form is None:
        optimizer = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(hf.distributed.parameter_groups(parameters), lr=0.05, eps=1e-3, **form)
    clip = torch.nn.utils.clip_grad_norm_ if mesh is None else hf.distributed.clip_grad_norm_
    for step in range(3):
        optimizer.zero_grad()
        (loss := loss_of(model, mesh, step, targets)).backward()
        if targets != "logits":
            seen.append(loss.detach())
        if norm_type is not None:
            seen.append(clip(parameters, 0.01, norm_type))
        seen += [whole(parameter.grad) for parameter in parameters]
        optimizer.step()
    return seen + [whole(parameter) for parameter in parameters]


def predict(mesh, tree):
    layer = make(mesh, tree)["layer"]
    hidden = own(3 * torch.randn(ROWS, WIDTH), mesh)
    folded = hf.fold_frame(nn.Sequential(layer))
    assert type(folded[0]) is nn.Linear
    return [whole(values) for values in (layer(hidden), folded(hidden), *layer.top_k(hidden, 4))]


def half_types(mesh):
    results = []
    for dtype in (torch.bfloat16, torch.float16):
        layer = make(mesh)["layer"]
        hidden, target = own(torch.randn(ROWS, WIDTH), mesh), own(torch.randint(37, (ROWS,)), mesh)
        with torch.autocast("cpu", dtype):
            loss = layer(hidden, target)
        (65536 * loss).backward()
        results.append((loss.detach(), whole(layer.feature_weight.grad)))
    return results


def resume(mesh, folder, save):
    """The loss after a third step of AdamW, of which the first two are taken here or read."""
    model = make(mesh, wrap="fully_shard", seed=0 if save else 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

    def take(step):
        optimizer.zero_grad()
        loss_of(model, mesh, step).backward()
        optimizer.step()

    for step in range(2 * save):
        take(step)
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
    (dcp.save if save else dcp.load)(state, checkpoint_id=folder / "checkpoint", no_dist=mesh is None)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    take(2)
    return loss_of(model, mesh, 3).detach()


def error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def failures(mesh):
    last, shard = dist.get_rank() == mesh.size() - 1, hf.distributed.shard_classes
    layer, hidden, labels = make(mesh)["layer"], torch.randn(2, WIDTH), torch.tensor([0, 1])
    dense = hf.FrameLinear(WIDTH, hf.simplex_etf(5))
    other = copy.deepcopy(layer)
    other.alpha = 0.1 + 0.1 * last
    drawing = copy.deepcopy(layer)
    drawing.draws = 8
    ontology = hf.FrameLinear(WIDTH, hf.build_frame(random_ontology(40, 2), gamma=2.0), partial_labels=True)
    return {
        "frames": error_of(lambda: make(mesh, seed=int(last))),
        "dense": error_of(lambda: shard(dense, mesh)),
        "twice": error_of(lambda: shard(layer, mesh)),
        "label": error_of(lambda: layer(hidden, labels + 36 * last)),
        "shape": error_of(lambda: layer.top_k(hidden[:, int(last) :])),
        "calls": error_of(lambda: layer(hidden, None if last else labels)),
        "alpha": error_of(lambda: other(hidden, labels)),
        "draws": error_of(lambda: drawing(hidden, labels)),
        "margin": error_of(
            lambda: shard(hf.FrameLinear(WIDTH, layer.frame, margin=1.0), mesh)(hidden, labels)
        ),
        "ontology": error_of(lambda: shard(ontology, mesh)(hidden, labels)),
        "afterwards": float(layer(hidden, labels).detach()),
        "empty": layer(hidden[:0], labels[:0]).detach(),
    }


def from_meta(mesh):
    torch.manual_seed(dist.get_rank() // 2)
    with torch.device("meta"):
        layer = hf.FrameLinear(WIDTH, hf.build_frame(TREES["ragged"](), gamma=2.0))
    hf.distributed.shard_classes(layer, mesh)
    loss = layer(torch.randn(2, WIDTH), torch.tensor([0, 1]))
    return len(layer.feature_weight.to_local()), whole(layer.feature_weight), loss.detach()


def collectives(mesh):
    """How many a step takes, with one chunk and with four."""
    layer, counts = make(mesh)["layer"], []
    for layer.chunk_size in (4 * mesh.size(), mesh.size()):
        names = ("all_gather", "all_reduce", "all_to_all_single")
        spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
        with mock.patch.multiple(dist, **spies):
            layer(torch.randn(4, WIDTH, requires_grad=True), torch.arange(4)).backward()
        counts.append(sum(spy.call_count for spy in spies.values()))
    return counts


class Operations(TorchDispatchMode):
    """Counts all that reaches torch's dispatcher: views, allocations and collectives too."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


def operations_a_chunk(mesh, soft=False, dtype=torch.float32, **options):
    """The growth from one chunk to three. A chunk's rows do not divide by the ranks, nor do the classes."""
    layer, counts = (
        make(mesh, weight=WEIGHT, label_smoothing=0.1, partial_labels=True, **options)["layer"],
        [],
    )
    layer.to(dtype)
    for rows in (2, 2, 7):  # the first call makes the tables
        hidden = torch.randn(rows, WIDTH, dtype=dtype, requires_grad=True)
        target = torch.rand(rows, 37) if soft else torch.arange(rows)
        layer.zero_grad()
        with Operations() as operations:
            layer(hidden, target).backward()
        counts.append(operations.count)
    return (counts[2] - counts[1]) / 2


def all_operations(mesh):
    """For Triton as on a GPU: rows are padded, and the interpreter's own use of torch is left out."""
    results = {}
    for backend in ("cpu", "triton"):
        if reason := backends.load(backend).why_not(torch.device("cpu"), torch.float32, False):
            results[backend] = reason
            continue
        with ExitStack() as patches:
            if backend == "triton":
                patches.enter_context(mock.patch("haframe_fast.kernels.launch.Kernel.launch"))
                patches.enter_context(mock.patch.dict(chunks.ROW_ALIGNMENT, cpu=16))
            results[backend] = {
                (soft, str(dtype)): operations_a_chunk(mesh, soft, dtype, backend=backend)
                for soft in (False, True)
                for dtype in (torch.float32, torch.bfloat16, torch.float16)
            }
    return results


def scenarios(mesh):
    results = {name: train(mesh, **run) for name, run in RUNS.items()}
    results |= {f"predict {tree}": predict(mesh, tree) for tree in TREES}
    return results | {"half": half_types(mesh), "failures": failures(mesh), "meta": from_meta(mesh)}


def worker(rank, folder):
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (size,))
    results = {
        "line": scenarios(mesh),
        "collectives": collectives(mesh),
        "resumed": resume(mesh, folder, size == 2),
    }
    if size == 2:
        results["operations"] = all_operations(mesh)
    if size == 4:
        results["grid"] = scenarios(init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "classes")))
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def world(folder):
    started = {2: launch(worker, 2, folder)}  # first, since it writes the checkpoint
    return lambda size: started.get(size) or started.setdefault(size, launch(worker, size, folder))


slow = pytest.mark.slow
MESHES = [(2, "line"), *(pytest.param(mesh, marks=slow) for mesh in [(3, "line"), (4, "line"), (4, "grid")])]
pytestmark = pytest.mark.xdist_group("sharded")


@pytest.fixture(params=MESHES, ids=str)
def ranks(request, world):
    size, shape = request.param
    return [results[shape] for results in world(size)]


@pytest.mark.parametrize("name", RUNS)
def test_steps_match_one_process(ranks, name):
    expected = train(None, **RUNS[name])
    for results in ranks:
        for actual, exact in zip(results[name], expected, strict=True):
            assert_within_contract(actual, exact, torch.float32)


@pytest.mark.parametrize("tree", TREES)
def test_each_rank_gets_the_predictions_for_its_rows(ranks, tree):
    joined = [torch.cat(parts) for parts in zip(*(results[f"predict {tree}"] for results in ranks))]
    assert [len(results[f"predict {tree}"][0]) for results in ranks] == SHARES[len(ranks)]
    for actual, expected in zip(joined, predict(None, tree), strict=True):
        assert_within_contract(actual.float(), expected.float(), torch.float32)


def test_autocast_errs_no_more_than_twice_as_much_as_one_process(ranks):
    layer = make(None)["layer"].double()
    (65536 * layer(torch.randn(ROWS, WIDTH).double(), torch.randint(37, (ROWS,)))).backward()
    for (loss, grad), (one_loss, one_grad) in zip(ranks[0]["half"], half_types(None)):
        assert_within_contract(loss, one_loss, torch.float32)
        exact = layer.feature_weight.grad
        assert relative_error(grad, exact) <= 2 * relative_error(one_grad, exact)


def test_a_fault_on_one_rank_raises_on_all_and_the_next_call_works(ranks):
    for results in ranks:
        errors = results["failures"]
        assert "FrameError: ranks 0 and" in errors["frames"]
        assert "only a tree frame can be sharded" in errors["dense"]
        assert "not sharded yet" in errors["twice"]
        assert errors["label"].startswith("IndexError") and "label 37 is out of range" in errors["label"]
        assert errors["shape"].startswith("ValueError") and "(2, 5)" in errors["shape"]
        assert f"rank {len(ranks) - 1} has logits" in errors["calls"]
        assert "alpha=0.1" in errors["alpha"] and "alpha=0.2" in errors["alpha"]
        assert "only the exact gradient" in errors["draws"]
        assert "several parents" in errors["ontology"]
        assert "takes no margin" in errors["margin"]
        assert errors["afterwards"] == ranks[0]["failures"]["afterwards"] > 0
        assert errors["empty"].isnan()
    assert f"on rank {len(ranks) - 1}" in ranks[0]["failures"]["label"]


def test_from_the_meta_device_each_rank_draws_its_own_shard(ranks):
    for held, weight, loss in (results["meta"] for results in ranks):
        assert held <= 19 and loss.isfinite()
        assert torch.equal(weight, ranks[0]["meta"][1])
        assert len(weight.unique(dim=0)) == 37 and 0.3 < weight.abs().max() <= WIDTH**-0.5


def test_a_chunk_takes_two_collectives(world):
    # Beside it: the row counts, the rows, the labels, the loss, the upstream factor and the rows' gradient.
    assert world(2)[0]["collectives"] == [6 + 2, 6 + 8]


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_chunk_takes_at_most_60_torch_operations(world, backend):
    for counts in (results["operations"][backend] for results in world(2)):
        if isinstance(counts, str):
            pytest.skip(counts)
        assert 20 < min(counts.values()) <= max(counts.values()) <= 60, counts


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("size", [1, pytest.param(3, marks=slow)])
def test_a_checkpoint_of_two_ranks_resumes_on_others(world, folder, size):
    expected = world(2)[0]["resumed"]
    actual = resume(None, folder, False) if size == 1 else world(size)[0]["resumed"]
    assert_within_contract(actual, expected, torch.float32)
