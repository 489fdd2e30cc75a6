"""What each release stored opens whole. A folder beside this file holds the files of that commit."""

from pathlib import Path

import pytest
import torch

import haframe_fast as hf

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/objects.pt"))
CLASSES = ["cat", "dog", "fir", "pine", "oak", "granite"]

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def output(name, module, expected):
    features = expected["features"]
    if "loss" in name:
        return module(features, expected["labels"])
    return module(features[:, :4] if name == "matrix" else features)


def test_whole_modules_give_what_they_gave(release):
    objects, expected = (
        torch.load(release / "objects.pt", weights_only=False),
        torch.load(release / "expected.pt"),
    )
    for name, module in objects["modules"].items():
        torch.testing.assert_close(output(name, module, expected), expected["outputs"][name], msg=name)
        assert repr(module)
    assert objects["modules"]["narrow_classifier"].frame.classes == CLASSES
    assert objects["taxonomy"].distance(2, [3, 4, 5]).tolist() == [1, 2, 3]
    assert isinstance(objects["compat"], hf.compat.MixedLoss_CEandGeneralSCSL)


def test_state_dicts_load_into_new_modules(release):
    expected = torch.load(release / "expected.pt")
    frame = hf.build_frame(hf.Taxonomy.read(release / "taxonomy.json"), gamma=1.0)
    modules = {
        "narrow_classifier": hf.Classifier(hf.NarrowHead(6, 6, width=4, blocks=1), frame).eval(),
        "loss": hf.FixedFrameLoss(frame, 0.3, weight=torch.ones(6), label_smoothing=0.1, ignore_index=2),
    }
    for name, module in modules.items():
        module.load_state_dict(expected["states"][name])
        torch.testing.assert_close(output(name, module, expected), expected["outputs"][name])


@pytest.mark.parametrize("suffix", ["json", "csv", "tsv"])
def test_written_taxonomies(release, suffix, recwarn):
    taxonomy = hf.Taxonomy.read(release / f"taxonomy.{suffix}")
    assert taxonomy.classes == CLASSES
    assert taxonomy.distance(2, [3, 4, 5]).tolist() == [1, 2, 3]
    assert not recwarn.list
