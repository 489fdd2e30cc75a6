"""Random trees through the writer and through each format, and damaged files."""

import contextlib
import gzip
import json
import pickle
import random
import re
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from haframe_fast import Taxonomy, TaxonomyError
from haframe_fast.inputs.reading import FORMATS, Reading, checked
from haframe_fast.taxonomy.loading import load
from tests.classifier.trees import ontologies
from tests.taxonomy import confusing
from tests.taxonomy.helpers import EDGES, assert_same, chain_up, edges_of, forests, lineages, offered
from tests.taxonomy.samples import OTHER_SAMPLES, SAMPLES, lines

pytestmark = pytest.mark.filterwarnings("error")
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
    path.write_text(path.read_text().replace('"version": 1', '"version": 3'))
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


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.slow)], ids=str)
def test_confusing_files_give_the_true_tree_or_offer_it(read, seeds):
    total = refused = 0
    for rng in map(random.Random, seeds):
        true = confusing.distances(Taxonomy.from_paths(paths := confusing.random_paths(rng)))
        for form, text in confusing.spellings(paths, rng):
            if text is None:
                continue
            total, data = total + 1, confusing.saved_somehow(text, rng)
            try:
                found = [read(data)]
            except TaxonomyError as error:
                refused, found = refused + 1, [read(data, **options) for options in offered(error)]
            assert true in map(confusing.distances, found), f"{form} was misread:\n{text}"
    assert refused < 0.1 * total


@pytest.mark.parametrize("name", SAMPLES | OTHER_SAMPLES)
def test_a_reading_is_the_options_that_reproduce_it(tmp_path, name):
    (path := tmp_path / "tree").write_bytes((SAMPLES | OTHER_SAMPLES)[name].encode())
    taxonomy, reading = load(Taxonomy, path, None, "all", Reading())
    assert load(Taxonomy, path, None, "all", checked(**reading.options())) == (taxonomy, reading)


@pytest.mark.parametrize("suffix", [".json", ".csv"])
@given(ontologies)
def test_the_writer_keeps_every_parent(tmp_path, suffix, taxonomy):
    taxonomy.write(path := tmp_path / f"tree{suffix}")
    assert Taxonomy.read(path) == taxonomy


@pytest.mark.parametrize("suffix", [".json", ".tsv"])
def test_the_writer_keeps_aliases(read, tmp_path, suffix):
    taxonomy = read(
        SAMPLES["terms.obo"].replace("T:", "=T:") + "[Term]\nid: T:9\nname: x\nis_a: =T:102\nis_a: =T:103\n"
    )
    taxonomy.write(path := tmp_path / f"tree{suffix}")
    assert (again := Taxonomy.read(path)) == taxonomy
    assert again.tree.aliases == taxonomy.tree.aliases != ()
    assert again.num_extra_parents == 1
    assert Taxonomy.read(path, classes=["T:9", "wolf"]).distance(0, 1) == 2


def test_a_cut_copy_of_a_written_table_is_no_other_taxonomy(read, tmp_path):
    names = [f"{group} > {name}" for group in "ab" for name in ("x", "=y", "z", "1", "2", "3")]
    for taxonomy in (Taxonomy.from_paths(names), Taxonomy.from_distances(NO_TREE, classes=list("abc"))):
        taxonomy.write(path := tmp_path / "tree.csv")
        text = path.read_text()
        for end in range(len(text)):
            with contextlib.suppress(TaxonomyError):
                assert read(text[:end]) == taxonomy


def test_a_written_table_holds_no_formula(tmp_path):
    names = ["=1+1", "'=1+1", "@x;=1"]
    for taxonomy in (
        Taxonomy.from_paths([["-g", name] for name in names]),
        Taxonomy.from_distances(NO_TREE, classes=names),
    ):
        taxonomy.write(path := tmp_path / "tree.csv")
        assert not re.search(r'[";][=@+-]', path.read_text())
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
