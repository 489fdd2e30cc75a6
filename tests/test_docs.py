"""The manual's code runs, its links lead somewhere, and it lists every public name."""

import ast
import re

import pytest

import haframe_fast as hf
from tests.support import ROOT, run_page

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", ["docs/loss.md", "docs/frames.md"])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert isinstance(run_page(page)["frame"], hf.Frame)


@pytest.mark.parametrize("page", ["metrics", "prediction", "ontologies", "diagnostics"])
def test_the_code_on_scoring_runs(page, tmp_path, monkeypatch):
    for extra in ("matplotlib", "torchmetrics"):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    assert isinstance(run_page(f"docs/{page}.md")["taxonomy"], hf.Taxonomy)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    ):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_every_page_and_public_name_is_listed():
    readme, reference = PAGES[0].read_text(), (ROOT / "docs" / "api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    assert [name for name in hf.__all__ if f"`hf.{name}`" not in reference] == []


def test_troubleshooting_quotes_real_messages():
    sources = [*ROOT.glob("haframe_fast/**/*.py"), *ROOT.glob("kernels/*.py")]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source.read_text("utf-8")))]
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted
    assert [message for message in quoted if message not in texts] == []
