"""The sharded layer on one rank of NCCL. The same steps run on gloo, so that they are known to work."""

import copy
import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn

import haframe_fast as hf
from haframe_fast import synthetic
from tests.support import assert_same_results

CLASSES, WIDTH, ROWS = 1011, 16, 21


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def mesh(request):
    if request.param == "cuda" and not (torch.cuda.is_available() and dist.is_nccl_available()):
        pytest.skip("needs a CUDA device and NCCL")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, socket.if_indextoname(1))  # the loopback, since there may be no network
        kind = "nccl" if request.param == "cuda" else "gloo"
        dist.init_process_group(kind, store=dist.HashStore(), rank=0, world_size=1)
        yield dist.device_mesh.init_device_mesh(request.param, (1,))
        dist.destroy_process_group()


def models(mesh, **options):
    """A backbone and a sharded layer, and the same with a whole layer that runs the reference."""
    frame = hf.build_frame(synthetic.ranked_taxonomy(CLASSES), gamma=3.0)
    layer = hf.FrameLinear(WIDTH, frame, chunk_size=8, **options)
    sharded = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer).to(mesh.device_type)
    whole = copy.deepcopy(sharded)
    whole[1].backend = "reference"
    hf.distributed.shard_classes(layer, mesh)
    return sharded, whole


def step(model, inputs, target, dtype):
    """The loss, the clipped norm, the gradients, and the parameters after AdamW in the device's own form."""
    optimizer = torch.optim.AdamW(hf.distributed.parameter_groups(model.parameters()), eps=1e-2)
    backbone, layer = model
    with torch.autocast(inputs.device.type, dtype, enabled=dtype != torch.float32):
        loss = layer(backbone(inputs), target)
    (256 * loss.sum()).backward()
    norm = hf.distributed.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    tensors = [tensor for parameter in model.parameters() for tensor in (parameter.grad, parameter.detach())]
    return [loss, norm, *(each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)]


@pytest.mark.parametrize(
    ("dtype", "soft", "reduction"),
    [(torch.bfloat16, False, "mean"), (torch.float32, True, "none"), (torch.float16, False, "sum")],
    ids=str,
)
def test_a_step_equals_the_whole_layers(mesh, dtype, soft, reduction):
    inputs = torch.randn(ROWS, WIDTH, device=mesh.device_type)
    target = (3 * torch.randn(ROWS, CLASSES)).softmax(1) if soft else torch.randint(CLASSES, (ROWS,))
    results = [
        step(model, inputs, target.to(inputs.device), dtype) for model in models(mesh, reduction=reduction)
    ]
    assert_same_results(*results, max(2e-5, 4 * torch.finfo(dtype).eps))


def test_predictions_equal_the_whole_layers(mesh):
    hidden = torch.randn(ROWS, WIDTH, device=mesh.device_type)
    results = [(layer(hidden), layer.top_k(hidden, 3).probabilities) for _, layer in models(mesh)]
    assert_same_results(*results, 2e-5)
