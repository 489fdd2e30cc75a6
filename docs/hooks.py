"""Lets MkDocs build pages whose links are written for the repository.

The README becomes the home page, and each other file outside docs/ that a page links to gets a page.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
README = DOCS.parent / "README.md"
LINK = re.compile(r"(?<=\]\()(?!https?:)[\w./-]+(?=[)#])")


class ExampleAsCode(griffe.Extension):
    """Griffe shows a doctest as code only under the heading "Examples:"."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def page_of(path: Path) -> Path:
    """Where a file of the repository lies in the manual."""
    if path == README:
        return DOCS / "index.md"
    if path.is_relative_to(DOCS) or not path.is_file():
        return path
    return DOCS / "source" / f"{str(path.relative_to(DOCS.parent)).lstrip('.')}.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    files.append(File.generated(config, "index.md", abs_src_path=str(README)))
    pages = [README, *DOCS.rglob("*.md")]
    linked = {
        (page.parent / link).resolve() for page in pages for link in LINK.findall(page.read_text("utf-8"))
    }
    for path in sorted(path for path in linked - {README} if page_of(path) != path):
        text = f"# {path.relative_to(DOCS.parent)}\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
        name = str(page_of(path).relative_to(DOCS))
        files.append(File.generated(config, name, content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.abs_src_path is None:
        return markdown
    written_in, shown_in = Path(page.file.abs_src_path).parent, (DOCS / page.file.src_uri).parent
    return LINK.sub(
        lambda link: os.path.relpath(page_of((written_in / link[0]).resolve()), shown_in), markdown
    )
