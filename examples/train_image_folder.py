"""Train a torchvision backbone with the HAFrame loss on a folder of images.

    python examples/train_image_folder.py IMAGES TAXONOMY --output runs/first
    torchrun --nproc-per-node 4 examples/train_image_folder.py IMAGES TAXONOMY --output runs/first

IMAGES holds train/CLASS/* and val/CLASS/*. It uses autocast and mixup, writes a checkpoint after
each epoch, and goes on from that checkpoint when it is started again.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import haframe_fast as hf

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("taxonomy", type=Path)
    parser.add_argument("--output", type=Path, required=True, help="the folder for the checkpoint")
    parser.add_argument("--backbone", default="resnet18", help="a torchvision model with one head")
    parser.add_argument("--weights", help="such as DEFAULT, which torchvision downloads (default: random)")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--gamma", type=float, default=3.0)
    parser.add_argument("--alpha", type=float, help="default: 50 / classes, at most 0.5")
    parser.add_argument("--mixup", type=float, default=0.2, help="0 turns it off")
    parser.add_argument(
        "--autocast",
        action=argparse.BooleanOptionalAction,
        default=torch.cuda.is_available(),
        help="bfloat16, which is slow on most CPUs (default: on if there is a GPU)",
    )
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--stop-after", type=int, help="end this run after so many epochs, to go on later")
    parser.add_argument("--batch-size", type=int, default=64, help="for each process")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def load_images(folder: Path, size: int) -> tuple[ImageFolder, ImageFolder]:
    finish = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    augment = [v2.RandomResizedCrop(size, scale=(0.35, 1)), v2.RandomHorizontalFlip()]
    train = ImageFolder(folder / "train", v2.Compose(augment + finish))
    val = ImageFolder(folder / "val", v2.Compose([v2.Resize(size * 8 // 7), v2.CenterCrop(size), *finish]))
    if val.classes != train.classes:
        raise SystemExit(f"train and val differ in the classes {sorted({*train.classes} ^ {*val.classes})}")
    return train, val


@torch.no_grad()
def evaluate(
    model: nn.Module, val: ImageFolder, frame: hf.Frame, args: argparse.Namespace
) -> dict[str, float]:
    # Each image counts once: DistributedSampler would repeat some to make the shares equal.
    share = Subset(val, range(RANK, len(val), WORLD_SIZE))
    model.eval()
    batches = []
    for images, labels in DataLoader(share, args.batch_size, num_workers=args.workers):
        best = model(images.to(frame.device)).topk(min(20, frame.num_classes))
        batches.append((best.indices.cpu(), labels))
    if dist.is_initialized():
        gathered = [[] for _ in range(WORLD_SIZE)]
        dist.all_gather_object(gathered, batches)
        batches = [batch for each in gathered for batch in each]
    ranked, labels = (torch.cat(column) for column in zip(*batches))
    return hf.metrics.summary(ranked, labels, frame.taxonomy)


def save(value: object, path: Path) -> None:
    """An interrupted write leaves the last file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)


def main() -> None:
    args = parse_arguments()
    device = torch.device(args.device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    train, val = load_images(args.images, args.image_size)
    taxonomy = hf.Taxonomy.read(args.taxonomy, classes=train.classes)  # the labels' own order

    torch.manual_seed(0)
    model = torchvision.models.get_model(args.backbone, weights=args.weights).to(device)
    layer = hf.replace_head(model, taxonomy, gamma=args.gamma, alpha=args.alpha)

    sampler = DistributedSampler(train, WORLD_SIZE, RANK)
    loader = DataLoader(train, args.batch_size, sampler=sampler, num_workers=args.workers, drop_last=True)
    if not len(loader):
        raise SystemExit(f"each process has {len(sampler)} images, which is less than --batch-size")
    mixup = v2.MixUp(alpha=args.mixup, num_classes=taxonomy.num_classes) if args.mixup else None
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}  # the model holds the frame
    checkpoint, done = args.output / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        if schedule.T_max != args.epochs * len(loader):
            raise SystemExit(f"{checkpoint} is of a run with another number of steps")
        done = state["epoch"]
    wrapped = DistributedDataParallel(model) if WORLD_SIZE > 1 else model

    for epoch in range(done, args.epochs)[: args.stop_after]:
        torch.manual_seed(epoch * WORLD_SIZE + RANK)  # so that a resumed run draws the same augmentations
        sampler.set_epoch(epoch)
        model.train()
        total = torch.zeros((), device=device)
        for images, target in loader:
            if mixup:
                images, target = mixup(images, target)  # the target is now one probability a class
            with torch.autocast(device.type, torch.bfloat16, enabled=args.autocast):
                loss = hf.fused_loss(wrapped, images.to(device), target.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        if WORLD_SIZE > 1:
            for buffer in model.buffers():  # score the BatchNorm statistics that rank 0 saves
                dist.broadcast(buffer, 0)
        scores, done = evaluate(model, val, layer.frame, args), epoch + 1
        if RANK == 0:
            save({"epoch": done, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
            print(json.dumps({"epoch": done, "loss": total.item() / len(loader), **scores}), flush=True)

    if RANK == 0 and done == args.epochs:
        # A plain model that gives logits, and runs without haframe_fast.
        example = torch.zeros(2, 3, args.image_size, args.image_size)
        batch = {0: torch.export.Dim("batch")}
        program = torch.export.export(hf.fold_frame(model).cpu(), (example,), dynamic_shapes=(batch,))
        torch.export.save(program, args.output / "model.pt2")
        (args.output / "classes.json").write_text(json.dumps(taxonomy.classes))
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
