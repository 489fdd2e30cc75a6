"""The Lightning example, and hyperparameters under `weights_only`."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import haframe_fast as hf
from tests.examples.libraries import require
from tests.support import ROOT

pytestmark = pytest.mark.slow

OPEN_AGAIN = f"""
import runpy, sys
Model = runpy.run_path({str(ROOT / "examples/train_lightning.py")!r})["Model"]
print(Model.load_from_checkpoint(sys.argv[1], weights_only=True).classifier.frame.classes)
"""


def test_it_learns_and_its_checkpoint_opens_in_another_process(example, tmp_path):
    require("lightning")
    classes, rng = ["oak", "cat", "dog"], np.random.default_rng(0)
    for name in ("train", "val"):
        labels = rng.integers(3, size=600)
        features = (np.eye(3, 8)[labels] + rng.normal(0, 0.1, (600, 8))).astype(np.float16)
        np.savez(tmp_path / name, features=features, labels=labels, classes=classes)
    (tmp_path / "tree.csv").write_text("parent,child\nall,pet\nall,oak\npet,cat\npet,dog\n")
    files = [str(tmp_path / name) for name in ("train.npz", "val.npz", "tree.csv")]
    scores = example("train_lightning.py")["main"]([*files, "--output", str(tmp_path), "--epochs", "3"])
    assert scores == {"top1": 1.0, "distance@1": 0.0}
    opened = subprocess.check_output([sys.executable, "-c", OPEN_AGAIN, tmp_path / "model.ckpt"], text=True)
    assert opened.strip() == str(classes)


@pytest.mark.parametrize("method", ["tree", "eigen"])
def test_a_frame_is_a_hyperparameter(method, tmp_path):
    lightning = require("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, class_frame):
            super().__init__()
            self.save_hyperparameters()
            self.layer = hf.FrameLinear(4, class_frame)

        def training_step(self, batch):
            return self.layer(*batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "oak"])
    model, hidden = Model(hf.build_frame(taxonomy, gamma=2.0, method=method)), torch.randn(3, 4)
    trainer = lightning.Trainer(max_epochs=1, default_root_dir=tmp_path, accelerator="cpu")
    trainer.fit(model, torch.utils.data.DataLoader(list(zip(hidden, range(3))), 3))
    loaded = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert loaded.layer.frame.taxonomy == taxonomy
    assert torch.equal(loaded.layer(hidden), model.layer(hidden))
