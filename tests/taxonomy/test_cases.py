"""The files in `cases/`. Each stands for a kind of file that is easy to misread."""

import json
import warnings
from pathlib import Path

import pytest

from haframe_fast import Taxonomy, TaxonomyWarning
from tests.taxonomy.helpers import advised_options

FOLDER = Path(__file__).with_name("cases")
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_the_tree_is_right_and_the_advised_options_end_the_warnings(name, monkeypatch):
    monkeypatch.chdir(FOLDER)
    expected = EXPECTED[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TaxonomyWarning)
        taxonomy = Taxonomy.read(name, **expected["options"])
    assert expected["classes"] in (taxonomy.classes, taxonomy.num_classes)
    assert taxonomy.height == expected["height"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Taxonomy.read(name, **expected["options"], **advised_options(caught)) == taxonomy
