"""The readings that could explain a file. A signature outranks titles, and titles outrank structure."""

import contextlib
import re
from typing import Any

from ...errors import TaxonomyError
from .. import json_text, limits, workbook, yaml_text
from ..forest import Forest, Matrix
from ..formats import follow, matrix, newick, obo
from ..reading import EDGE_FORMATS, Proposal, Reading, sound
from ..rows import delimiters, sample_rows, split
from ..source import Text, decode, read_bytes
from ..table import Table
from . import documents, doubts, layout, lines, paths, tables

Result = tuple[Reading, Forest | Matrix]
FOREIGN = {
    rb"\APAR1[\x00-\x1f]": "Parquet: load it as a data frame and call Taxonomy.from_table",
    rb"(?s)\A.{257}ustar[\x00 ]": "a tar archive: unpack it",
    rb"(?s)\A.{8}\{\"__metadata__\"": "safetensors: load_frame opens a frame, which holds its taxonomy",
    rb"\Aversion https://git-lfs": "a Git LFS pointer: fetch the file itself with git lfs pull",
}
NOT_READ = {
    r"\A\W{0,9}#NEXUS": "NEXUS",
    r"\A\s*<(?i:\?xml|!doctype|html|[\w:]+(?:\s[^<>]*)?>\s*<)": "XML or HTML",
    r"(?im)^@?(?:prefix +\S*:|base) +<|^<\w+:\S+> +<\w+:\S+> .*\.\s*$": "RDF as Turtle or N-Triples",
    r"(?m)(?:^| )(?:a (?:skos|owl|rdfs):\w+|(?:skos|rdfs):\w+ +\S+) *[;.]$": "RDF as Turtle",
    r"(?m)^\w+\(.*\)\.$": "Prolog",
    r"(?m)^\s+[BN]T:? +\S": "a thesaurus with BT and NT lines",
    r'"@(?:graph|context)"\s*:': "RDF as JSON-LD",
    r"(?m)^(?:Prefix[(:] ?\w*:=? ?<|Ontology[(:] ?<|\s+SubClassOf: )": "OWL",
    r"(?m)^(?:strict )?(?:di)?graph\b[^,\n]*[{\[]\s*$": "a Graphviz or GML graph",
    r"(?m)^(?:(?:graph|flowchart) (?:T[DB]|LR|BT|RL);?|mindmap)\s*$": "a Mermaid graph",
    r"(?im)^(?:create table|insert into) \S+\s*(?:\(|values|if )": "SQL",
    r'(?m)^\[\[?[^\]\n]+\]\]?\s*\n\s*[\w"-]+ *=|^\w+ *= *[\[{(]': "TOML, INI or source code",
}
BY_LINES = (
    (lines.ncbi, ("ncbi",)),
    (lines.codes, ("codes",)),
    (lines.outline, ("outline",)),
    (lines.children, ("children",)),
    (paths.propose, ("paths", *EDGE_FORMATS)),
)


def readings(source: Any, given: Reading) -> list[Result]:
    """Each sound reading of a path or a `Table` that agrees with the `given` options, and what it gives."""
    if isinstance(source, Table):
        return _followed(tables.propose(source, given), given)
    data = read_bytes(source)
    if data.startswith(workbook.SIGNATURES):
        return _of_sheets(workbook.sheets(data, given.sheet), given)
    if given.sheet is not None:
        raise TaxonomyError("sheet= is for workbooks, and this file is none")
    if given.format == "pickle" or re.match(rb"\x80[\x02-\x05]", data):
        return _followed([(given.settle("pickle"), data)], given)
    if data.startswith(matrix.NPY):
        return _followed([(given.settle("distances"), data)], given)
    for signature, kind in FOREIGN.items():
        if not given.format and re.search(signature, data[:10_000]):
            raise TaxonomyError(f"this file is {kind}")
    text = decode(data, given.encoding)
    del data
    return _followed(_of_text(text, given), given)


def _of_text(text: Text, given: Reading) -> list[Proposal]:
    limits.check_nodes(text.text.count("\n"), "lines")
    is_open = given.format is None and given.delimiter is None
    for signature, kind in NOT_READ.items():
        if is_open and re.search(signature, text.text[:10_000]):
            advice = "convert it to a table of parents and children, JSON or OBO. If it is none, pass format="
            raise TaxonomyError(f"this file is {kind}, which is not read: {advice}")
    if given.format == "obo" or (is_open and obo.is_obo(text)):
        return [(given.settle("obo"), text)]
    if given.format == "newick" or (is_open and newick.is_newick(text)):
        return [(given.settle("newick"), text)]
    if given.delimiter is None and (given.format not in ("outline", "ncbi") or given.columns or given.ranks):
        if given.format == "yaml" or yaml_text.is_yaml(text):
            given = given.but(format=None) if given.format == "yaml" else given
            return documents.propose(yaml_text.parse(text), given)
        if given.format == "nested" or json_text.is_json(text):
            return documents.propose(json_text.parse(text), given)
    marks = [given.delimiter] if given.delimiter else delimiters(text.sample) or [","]
    # A quoted cell that runs over lines is one cell, before anything looks at lines.
    is_table = any("\n" in "".join(row) for row in sample_rows(text.sample, marks[0][0])) and not given.format
    for detect, formats in () if is_table or given.ranks or given.columns else BY_LINES:
        is_open = given.format in (None, *formats) and (not given.delimiter or "paths" in formats)
        if is_open and (found := detect(text, given)):
            return found
    found = sound(marks, lambda mark: layout.propose(split(text.text, mark), given.but(delimiter=mark)))
    return doubts.of_comments(found, text, given, marks[0])


def _of_sheets(sheets: dict[str, Text], given: Reading) -> list[Result]:
    """The longest sheet must hold a taxonomy. Another one competes only if it plainly holds one too."""
    longest, *others = sorted(sheets, key=lambda name: -len(sheets[name].sample))
    found = _followed(_of_text(sheets[longest], given.but(sheet=longest)), given)
    for name in others:
        with contextlib.suppress(TaxonomyError):
            rivals = _followed(_of_text(sheets[name], given.but(sheet=name)), given)
            found += [rival for rival in rivals if not rival[0].doubt]
    return found


def _followed(proposals: list[Proposal], given: Reading) -> list[Result]:
    def with_blanks(proposal: Proposal) -> list[Result]:
        reading, content = proposal
        result = follow(reading, content)
        limits.check_nodes(len(result.names or ()))
        marks = doubts.missing_marks(result, reading)
        return [(each, result if each == reading else follow(each, content)) for each in marks]

    found = sound([each for each in proposals if not each[0].is_rival], with_blanks)
    with contextlib.suppress(TaxonomyError):
        found += sound([each for each in proposals if each[0].is_rival], with_blanks)
    return found if given.format else [(doubts.with_doubt(*pair), pair[1]) for pair in found]
