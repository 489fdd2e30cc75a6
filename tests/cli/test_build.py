import re

import pytest

import haframe_fast as hf
from haframe_fast.cli import main
from haframe_fast.frame.build import DEFAULT_GAMMA
from tests.taxonomy.samples import SAMPLES


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tree.csv").write_bytes(SAMPLES["ranks.csv"].encode())
    (tmp_path / "no_tree.csv").write_text("0,1,2\n1,0,1.5\n2,1.5,0\n")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tree.csv", {}),
        ("tree.csv", {"gamma": 5, "seed": 7, "s_min": -0.1}),
        ("tree.csv", {"mapping": "linear"}),
        ("tree.csv", {"method": "eigen", "dim": 12}),
        ("no_tree.csv", {"method": "eigen"}),
    ],
)
def test_the_stored_frame_is_the_one_that_python_builds(capsys, name, settings):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    assert main(["build", name, "-o", "frame.safetensors", *options]) == 0
    default = {} if "mapping" in settings else {"gamma": DEFAULT_GAMMA}
    expected = hf.build_frame(hf.Taxonomy.read(name), **(default | settings))
    frame = hf.load_frame("frame.safetensors")
    assert frame.classes == expected.classes
    assert frame.vectors().equal(expected.vectors())
    assert f"{frame.num_classes} classes, dim {frame.dim}" in capsys.readouterr().out


def test_the_reading_options_apply():
    assert main(["build", "tree.csv", "-o", "frame.safetensors", "--ranks", "kingdom, genus"]) == 0
    assert hf.load_frame("frame.safetensors").classes == ["café", "cat", "dog", "oak"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv -o frame", "absent.csv"),
        (". -o frame", "directory|denied"),
        ("tree.csv -o tree.csv", "one of the inputs"),
        ("tree.csv -o .", "Is a directory"),
        ("tree.csv -o absent/frame", "absent/frame: its folder does not exist"),
        ("tree.csv -o frame --s-min=-0.99", "valid range"),
        ("tree.csv -o frame --dim 12", "--method eigen"),
        ("tree.csv -o frame --mapping linear --gamma 2", "takes no gamma"),
        ("no_tree.csv -o frame", "not an ultrametric.*--method eigen"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(capsys, tmp_path, arguments, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["build", *arguments.split()]) == 1
    assert re.fullmatch(f"haframe-fast: error: .*({message}).*\n", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
