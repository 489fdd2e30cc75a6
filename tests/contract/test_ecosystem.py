import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.interface.backend import Call, LossOptions
from haframe_fast.loss.functional import term_weights_tensor
from haframe_fast.ops.dispatch import flatten_call
from tests.contract.cases import HALF_TYPES, above_the_back_ends
from tests.support import (
    assert_same_results,
    assert_within_contract,
    dense_loss,
    loss_and_grad,
    relative_error,
)


@pytest.fixture
def counter():
    """A back end for `torch.compile` that counts its graphs, with none left from other tests."""
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("cast", [False, True], ids=["float32-features", "half-features"])
def test_autocast(case, dtype, cast):
    features, target = case.batch(dtype=dtype if cast else torch.float32)
    with torch.autocast(case.device, dtype=dtype):
        loss, grad = loss_and_grad(lambda x: case.criterion()(x, target), features)
    exact = loss_and_grad(lambda x: dense_loss(x, target.cpu(), case.vectors()), features.cpu().double())
    assert loss.dtype == torch.float32
    assert_within_contract(loss, exact[0], features.dtype)
    assert_within_contract(grad, exact[1], features.dtype)


@above_the_back_ends
def test_grad_scaler(case):
    features, target = case.batch()
    criterion, shift = case.criterion(), torch.nn.Parameter(torch.zeros_like(features))
    scaler, optimizer = torch.amp.GradScaler(case.device), torch.optim.SGD([shift], lr=1.0)
    scaler.scale(criterion((features + shift).half(), target)).backward()
    scaler.step(optimizer)
    exact = loss_and_grad(
        lambda x: dense_loss(x, target.cpu(), case.vectors()), features.half().cpu().double()
    )
    assert_within_contract((-shift * 65536).half(), exact[1] * 65536, torch.float16)


@above_the_back_ends
def test_half_does_not_degrade_the_frame(case):
    features, target = case.batch()
    expected = case.criterion()(features, target)
    assert torch.equal(case.criterion().half()(features, target), expected)
    assert torch.equal(case.criterion().bfloat16().float()(features, target), expected)


@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=pytest.mark.slow)])
@above_the_back_ends
def test_compile_in_one_graph(case, inductor, counter):
    dtype = torch.float32 if inductor else torch.float16
    features, target = case.batch(dtype=dtype)
    target[5] = -100
    criterion = case.criterion(weight=torch.rand(37), label_smoothing=0.1)

    def step(x):
        details = criterion(2 * x, target, details=True)
        return 3 * details.loss + details.cosine + details.logits.float().mean()

    compiled = torch.compile(step, fullgraph=True, backend="inductor" if inductor else counter)
    actual, expected = loss_and_grad(compiled, features), loss_and_grad(step, features)
    assert_same_results(actual, expected)
    assert not actual[1][5].any()


@above_the_back_ends
def test_compiled_logits_and_changing_batch_sizes(case, counter):
    criterion = case.criterion()

    def step(x, target):
        return criterion(x, target) + criterion.frame(x).square().mean()

    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for rows in (4, 5, 6, 9):
        features, target = case.batch(rows)
        actual, expected = (
            loss_and_grad(lambda x, f=f, y=target: f(x, y), features) for f in (compiled, step)
        )
        assert_same_results(actual, expected)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("functional", [False, True], ids=["module", "functional"])
@above_the_back_ends
def test_changing_alpha_does_not_recompile(case, functional, counter):
    features, target = case.batch()
    criterion = case.criterion()

    def call(x, alpha):
        return hf.fixed_frame_loss(x, target, criterion.frame, alpha, backend=case.backend)

    compiled = torch.compile(call if functional else criterion, fullgraph=True, backend=counter)
    for alpha in (0.1, 0.2, 0.3, 0.5, 0.8):
        criterion.alpha = alpha
        loss = compiled(features, alpha if functional else target)
        assert (
            relative_error(loss, dense_loss(features.cpu().double(), target.cpu(), case.vectors(), alpha))
            < 1e-5
        )
    assert counter.frame_count == (2 if functional else 1)  # a float argument starts as a constant


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck(case, reduction):
    """A back end's outputs must fit the operator's. The rest of `opcheck` is the same for all of them."""
    features, target = case.batch(5)
    frame, options = (
        case.frame(),
        LossOptions(-100, reduction, 0.1, True, reduction == "none", backend=case.backend),
    )
    term_weights = term_weights_tensor(0.4, None, features.device)
    call = flatten_call(Call(frame.tables, target, None, term_weights, options))
    calls = {torch.ops.haframe_fast.fixed_frame_loss: call}
    if case.kind == "tree":
        calls[torch.ops.haframe_fast.tree_product] = (frame.tables.key, reduction == "none", case.backend)
    whole = case.backend in ("cpu", "cuda") and case.kind != "wide"
    parts = {} if whole else {"test_utils": ("test_schema", "test_faketensor")}
    for operator, arguments in calls.items():
        checks = torch.library.opcheck(operator, (features.requires_grad_(), *arguments), **parts)
        assert set(checks.values()) == {"SUCCESS"}


VIEWS = {
    "transposed": lambda x: x.T.contiguous().T if x.dim() == 2 else x,
    "sliced": lambda x: torch.stack([x, x], -1)[..., 1],
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_strided_tensors(case, name, soft):
    if case.is_interpreted and name != "misaligned":
        pytest.skip("a back end gets a contiguous copy of such a view, which the other back ends check")
    tensors = [*case.batch(soft=soft), torch.rand(37), torch.rand(11), torch.rand(11, 37)]
    views = [VIEWS[name](tensor.to(case.device)) for tensor in tensors]
    frame, named = case.frame(), {"backend": case.backend} if case.kind == "tree" else {}

    def run(features, target, weight, upstream, logit_upstream):
        options = {"weight": weight, "reduction": "none", "backend": case.backend}
        return (
            *loss_and_grad(lambda x: hf.fixed_frame_loss(x, target, frame, **options), features, upstream),
            *loss_and_grad(lambda x: frame(x, **named), features, logit_upstream),
        )

    copies = [view.clone(memory_format=torch.contiguous_format) for view in views]
    assert_same_results(run(*views), run(*copies))


@above_the_back_ends
def test_copies_give_the_same_loss(case):
    features, target = case.batch()
    criterion = case.criterion(alpha=0.2, weight=torch.rand(37))
    expected = criterion(features, target)
    restored = case.criterion(alpha=0.2, weight=torch.ones(37))
    restored.load_state_dict(criterion.state_dict())
    moved = copy.deepcopy(criterion).to("meta").to_empty(device=case.device)
    moved.load_state_dict(criterion.state_dict())
    for twin in (
        copy.copy(criterion),
        copy.deepcopy(criterion),
        pickle.loads(pickle.dumps(criterion)),
        restored,
        moved,
    ):
        assert torch.equal(twin(features, target), expected)
        twin.alpha = 0.9
    assert torch.equal(criterion(features, target), expected)


@above_the_back_ends
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3)])
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_leading_dimensions(case, leading, soft):
    features, target = case.batch(torch.Size(leading).numel(), soft=soft)
    criterion = case.criterion(reduction="none")
    shaped = criterion(features.view(*leading, -1), target.view(leading + target.shape[1:]), details=True)
    assert shaped.loss.shape == shaped.cosine.shape == leading
    assert shaped.logits.shape == (*leading, 37)
    assert torch.equal(shaped.loss.reshape(-1), criterion(features, target, details=True).loss)


@above_the_back_ends
def test_equal_frames_share_a_compiled_graph(case, counter):
    features, target = case.batch()
    step = torch.compile(lambda criterion: criterion(features, target), fullgraph=True, backend=counter)
    assert torch.equal(step(case.criterion()), step(case.criterion()))
    assert counter.frame_count == 1


def test_calls_from_several_threads(case):
    rows = 4 if case.is_interpreted else 200
    criterion, batches = case.criterion(257), [case.batch(rows, 257) for _ in range(min(rows, 12))]

    def run(batch):
        return loss_and_grad(lambda x: criterion(x, batch[1]), batch[0])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, batches))
    for result, batch in zip(results, batches):
        assert_same_results(result, run(batch))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")
def test_forked_data_loader(case):
    if case.device != "cpu":
        pytest.skip("CUDA cannot be used after a fork")
    rows = 8 if case.backend == "triton" else 600  # enough for the parent to start its threads
    criterion, batch = case.criterion(257), case.batch(rows, 257)
    expected = criterion(*batch)
    loader = torch.utils.data.DataLoader(
        [0, 1],
        num_workers=1,
        collate_fn=lambda _: criterion(*batch),
        multiprocessing_context="fork",
        timeout=120,
    )
    assert [relative_error(loss, expected) < 1e-6 for loss in loader] == [True, True]


IN_A_NEW_PROCESS = """
for criterion, features, labels, expected in jobs:
    assert abs(criterion(features, labels) / expected - 1) < 1e-6
    assert criterion.frame(features).shape[1] == criterion.frame.num_classes
"""


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_loss_goes_to_a_new_process(method):
    frames = [
        hf.build_frame(synthetic.ranked_taxonomy(10_000), gamma=2.0),  # more than a pipe holds
        hf.build_frame(synthetic.ragged_taxonomy(9), gamma=2.0, method="eigen"),
        torch.randn(4, 6),
    ]
    jobs = []
    for criterion in map(hf.FixedFrameLoss, frames):
        batch = torch.randn(1, criterion.frame.dim), torch.tensor([3])
        jobs.append((criterion, *batch, criterion(*batch).item()))
    child = multiprocessing.get_context(method).Process(target=exec, args=(IN_A_NEW_PROCESS, {"jobs": jobs}))
    child.start()
    child.join(300)
    child.kill()
    assert child.exitcode == 0


def test_a_call_leaves_the_floating_point_mode_alone(case):
    features, target = case.batch()
    loss_and_grad(lambda x: case.criterion()(x, target), features)
    assert (torch.full((2**17,), 1e-30) * 1e-10).view(torch.int32).all()  # enough for every thread
