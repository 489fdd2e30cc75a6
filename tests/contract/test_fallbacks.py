"""Each private name of torch has a public fallback that does its work."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import haframe_fast as hf
from haframe_fast._core import private
from tests.contract.cases import tree_frame
from tests.support import ROOT, assert_same_results, dense_loss, loss_and_grad, relative_error


@pytest.fixture
def public_only(monkeypatch):
    for name, fallback in private.FALLBACKS.items():
        monkeypatch.setattr(private, name, fallback)
    monkeypatch.setattr(private, "FIRST_UNKNOWN_TORCH", "2.0")


def test_no_other_module_uses_a_private_name():
    sources = [*(ROOT / "haframe_fast").rglob("*.py"), *(ROOT / "kernels").glob("*.py")]
    pattern = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|(?<!self)\._version\b|\._dynamo")
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["private.py"]


def test_a_missing_name_gives_the_fallback(monkeypatch):
    monkeypatch.setattr(private, "FALLBACKS", {})
    assert private._unless_torch_has("_C._gone._too")(print) is print


@pytest.mark.usefixtures("public_only")
class TestWithPublicNamesOnly:
    def test_the_loss_and_a_second_backward(self):
        frame, x, labels = tree_frame(7), torch.randn(3, 7, requires_grad=True), torch.arange(3)
        loss = hf.fixed_frame_loss(x, labels, frame)
        (3 * loss).backward(retain_graph=True)
        (-2 * loss).backward()
        assert_same_results(
            (loss, x.grad), loss_and_grad(lambda x: dense_loss(x, labels, frame.vectors()), x)
        )

    def test_torch_func_is_noticed(self):
        frame = tree_frame(7)
        assert relative_error(torch.func.jacrev(frame)(torch.randn(7)), frame.vectors()) < 1e-6
        with pytest.raises(RuntimeError, match="torch.func"):
            torch.func.grad(lambda x: hf.fixed_frame_loss(x, torch.tensor(0), frame))(torch.randn(7))

    def test_a_fake_mode_is_noticed(self):
        with FakeTensorMode():
            assert private.dispatch_modes()
        assert not private.dispatch_modes()

    @pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
    def test_a_trace_is_noticed(self):
        with pytest.raises(RuntimeError, match="cannot be exported or traced"):
            torch.jit.trace(hf.FixedFrameLoss(tree_frame(7)), (torch.randn(3, 7), torch.arange(3)))

    def test_a_changed_frame_tensor_is_followed(self):
        vectors, x, labels = torch.randn(6, 4), torch.randn(3, 4), torch.arange(3)
        criterion = hf.FixedFrameLoss(vectors)
        vectors.normal_()
        assert relative_error(criterion(x, labels), dense_loss(x, labels, vectors)) < 1e-5

    def test_the_assertion(self):
        private.assert_async(torch.tensor(True), "")
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            private.assert_async(torch.tensor(False), "")

    def test_the_stream(self, monkeypatch):
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=index + 7)
        )
        assert private.current_stream(1) == 8

    def test_a_function_is_applied(self):
        class Twice(torch.autograd.Function):
            forward = backward = staticmethod(lambda ctx, x: 2 * x)

        assert loss_and_grad(private.bare_apply(Twice), torch.ones(()))[1] == 2

    def test_a_function_is_called_once_while_tracing(self):
        calls = []
        factor = private.constant_while_tracing(lambda: calls.append(1) or 3)
        compiled = torch.compile(lambda x: factor() * x, fullgraph=True, backend="eager")
        assert (compiled(torch.ones(())), compiled(torch.ones(())), calls) == (3, 3, [1])
