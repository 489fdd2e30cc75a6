"""Train a small network on stored embeddings with Lightning, and open its checkpoint again.

    python examples/train_lightning.py TRAIN.npz VAL.npz TAXONOMY --output runs/lightning

Each .npz file holds `features`, integer `labels`, and `classes`: the names in label order.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import lightning
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import haframe_fast as hf
from haframe_fast.torchmetrics import DistanceAtK, TopKAccuracy


class Model(lightning.LightningModule):
    def __init__(self, in_features: int, taxonomy: hf.Taxonomy, gamma: float, width: int = 512) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # the taxonomy too
        self.body = nn.Sequential(nn.Linear(in_features, width), nn.LayerNorm(width), nn.GELU())
        self.classifier = hf.FrameLinear(width, hf.build_frame(taxonomy, gamma=gamma))
        self.scores = nn.ModuleDict({"top1": TopKAccuracy(), "distance@1": DistanceAtK(taxonomy)})

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classifier(self.body(inputs))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, labels = batch
        return self.classifier(self.body(inputs), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        inputs, labels = batch
        best = self.classifier.top_k(self.body(inputs), 1).labels
        for name, score in self.scores.items():
            score.update(best, labels)
            self.log(name, score, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def load(path: Path) -> tuple[TensorDataset, list[str]]:
    with np.load(path) as file:
        rows = TensorDataset(torch.tensor(file["features"]).float(), torch.tensor(file["labels"]))
        return rows, file["classes"].tolist()


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("train", "val", "taxonomy"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--gamma", type=float, default=3.0)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(argv)

    (train, classes), (val, val_classes) = load(args.train), load(args.val)
    if val_classes != classes:
        raise SystemExit(f"{args.train} and {args.val} list different classes")
    lightning.seed_everything(0)
    model = Model(train[0][0].numel(), hf.Taxonomy.read(args.taxonomy, classes=classes), args.gamma)
    trainer = lightning.Trainer(max_epochs=args.epochs, default_root_dir=args.output, logger=False)
    trainer.fit(model, DataLoader(train, 256, shuffle=True), DataLoader(val, 256))

    trainer.save_checkpoint(args.output / "model.ckpt")
    model = Model.load_from_checkpoint(args.output / "model.ckpt", weights_only=True)
    return dict(trainer.validate(model, DataLoader(val, 256))[0])


if __name__ == "__main__":
    main()
