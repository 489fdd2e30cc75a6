import gzip
import json
import lzma

import pytest

from haframe_fast import TaxonomyError
from haframe_fast.inputs import limits
from tests.support import ROOT
from tests.taxonomy.samples import SAMPLES


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_unpacked_size(read, monkeypatch, pack):
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    with pytest.raises(TaxonomyError, match="limit of 10,000 bytes"):
        read(pack(b"a,b\n" * 10_000))


@pytest.mark.parametrize("name", SAMPLES)
def test_nodes(read, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_NODES", 10)
    with pytest.raises(TaxonomyError, match="limit of 10$"):
        read(SAMPLES[name])


@pytest.mark.parametrize("level", ["(", "[", '{"a":', "a/"])
def test_nesting(read, level):
    with pytest.raises(TaxonomyError, match="limit of 100,000 levels"):
        read(level * 100_002 + "x")


def test_json_past_the_limit_is_not_parsed(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 100)
    with pytest.raises(TaxonomyError, match="more JSON values than the limit"):
        read("[" + '"a",' * 101 + "this is never reached")
    assert read(json.dumps({"r": ["a," * 200, "b"]})).num_classes == 2


def test_yaml_aliases_count_as_written_out(read):
    levels = "".join(f"l{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 10)}]\n" for i in range(12))
    with pytest.raises(TaxonomyError, match="more YAML values than the limit"):
        read("l0: &a0 [x, y]\n" + levels)
    with pytest.raises(TaxonomyError, match="no anchor that ends before it"):
        read("a: &a\n  b: *a\n")
    with pytest.raises(TaxonomyError, match="limit of 1,000 levels"):
        read("a:\n" + "- " * 100_000)


def test_one_very_wide_row_is_not_padded_into_a_table(read):
    with pytest.raises(TaxonomyError, match="differ too much"):
        read("r,a\n" * 5000 + "r," * 5000)


def test_columns(read):
    text = "".join(",".join([*map("r{}".format, range(2000)), leaf]) + "\n" for leaf in "xy")
    with pytest.raises(TaxonomyError, match="limit of 1,000"):
        read(text)
    assert read(text, format="paths").classes == ["x", "y"]


def test_the_manual_states_them():
    manual = (ROOT / "docs" / "taxonomies.md").read_text(encoding="utf-8")
    for figure in (f"{limits.MAX_BYTES // 2**30} GiB", f"{limits.MAX_NODES:,}", f"{limits.MAX_NESTING:,}"):
        assert figure in manual
