"""The signatures of formats that are not read, so that a refusal can name them."""

import re

from ...errors import TaxonomyError

BINARY = {
    rb"\APAR1[\x00-\x1f]": "Parquet: load it as a data frame and call Taxonomy.from_table",
    rb"(?s)\A.{257}ustar[\x00 ]": "a tar archive: unpack it",
    rb"(?s)\A.{8}\{\"__metadata__\"": "safetensors: load_frame opens a frame, which holds its taxonomy",
    rb"\Aversion https://git-lfs": "a Git LFS pointer: fetch the file itself with git lfs pull",
}
TEXT = {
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


def refuse_binary(data: bytes) -> None:
    for signature, kind in BINARY.items():
        if re.search(signature, data[:10_000]):
            raise TaxonomyError(f"this file is {kind}")


def refuse_text(text: str) -> None:
    for signature, kind in TEXT.items():
        if re.search(signature, text[:10_000]):
            advice = "convert it to a table of parents and children, JSON or OBO. If it is none, pass format="
            raise TaxonomyError(f"this file is {kind}, which is not read: {advice}")
