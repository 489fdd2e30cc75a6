"""Lines of a parent and its children: ``fruit<tab>apple<tab>pear``, or ``fruit: apple, pear``."""

import re
from collections import Counter

from . import NUMBER, Forest, Job, Rows, Text, limits, number_names, trim, words

LISTED = re.compile(r"([^:,\t]+): +([^\t]*)")


def read_lines(text: Text, job: Job) -> Rows | None:
    found = [LISTED.fullmatch(line) for line in text.sample]
    if job.delimiter or not all(found) or len({match[1] for match in found if match}) < len(found):
        return None
    lines = dict(text.lines())
    cells = [(key, *rest.split(",")) for key, _, rest in (line.partition(": ") for line in lines.values())]
    job.format, job.header = "children", job.header or False
    return Rows([tuple(map(str.strip, row)) for row in cells], list(lines))


def read_rows(rows: Rows, job: Job) -> Forest | None:
    """Such lines start with different names, which the other lines list once at most."""
    first, head = trim(rows.cells[0]), [row[0] for row in rows.cells[:1000]]
    is_titled = words.joined(first[0]) == "parent" and all(map(words.is_child, first[1:] or [""]))
    has_header = words.are_roles(first) and not is_titled and set(head).isdisjoint(first[1:])
    if not job.format and (len(set(head)) < len(head) or has_header or max(map(len, rows.cells)) < 3):
        return None
    cells = [trim(row) for row in rows.cells[is_titled and job.header is not False :]]
    keys, members = {row[0] for row in cells}, [name for row in cells for name in row[1:]]
    listed, widths = set(members), set(map(len, cells)) - {1}
    is_chained, is_ragged, roots = not keys.isdisjoint(listed), len(widths) > 1, len(keys - listed)
    if not job.format:
        repeats = [name for name, count in Counter(members).items() if count > 1]
        is_tree = not repeats or (is_ragged and roots == 1 and not any(map(NUMBER.fullmatch, repeats)))
        is_sound = "" not in keys and "" not in listed and len(keys) == len(cells)
        if widths <= {2} or not (is_titled or (is_sound and is_tree and (is_ragged or is_chained))):
            return None
        if not is_titled and not (is_chained and is_ragged):
            job.guess("took each line for a parent and its children", 'format="children"', "name the format=")
    apart = next((i for i, row in enumerate(cells) if row[0] in listed or not keys.isdisjoint(row[1:])), 0)
    if (job.header or apart) and not is_titled:  # first lines that are not joined to the rest
        is_title = bool(words.known_cells(first)) or len(first) == 1 or roots == apart + 1
        count = apart if 0 < apart == roots - 1 else 1
        cells = cells[count * job.guess_header(rows.lines[0], first, is_title) :]
    limits.check_nodes(len(listed))
    blank = {"", *(job.missing or ())}
    pairs = [(row[0], name) for row in cells for name in row[1:] if name not in blank]
    pairs += [("", row[0]) for row in cells]
    names, (above, below) = number_names([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    return Forest.from_edges(names, above[below >= 0], below[below >= 0])
