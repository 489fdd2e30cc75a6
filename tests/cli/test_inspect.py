import io
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.cli import main
from tests.support import ROOT
from tests.taxonomy.samples import SAMPLES


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(text, *options, status=0):
        (path := tmp_path / "tree.txt").write_bytes(text.encode())
        assert main(["inspect", str(path), *map(str, options)]) == status
        return capsys.readouterr()

    return run


def test_a_small_file_in_full(inspect):
    assert inspect("x g\ny g\ng r\nz r\n").out.splitlines() == [
        "reading  --format child-parent --delimiter ' ' --no-header",
        "classes  3",
        "nodes    5",
        "height   2",
        "labels   'x', 'y', 'z'",
        "         sorted by name: --classes gives another order",
        "",
        "r  (3 classes)",
        "|-- g  (2 classes)",
        "|   |-- x  [0]",
        "|   `-- y  [1]",
        "`-- z  [2]",
    ]


@pytest.mark.parametrize("settings", [{"gamma": 2}, {"gamma": 2, "s_min": -0.1}, {"mapping": "linear"}])
def test_the_frame(inspect, tmp_path, settings):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    out = inspect(SAMPLES["ranks.csv"], *options).out
    frame = hf.build_frame(hf.Taxonomy.read(tmp_path / "tree.txt"), **settings)
    shown = re.search(r"s_min +(\S+)\nbounds +A = (\S+), B = (\S+)", out).groups()
    assert list(map(float, shown)) == pytest.approx([frame.s_min, *frame.bounds()], rel=1e-6)


def test_distances_that_no_tree_gives(inspect):
    out = inspect(",a,b,c\na,0,1,2\nb,1,0,1.5\nc,2,1.5,0\n", "--gamma", 3).out
    assert "not an ultrametric" in out
    frame = hf.build_frame(np.array([[0, 1, 2], [1, 0, 1.5], [2, 1.5, 0]]), gamma=3, method="eigen")
    assert f"s_min    {frame.s_min:.7g}" in out


@pytest.mark.parametrize(
    "make", [synthetic.ranked_taxonomy, synthetic.chain_taxonomy, synthetic.flat_taxonomy]
)
def test_the_drawing_is_clipped(inspect, tmp_path, make):
    make(3000).write(tmp_path / "tree.csv")
    lines = inspect((tmp_path / "tree.csv").read_text()).out.splitlines()
    assert 20 < len(lines) < 60
    assert max(map(len, lines)) < 160


def test_classes_from_a_file(inspect, tmp_path):
    (tmp_path / "classes.txt").write_text("wolf\ncat\n")
    assert (
        "labels   'wolf', 'cat'\n" in inspect(SAMPLES["edges.csv"], "--classes", tmp_path / "classes.txt").out
    )


def test_names_on_a_terminal_that_lacks_their_letters(inspect, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    inspect(SAMPLES["edges.csv"])
    assert rb"caf\xe9" in terminal.buffer.getvalue()


def test_a_label_order_in_doubt_is_shown(inspect):
    out = inspect("".join(f"root,{number}\n" for number in range(12))).out
    assert "labels   '0', '1', '10'" in out and "sorted by name" in out


def test_parents_outside_the_tree_are_counted(inspect):
    assert "parents  1 more" in inspect("parent,child\na,x\nb,x\na,y\nb,z\n").out


@pytest.mark.parametrize(
    "text",
    [
        "b,z\na,x\na,y\nc,v\n",
        "group\ttint\tit's name\na\tp\tx\na\tq\ty\nb\tp\tz\n",
        "line,zone,name\na,-,x\na,EU,w\nb,-,y\n",
        "2 wheels > x\n4 wheels > y\n6 legs > z\n",
        "0,0,x\n1,0,y\n2,1,z\n3,1,w\n",
    ],
)
def test_a_refusal_gives_flags_that_work_and_are_shown(inspect, text):
    offers = re.findall(r"(\d+) classes, height (\d+), .*?: (--format .*)", inspect(text, status=1).err)
    assert len(offers) > 1
    for classes, height, flags in offers:
        out = inspect(text, *shlex.split(flags)).out
        assert f"classes  {classes}\n" in out and f"height   {height}\n" in out
        assert inspect(text, *shlex.split(out.splitlines()[0].removeprefix("reading"))).out == out


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (SAMPLES["edges.csv"], ["--classes", "absent.txt"], "no file 'absent.txt'"),
        (SAMPLES["edges.csv"], ["--gamma", "0"], "gamma must be"),
        (SAMPLES["edges.csv"], ["--s-min", "0"], "needs --gamma"),
    ],
)
def test_a_mistake_is_one_line(inspect, text, options, message):
    assert re.fullmatch(f"haframe-fast: error: .*{message}.*\n", inspect(text, *options, status=1).err)


@pytest.mark.slow
def test_a_closed_pipe_is_no_error_message(tmp_path):
    (path := tmp_path / "tree.txt").write_text("x g\ny g\ng r\nz r\n")
    command = [sys.executable, "-m", "haframe_fast", "inspect", path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
