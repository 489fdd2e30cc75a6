"""The layer under DDP and FSDP, in two processes, against one process with the whole batch."""

import copy
import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import haframe_fast as hf
from haframe_fast import synthetic


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6)
        self.fc = hf.FrameLinear(6, hf.build_frame(synthetic.ragged_taxonomy(13), gamma=2.0), chunk_size=2)

    def forward(self, inputs, target):
        return self.fc(self.body(inputs), target)


def train(model, inputs, labels):
    """Two steps, each of which adds up the gradients of two batches."""
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(2):
        optimizer.zero_grad()
        for batch in zip(inputs, labels):
            model(*batch).backward()
        optimizer.step()


def run_rank(rank, store):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(0)
    whole, inputs, labels = Network(), torch.randn(2, 10, 4), torch.randint(13, (2, 10))
    replicated, sharded = copy.deepcopy(whole), copy.deepcopy(whole)
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(sharded.fc, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    register_fsdp_forward_method(sharded.fc, "top_k")

    train(whole, inputs, labels)
    for model in (nn.parallel.DistributedDataParallel(replicated), sharded):
        train(model, inputs[:, rank::2], labels[:, rank::2])
    set_model_state_dict(sharded, get_model_state_dict(sharded))
    torch.testing.assert_close(list(replicated.parameters()), list(whole.parameters()))
    torch.testing.assert_close(
        [value.full_tensor() for value in sharded.parameters()], list(whole.parameters())
    )
    hidden = torch.randn(3, 6)
    torch.testing.assert_close(sharded.fc.to_linear()(hidden), whole.fc(hidden))
    torch.testing.assert_close(sharded.fc.top_k(hidden), whole.fc.top_k(hidden))
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp_and_fsdp_match_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
