import dataclasses
import io
import json
import os
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.frame import storage
from tests.support import assert_same_frame, relative_error

STORED = Path(__file__).with_name("format_1")
KINDS = {
    "tree": lambda seed: hf.build_frame(synthetic.ragged_taxonomy(12), gamma=2.0, seed=seed),
    "linear": lambda seed: hf.build_frame(synthetic.ragged_taxonomy(12), mapping="linear", seed=seed),
    "eigen": lambda seed: hf.build_frame(synthetic.ragged_taxonomy(12), gamma=2.0, method="eigen", seed=seed),
    "matrix": lambda seed: hf.build_frame(
        (torch.arange(12.0)[:, None] - torch.arange(12)).abs(), gamma=2.0, method="eigen", seed=seed
    ),
    "etf": lambda seed: hf.simplex_etf(12, seed=seed),
    "vectors": lambda seed: hf.DenseFrame.from_vectors(
        torch.arange(144.0).view(12, 12).add(seed).square().sin()
    ),
}
TABLE = {
    "kingdom": ["animal", "animal", "animal", "plant"],
    "family": ["cats", "dogs", "dogs", "pines"],
    "species": ["lynx", "fox", "wolf", "fir"],
}
RANKED, VECTORS = hf.Taxonomy.from_table(TABLE), torch.arange(20.0).view(4, 5).square().sin()
FORMAT_2 = {
    "ranks": lambda: hf.build_frame(RANKED, gamma=2.0, seed=5),
    "classes": lambda: hf.DenseFrame.from_vectors(VECTORS, classes=["b", "a", 7, "7"]),
    "taxonomy": lambda: hf.DenseFrame.from_vectors(VECTORS, taxonomy=RANKED),
}


def through_weights_only(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.fixture
def path(tmp_path):
    KINDS["tree"](0).save(tmp_path / "frame.safetensors")
    return tmp_path / "frame.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_save_and_load(kind, path):
    frame = KINDS[kind](7)
    frame.save(path)
    assert_same_frame(hf.load_frame(path), frame)
    assert storage.ENVELOPE.unpack(path.read_bytes(), "").version == 1
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("kind", KINDS)
def test_files_and_checkpoints_of_format_1_open_whole(kind):
    """These files stand for what users have stored. Never write them again."""
    expected = json.loads((STORED / "expected.json").read_text())[kind]
    restored = KINDS[kind](0)
    restored.load_state_dict(safetensors.torch.load_file(STORED / f"{kind}.state.safetensors"))
    for frame in (hf.load_frame(STORED / f"{kind}.safetensors"), restored):
        assert (frame.classes, frame.s_min, frame.seed) == (
            expected["classes"],
            expected["s_min"],
            expected["seed"],
        )
        assert frame(torch.arange(12).double().cos()).tolist() == pytest.approx(expected["logits"], abs=1e-12)


@pytest.mark.parametrize("kind", FORMAT_2)
def test_format_2_keeps_rank_names_and_the_names_of_vectors(kind, path):
    """These files too stand for what users have stored."""
    frame, stored = FORMAT_2[kind](), STORED.with_name("format_2")
    frame.save(path)
    assert storage.ENVELOPE.unpack(path.read_bytes(), "").version == 2
    pickled = torch.load(stored / "pickles.pt", weights_only=True)
    assert pickled["bare taxonomy"] == RANKED
    for loaded in (hf.load_frame(path), hf.load_frame(stored / f"{kind}.safetensors"), pickled[kind]):
        assert (loaded.classes, loaded.taxonomy) == (frame.classes, frame.taxonomy)
        assert relative_error(loaded.vectors(), frame.vectors()) < 1e-6
        if kind != "classes":
            assert loaded.taxonomy.ranks == list(TABLE)
            assert np.array_equal(loaded.taxonomy.node_ranks, RANKED.node_ranks)


def test_rank_names_do_not_change_a_state_dict_and_outlast_one():
    frame, tree = FORMAT_2["ranks"](), dataclasses.replace(RANKED.tree, ranks=(), node_ranks=None)
    unranked = hf.build_frame(hf.Taxonomy(tree), gamma=2.0, seed=5)
    assert torch.equal(frame.get_extra_state(), unranked.get_extra_state())
    frame.load_state_dict(unranked.state_dict())
    assert frame.taxonomy.ranks == list(TABLE)


@pytest.mark.parametrize("kind", KINDS)
def test_frames_and_taxonomies_load_under_weights_only(kind):
    frame = KINDS[kind](3).double()
    loaded = through_weights_only({"frame": frame, "taxonomy": frame.taxonomy})
    assert_same_frame(loaded["frame"], frame)
    assert loaded["taxonomy"] == frame.taxonomy


def test_a_pickle_gets_only_checked_tables(monkeypatch):
    frame = KINDS["tree"](0)
    state = frame.__getstate__()
    monkeypatch.setattr(hf.TreeFrame, "__getstate__", lambda self: state | change)
    change = {"tables": (torch.ones(1),), "_restore": set}
    assert through_weights_only(frame).tables is frame.tables
    change = {"_record": OrderedDict()}
    with pytest.raises(TypeError, match="expected a stored frame"):
        through_weights_only(frame)
    with pytest.raises(hf.TaxonomyError, match="checksum"):
        pickle.loads(pickle.dumps(RANKED).replace(b"lynx", b"lion"))


@pytest.mark.parametrize("kind", ["tree", "eigen", "matrix", "etf"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_frame_built_on_the_meta_device_works_after_to_empty(kind, inside):
    source = KINDS[kind](4)
    batch = torch.randn(3, 12), torch.arange(3)
    with torch.device("meta"):
        if kind == "matrix":
            frame = hf.build_frame(
                source.taxonomy.distance_matrix(torch.arange(12, device="cpu")),
                gamma=2.0,
                method="eigen",
                seed=4,
            )
        criterion = hf.FixedFrameLoss(frame if kind == "matrix" else KINDS[kind](4), 0.3)
        assert criterion.frame.device.type == "meta"
        if inside:
            criterion.to_empty(device="cpu")
    criterion.to_empty(device="cpu")
    assert_same_frame(criterion.frame, source)
    assert torch.equal(criterion(*batch), hf.FixedFrameLoss(source, 0.3)(*batch))


def test_names_and_type_survive(path):
    taxonomy = hf.Taxonomy.from_edges([("r", 'é\n"猫'), ("r", 7), ("r", "007")])
    hf.build_frame(taxonomy, gamma=1.0, dtype=torch.float64).save(path)
    loaded = hf.load_frame(path)
    assert (loaded.classes, loaded.dtype, loaded.taxonomy.tree.names) == (
        taxonomy.classes,
        torch.float64,
        taxonomy.tree.names,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_restores_the_trained_frame(kind):
    trained, fresh = (torch.nn.Sequential(torch.nn.Linear(3, 12), KINDS[kind](seed)) for seed in (12345, 2))
    file = io.BytesIO()
    torch.save({name: value.half() for name, value in trained.state_dict().items()}, file)
    assert [value.shape for value in trained.state_dict().values()] == [
        value.shape for value in fresh.state_dict().values()
    ]
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_frame(fresh[1], trained[1])


@pytest.mark.parametrize(
    "other", [lambda: KINDS["eigen"](0), lambda: hf.build_frame(synthetic.ragged_taxonomy(13), gamma=2.0)]
)
def test_a_state_dict_of_another_shape_is_refused(other):
    frame = KINDS["tree"](0)
    with pytest.raises(hf.FrameError, match=r"expected a tree frame of shape \(12, 12\)"):
        frame.load_state_dict(other().state_dict())
    assert_same_frame(frame, KINDS["tree"](0))


@pytest.mark.parametrize("kind", ["tree", "eigen"])
def test_a_pickled_loss_heeds_map_location(kind):
    file = io.BytesIO()
    torch.save(hf.FixedFrameLoss(KINDS[kind](0)), file)
    assert (
        torch.load(io.BytesIO(file.getvalue()), map_location="meta", weights_only=False).frame.device.type
        == "meta"
    )


def test_any_damage_is_noticed_or_harmless(path):
    data, frame = path.read_bytes(), hf.load_frame(path)
    for size in range(0, len(data), 37):
        with pytest.raises(hf.FrameError, match="damaged"):
            storage.decode(data[:size], "cut")
    for at in range(len(data)):
        try:
            record, dtype = storage.decode(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :], "")
        except hf.FrameError:
            continue
        assert_same_frame(hf.TreeFrame(record, None, dtype), frame)


def test_a_newer_file_is_refused(path):
    path.write_bytes(storage.ENVELOPE.pack(9, safetensors.numpy.load_file(path)))
    with pytest.raises(hf.FrameError, match="version 9.*newer.*upgrade"):
        hf.load_frame(path)


def test_other_files_are_named_for_what_they_are(path):
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(hf.FrameError, match="not a haframe_fast frame"):
        hf.load_frame(path)
    torch.save({"weight": torch.ones(2)}, path)
    with pytest.raises(hf.FrameError, match="torch.load"):
        hf.load_frame(path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("node_ranks", lambda ranks: ranks + 1),
        ("signs", lambda signs: signs[:3]),
        ("signs", np.zeros_like),
        ("parents", lambda parents: parents + 10**6),
        ("class_nodes", lambda nodes: nodes[::-1]),
        ("class_nodes", lambda nodes: nodes - 1),
        ("heights", lambda heights: heights[::-1]),
    ],
)
def test_wrong_arrays_under_a_right_checksum(path, name, change):
    FORMAT_2["ranks"]().save(path)
    arrays = safetensors.numpy.load_file(path)
    arrays[name] = change(arrays[name]).copy()
    path.write_bytes(storage.ENVELOPE.pack(2, arrays))
    with pytest.raises(hf.FrameError, match="damaged.*expected"):
        hf.load_frame(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    before = path.read_bytes()

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space.*frame.safetensors"):
        KINDS["tree"](1).save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]
