"""Small generated files for `fit` and `predict`, and running a command in this process."""

import json

import numpy as np

from haframe_fast.cli import main

CLASSES = [
    "owl",
    "cat",
    "oak",
    "dog",
    "fir",
    "hen",
]  # not sorted, so that their order must come from the file
EDGES = "parent,child\nlife,animal\nlife,tree\nanimal,bird\nanimal,pet\n" + "".join(
    f"{parent},{child}\n" for parent, child in zip(["bird", "pet", "tree", "pet", "tree", "bird"], CLASSES)
)
QUICK = ["--epochs", "4", "--batch-size", "32", "--learning-rate", "0.02"]


def arrays(rows, seed=0, noise=0.3):
    labels = np.arange(rows) % len(CLASSES)
    features = np.eye(8)[labels] + noise * np.random.default_rng(seed).normal(size=(rows, 8))
    return {"features": features.astype(np.float16), "labels": labels, "classes": np.array(CLASSES)}


def write_files(folder):
    (folder / "tree.csv").write_text(EDGES)
    np.savez(folder / "train.npz", **arrays(289))  # 9 batches of 32, and one row
    np.savez(folder / "test.npz", **arrays(120, seed=1))


def fit_json(capsys, *options, train="train.npz"):
    assert main(["fit", "tree.csv", train, *QUICK, "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def error_of(capsys, *arguments):
    """The message of a command that fails without printing a result."""
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    output = capsys.readouterr()
    assert status in (1, 2) and not output.out
    return output.err
