import gzip
import lzma

import pytest

from haframe_fast import TaxonomyError
from haframe_fast.taxonomy import limits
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
