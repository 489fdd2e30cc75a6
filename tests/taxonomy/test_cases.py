"""The files in `cases/`. Each stands for a kind of file that is easy to misread."""

import json
from pathlib import Path

import pytest

from haframe_fast import Taxonomy, TaxonomyError
from tests.taxonomy.helpers import offered

FOLDER = Path(__file__).with_name("cases")
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.filterwarnings("error", "ignore:the file is not UTF-8")
@pytest.mark.parametrize("name", sorted(set(EXPECTED) - {"skos.ttl"}))
def test_the_tree_is_right_or_on_offer(name, monkeypatch):
    monkeypatch.chdir(FOLDER)
    expected = EXPECTED[name]
    try:
        found = [Taxonomy.read(name, **expected["options"])]
    except TaxonomyError as error:
        assert expected.get("may_refuse"), error
        found = [Taxonomy.read(name, **options) for options in offered(error)]
    assert any(
        expected["classes"] in (t.classes, t.num_classes) and t.height == expected["height"] for t in found
    )


def test_turtle_is_named():
    with pytest.raises(TaxonomyError, match="Turtle.*convert it to a table"):
        Taxonomy.read(FOLDER / "skos.ttl")
