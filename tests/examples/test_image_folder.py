"""The image example, run in its own processes, on generated images."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.examples.libraries import require
from tests.support import ROOT

COLOURS = {
    "red": (230, 20, 20),
    "orange": (240, 150, 20),
    "blue": (20, 20, 230),
    "cyan": (20, 220, 230),
}
EDGES = "parent,child\ncolour,warm\ncolour,cold\nwarm,red\nwarm,orange\ncold,blue\ncold,cyan\ncold,violet\n"
# The named models are too deep to learn from scratch in seconds, so this gives a shallow one a name.
LAUNCH = f"""
import runpy
from torchvision.models import ShuffleNetV2, _api
_api.register_model("shallow")(lambda weights: ShuffleNetV2([1, 1, 1], [16, 32, 32, 32, 32]))
runpy.run_path({str(ROOT / "examples/train_image_folder.py")!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    require("torchvision")
    from PIL import Image

    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for name, colour in COLOURS.items():
        # 13 validation images, which two ranks cannot share equally
        for split, count in {"train": 48, "val": 3 + (name == "red")}.items():
            (folder / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = rng.normal(colour, 15, (20, 20, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / split / name / f"{index}.png")
    (folder / "colours.csv").write_text(EDGES)
    (folder / "launch.py").write_text(LAUNCH)
    return folder


def train(data, output, *options, launcher=()):
    command = [sys.executable, *launcher, data / "launch.py", data, data / "colours.csv"]
    command += ["--output", output, "--image-size", "16", "--workers", "0", "--device", "cpu", *options]
    command += ["--backbone", "shallow", "--autocast", "--learning-rate", "0.01"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def exported_top1(data, output):
    from PIL import Image

    classes = json.loads((output / "classes.json").read_text())
    paths = sorted(data.glob("val/*/*.png"))
    pixels = np.stack([Image.open(path).resize((18, 18), Image.BILINEAR) for path in paths])[:, 1:17, 1:17]
    images = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    labels = torch.export.load(output / "model.pt2").module()(images.permute(0, 3, 1, 2)).argmax(1)
    return np.mean([classes[label] == path.parent.name for label, path in zip(labels, paths)])


@pytest.mark.slow
def test_it_learns_and_a_resumed_run_equals_an_unbroken_one(data, tmp_path):
    options = ["--epochs", "4", "--batch-size", "16"]
    whole = train(data, tmp_path / "whole", *options)
    first = train(data, tmp_path / "parts", *options, "--stop-after", "2")
    # Another gamma changes nothing, since the checkpoint brings its frame back.
    second = train(data, tmp_path / "parts", *options, "--gamma", "7")
    assert [line["epoch"] for line in second] == [3, 4]
    assert first + second == whole
    assert whole[-1]["top1"] > 0.9
    assert exported_top1(data, tmp_path / "parts") == pytest.approx(whole[-1]["top1"])


@pytest.mark.slow
def test_it_trains_and_resumes_under_torchrun(data, tmp_path):
    lines = []
    for stop in (["--stop-after", "1"], []):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        lines += train(data, tmp_path, "--epochs", "4", "--batch-size", "8", *stop, launcher=torchrun.split())
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4]
    assert lines[-1]["top1"] > 0.9
    assert exported_top1(data, tmp_path) == pytest.approx(lines[-1]["top1"])
    assert all(line["top1"] * 13 == pytest.approx(round(line["top1"] * 13)) for line in lines)
