"""Random trees through the writer and through each format, and damaged files."""

import gzip
import json
import pickle
import random
import re
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from haframe_fast import Taxonomy, TaxonomyError, TaxonomyWarning
from haframe_fast.taxonomy.io import FORMATS
from tests.taxonomy import confusing
from tests.taxonomy.helpers import EDGES, assert_same, chain_up, edges_of, forests, lineages
from tests.taxonomy.samples import OTHER_SAMPLES, SAMPLES, lines

NO_TREE = [[0, 1, 2], [1, 0, 1 / 0.7], [2, 1 / 0.7, 0]]
PLAIN = st.text("ab ,;\t#>/|\"'()[]{}é0.-", min_size=1).map(str.strip).filter(bool)


def renamed(parents, data, names):
    nodes = sorted({*parents, *parents.values()})
    new = dict(zip(nodes, data.draw(st.lists(names, min_size=len(nodes), max_size=len(nodes), unique=True))))
    classes = data.draw(st.lists(st.sampled_from(list(new.values())), min_size=2, unique=True))
    return Taxonomy.from_edges([(new[a], new[b]) for a, b in edges_of(parents)], classes=classes)


@pytest.mark.parametrize("suffix", [".json", ".csv", ".tsv.gz", ".json.xz"])
@given(forests(), st.data())
def test_the_writer(tmp_path, suffix, parents, data):
    source = renamed(parents, data, st.text(min_size=1) | st.integers() if "json" in suffix else PLAIN)
    bent = Taxonomy.from_distances(source.distance_matrix() / 0.7, classes=source.classes)
    for taxonomy in (source, bent):
        taxonomy.write(path := tmp_path / f"tree{suffix}")
        again = Taxonomy.read(path)
        assert_same(again, taxonomy)
        assert again.tree.names == taxonomy.tree.names


@pytest.mark.parametrize("suffix", [".json", ".csv"])
def test_written_files_can_be_pruned_and_hold_any_distances(tmp_path, suffix):
    path = tmp_path / f"tree{suffix}"
    Taxonomy.from_edges(EDGES).write(path)
    assert_same(
        Taxonomy.read(path, classes=["cat", "dog"]), Taxonomy.from_edges(EDGES, classes=["cat", "dog"])
    )
    Taxonomy.from_distances([[0, 0.5, 4], [0.5, 0, 4], [4, 4, 0]], classes=list("abc")).write(path)
    assert Taxonomy.read(path, classes=["(node 0)", "c", "a"]).distance(0, [1, 2]).tolist() == [4, 0.5]
    (taxonomy := Taxonomy.from_distances(NO_TREE, classes=["#c", "a, b", "7"])).write(path)
    assert_same(Taxonomy.read(path), taxonomy)


def test_the_writer_refuses_what_it_would_change(tmp_path):
    taxonomy = Taxonomy.from_paths([["a "], ["b"]])
    with pytest.raises(TaxonomyError, match=r"'a '.*\.json"):
        taxonomy.write(tmp_path / "tree.csv")
    with pytest.raises(TaxonomyError, match=r"ends in \.json"):
        taxonomy.write(tmp_path / "tree.nwk")
    assert not list(tmp_path.iterdir())
    taxonomy.write(path := tmp_path / "tree.json")
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(TaxonomyError, match="upgrade"):
        Taxonomy.read(path)


def spellings(parents):
    def below(name):
        return [child for child in parents if parents[child] == name]

    def nested(name):
        return {"name": name, "children": [nested(child) for child in below(name)]}

    def newick(name):
        return f"({','.join(map(newick, below(name)))}){name}" if below(name) else name

    paths = [chain_up(parents, name)[::-1] for name in parents]
    yield lines(edges_of(parents), " ")
    yield lines(parents.items(), "\t")
    yield lines(paths, " > ")
    yield lines(paths, "/")
    yield lines([[f"level{depth}" for depth in range(max(map(len, paths)))], *paths])
    yield lines([("id", "parent_id"), ("n0", ""), *parents.items()])
    yield json.dumps(nested("n0"))
    yield json.dumps({name: below(name) for name in set(parents.values())})
    yield json.dumps(parents)
    yield newick("n0") + ";"


@given(forests(several_roots=False))
def test_every_format_gives_the_same_tree(read, parents):
    expected = lineages(Taxonomy.from_edges(edges_of(parents)))
    for text in spellings(parents):
        assert lineages(read(text)) == expected, text


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)], ids=str)
def test_confusing_files_give_the_true_tree_or_say_so(tmp_path, seeds):
    path, outcomes = tmp_path / "confusing", []
    for rng in map(random.Random, seeds):
        true = Taxonomy.from_paths(paths := confusing.random_paths(rng))
        for form, text in confusing.spellings(paths, rng):
            path.write_bytes(text.encode())
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", TaxonomyWarning)
                try:
                    outcomes.append(confusing.distances(Taxonomy.read(path)) == confusing.distances(true))
                except TaxonomyError:
                    outcomes.append(False)
                else:
                    assert outcomes[-1] or caught, f"{form} was misread in silence:\n{text}"
    assert sum(outcomes) > 0.95 * len(outcomes)


def test_a_written_table_holds_no_formula(tmp_path):
    names = ["=1+1", "'=1+1", "@x"]
    for taxonomy in (
        Taxonomy.from_paths([["-g", name] for name in names]),
        Taxonomy.from_distances(NO_TREE, classes=names),
    ):
        taxonomy.write(path := tmp_path / "tree.csv")
        assert not re.search(r'"[=@+-]', path.read_text())
        assert Taxonomy.read(path) == taxonomy


def test_an_apostrophe_stays_in_a_table_that_marks_no_escapes(read):
    text = '"id","parent_id","name","label","height"\n0,"","r","",""\n1,0,"\'=x",0,""\n2,0,"=y",1,""\n'
    assert read(text).classes == ["'=x", "=y"]


def damage(data, rng):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([0, 1, 1, 2, 8, 40, len(data)])
    pieces = [b"", data[start:end] * 2, rng.randbytes(1), b"null", b"0", b"[]", b"{}", b"parent", b"\n#"]
    return (
        data[:start]
        + rng.choice([*pieces, *(bytes([mark]) for mark in b"\n\t ,;:\"'()[]{}>/|")])
        + data[end:]
    )


def binary_samples(folder):
    sample = Taxonomy.from_edges(EDGES)
    yield gzip.compress(SAMPLES["edges.csv"].encode())
    yield pickle.dumps({(a, b): int(a != b) for a in "abc" for b in "abc"})
    for taxonomy in (
        sample,
        Taxonomy.from_distances(sample.distance_matrix() / 7),
        Taxonomy.from_distances(NO_TREE),
    ):
        for name in ("written.json", "written.csv"):
            taxonomy.write(folder / name)
            yield (folder / name).read_bytes()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_damage_ends_in_a_result_or_in_our_error(tmp_path, seed):
    rng, path, refused = random.Random(seed), tmp_path / "damaged", 0
    texts = [text.encode() for text in (SAMPLES | OTHER_SAMPLES).values()]
    formats = [*FORMATS, *[None] * len(FORMATS)]
    for data in [*texts, *binary_samples(tmp_path)] * 20:
        for _ in range(rng.randint(1, 3)):
            data = damage(data, rng)
        path.write_bytes(data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for attempt in (
                lambda: Taxonomy.read(path, format=rng.choice(formats)),
                lambda: Taxonomy.from_edges(EDGES, classes=path),
            ):
                try:
                    taxonomy = attempt()
                    assert len(set(taxonomy.classes)) == taxonomy.num_classes >= 2
                except TaxonomyError:
                    refused += 1
    assert refused > 100
