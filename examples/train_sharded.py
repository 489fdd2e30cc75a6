"""Train a classifier whose classes are split among the ranks, on generated data.

    torchrun --standalone --nproc-per-node 2 examples/train_sharded.py --output runs/sharded

Run it again, with any number of ranks, and it resumes from its checkpoint.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import haframe_fast as hf
from haframe_fast import synthetic

WIDTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--classes", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=256, help="for each rank and step")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    centres = torch.randn(args.classes, WIDTH, device=device)
    frame = hf.build_frame(synthetic.ranked_taxonomy(args.classes), gamma=3.0)

    # The backbone is data parallel, and the layer stays outside its wrapper.
    backbone = DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)).to(device))
    layer = hf.distributed.shard_classes(hf.FrameLinear(WIDTH, frame, device="meta"), mesh)
    model = nn.ModuleDict({"backbone": backbone, "layer": layer})
    optimizer = torch.optim.AdamW(hf.distributed.parameter_groups(model.parameters()), lr=0.02, fused=True)

    def state(steps: int) -> dict:
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)), steps=steps)

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        labels = torch.randint(args.classes, (args.rows,), device=device)
        return centres[labels] + 0.3 * torch.randn(args.rows, WIDTH, device=device), labels

    done = 0
    if (args.output / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=args.output)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["steps"]

    torch.manual_seed(1 + done * mesh.size() + dist.get_rank())  # each rank has its own rows
    for step in range(done + 1, done + args.steps + 1):
        inputs, labels = batch()
        loss = layer(backbone(inputs), labels)  # of all ranks' rows
        optimizer.zero_grad()
        loss.backward()
        hf.distributed.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0 and (step % 20 == 0 or step == done + 1):
            print(f"step {step}: loss {loss.item():.3f}")
    dcp.save(state(done + args.steps), checkpoint_id=args.output)

    inputs, labels = batch()
    with torch.no_grad():
        right = (layer.top_k(backbone(inputs), 1).labels[:, 0] == labels).float().mean()
    dist.all_reduce(right)
    if dist.get_rank() == 0:
        print(f"top-1 {right.item() / mesh.size():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
