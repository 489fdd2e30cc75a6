"""Matrices, pickles and packed files."""

import bz2
import gzip
import io
import lzma
import pickle
import sys
import types

import numpy as np
import pytest

from haframe_fast import TaxonomyError
from tests.taxonomy.helpers import assert_sample, lineages
from tests.taxonomy.samples import SAMPLES

MATRIX = [[0, 1.5, 3], [1.5, 0, 3], [3, 3, 0]]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "classes"),
    [
        (npy(np.float32(MATRIX)), [0, 1, 2]),
        ("0 1.5 3\n1.5 0 3\n3 3 0\n", [0, 1, 2]),
        ("[[0, 1.5, 3], [1.5, 0, 3], [3, 3, 0]]", [0, 1, 2]),
        (",c,a,b\nc,0,1.5,3\na,1.5,0,3\nb,3,3,0\n", list("cab")),
        ("c,a,b\nc,0,1.5,3\na,1.5,0,3\nb,3,3,0\n", list("cab")),
        ("c,a,b\n0,1.5,3\n1.5,0,3\n3,3,0\n", list("cab")),
        ("c,0,1.5,3\na,1.5,0,3\nb,3,3,0\n", list("cab")),
        ("Distances\nname,a,b,c\nc,1.5,3,0\na,0,3,1.5\nb,3,0,3\n", list("cab")),
        (";c;a;b\nc;0;1,5;3\na;1,5;0;3\nb;3;3;0\n", list("cab")),
        (",c,a,b\nc,0\na,1.5,0\nb,3,3,0\n", list("cab")),
        (",c,a,b\nc,0,1.5,3\na,,0,3\nb,,,0\n", list("cab")),
        (",0,1,2\n0,0,1.5,3\n1,1.5,0,3\n2,3,3,0\n", list("012")),
        (",007,5,3\n007,0,1.5,3\n5,1.5,0,3\n3,3,3,0\n", ["007", "5", "3"]),
    ],
)
def test_matrices(read, content, classes):
    taxonomy = read(content)
    assert (taxonomy.classes, taxonomy.distance_matrix().tolist()) == (classes, MATRIX)


def test_classes_pick_named_rows_and_name_others(read):
    picked = read(",c,a,b\nc,0,1.5,3\na,1.5,0,3\nb,3,3,0\n", classes=["a", "c"])
    assert picked.distance_matrix().tolist() == [[0, 1.5], [1.5, 0]]
    assert read(npy(MATRIX), classes=list("xyz")).classes == list("xyz")
    with pytest.raises(TaxonomyError, match="expected 3 class names"):
        read(npy(MATRIX), classes=list("xy"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.zeros((2, 3))), "square"),
        (npy(np.array([{}, {}])), "Object arrays"),
        (npy(np.array([["a", "b"], ["a", "c"]])), "real numbers"),
        (npy(MATRIX)[:-8], "cannot load"),
        (",a,b\na,1,0.5\nb,0.5,1\n", "diagonal"),
        (",a,b,c\na,0,1,?\nb,1,0,2\nc,2,2,0\n", "line 2 has '\\?'"),
        (",a,b,c\na,0,1,2\nb,1,0,2\nc,2,?,0\n", "line 4 has '\\?'"),
        (",a,b,c\na,0,1,2\nb,1,0,2\nd,2,2,0\n", "'c', 'd'"),
        (",a,b,c,d\na,0,1,2,2\nb,1,0,2,2\nc,2,2,0,1\n", "square"),
        ("1 0.5 0.2\n0.5 1 0.2\n0.2 0.2 1\n", "diagonal"),
    ],
)
def test_bad_matrices(read, content, message):
    with pytest.raises(TaxonomyError, match=message):
        read(content)


def pickled_tree(build, protocol=4):
    """Pickle what `build` makes of a class that poses as nltk's."""
    tree_class = type("Tree", (list,), {"__module__": "nltk.tree"})

    def branch(label, *children):
        result = tree_class(children)
        result._label = label
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "nltk", types.ModuleType("nltk"))
        patch.setitem(sys.modules, "nltk.tree", types.SimpleNamespace(Tree=tree_class))
        return pickle.dumps(build(branch), protocol)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles(read, protocol):
    tree = pickled_tree(lambda branch: branch("r", "z", branch("g", "y", "x")), protocol)
    assert lineages(read(tree)) == ["g/x", "g/y", "z"]
    taxonomy = read(pickle.dumps({("c", "a"): 3, ("b", "c"): 3, ("b", "a"): 1.5, ("a", "a"): 0}, protocol))
    assert (taxonomy.classes, taxonomy.distance_matrix().tolist()) == (list("abc"), MATRIX)


@pytest.mark.parametrize("protocol", range(6))
def test_no_code_in_a_pickle_runs(read, tmp_path, protocol):
    class Opener:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    with pytest.raises(TaxonomyError, match="not allowed"):
        read(pickle.dumps(Opener(), protocol), format="pickle")
    assert not (tmp_path / "opened").exists()


def looped(branch):
    tree = branch("r", "x", "y")
    tree.append(tree)
    return tree


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickled_tree(looped), "more than once"),
        (pickle.dumps(["a", "b"]), "expected a pickled nltk tree"),
        (pickle.dumps({("a", "b"): 1, ("c", "d"): 1}), "more distances"),
        (pickle.dumps({("a", "b"): "far"}), "number for each pair"),
        (pickle.dumps({("a", "b"): 1, ("b", "a"): 2}), "symmetric"),
        (pickle.dumps({("a", "b"): 1})[:-3], "damaged"),
    ],
)
def test_bad_pickles(read, content, message):
    with pytest.raises(TaxonomyError, match=message):
        read(content)


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress, bz2.compress])
def test_packed_files(read, pack):
    for text in SAMPLES.values():
        assert_sample(read(pack(text.encode())))
    assert read(pack(npy(MATRIX))).height == 3
    assert read(pack(pickle.dumps({("a", "b"): 2}))).height == 2
    with pytest.raises(TaxonomyError, match="damaged or cut short"):
        read(pack(SAMPLES["edges.csv"].encode())[:-12])
