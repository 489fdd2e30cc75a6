"""Tables with a column of parents, and perhaps ids, names and labels beside it."""

import re
from collections.abc import Sequence

from ...._core.names import join_some
from . import Forest, Job, Table, TaxonomyError, add_id_columns, content_columns, show, take_ranks, words
from .edges import Pairs, linked_columns

NO_PARENT = {"0", "-1", "-", "null", "none", "nil", "na", "n/a", "nan", "\\n", "root"}


def parent_columns(table: Table) -> list[int]:
    is_ladder = any(words.joined(name).startswith("grand") for name in table.header)
    return [] if is_ladder else [i for i, name in enumerate(table.header) if words.is_parent(name)]


def read(table: Table, job: Job) -> Forest | None:
    if job.format == "parents" and not parent_columns(table) and (links := linked_columns(table)):
        key, parent = sorted(links[0], key=lambda i: -len(set(table.columns[i]) - {""}))
        table.header[key], table.header[parent] = "id", "parent_id"
        for first in [i for i in content_columns(table) if i not in links[0] and not table.has_header][:1]:
            table.header[first] = "name"
    if len(parent_columns(table)) in (0, len(table.header)):
        if job.format == "parents":
            raise TaxonomyError(f"expected columns such as id and parent_id, but {table.listing()}")
        return None
    key, parent = _choose_columns(table)
    key, parent = _if_ids_are_not_shared(table, key, parent) or (key, parent)
    keys = table.names(key)
    if words.joined(table.header[key]) == "children" and any(re.search("[,;|]", name) for name in keys):
        raise TaxonomyError("a cell could be a list of children: give each a cell or a row of its own")
    above = _as_keys(table.names(parent), set(keys))
    has_ids = words.is_id(table.header[key]) and not words.is_child(table.header[key])
    if has_ids and job.format != "edges":
        above = check_parents(table, keys, above)
    pairs = Pairs(table, above, keys)
    forest = pairs.forest()
    job.found = "parents" if has_ids else "parent-child" if parent < key else "child-parent"
    job.notes.append(f"nodes in {show(table.header[key])}, parents in {show(table.header[parent])}")

    others = [i for i in range(len(table.header)) if i != key and i not in parent_columns(table)]
    if others or has_ids:
        nodes, name = pairs.second.tolist(), _name_column(table, key, others)
        if name is not None:
            given: dict[int, str] = {}
            for row, (node, text) in enumerate(zip(nodes, table.names(name))):
                if node >= 0 and text and given.setdefault(node, text) != text:
                    problem = f"{table.where(row)} names the id {show(keys[row])} {show(text)}"
                    raise TaxonomyError(f"{problem}, but an earlier row names it {show(given[node])}")
            forest.names = [given.get(node, known) for node, known in enumerate(forest.names)]
            job.notes.append(f"names in {show(table.header[name])}")
        ids = [i for i in others if words.is_id(table.header[i]) or words.is_name(table.header[i])]
        add_id_columns(forest, table, [key] * (has_ids or name is not None) + ids, nodes, job)
        for column in [i for i in others if words.joined(table.header[i]) in ("rank", "taxonrank")][:1]:
            take_ranks(forest, table.columns[column], nodes)
        rest = [i for i in content_columns(table) if i in others and i not in ids and not table.is_numeric(i)]
        if rest and not pairs.chaining():  # parents with rows of their own would prove the tree
            job.guess(f"left out column {show(table.header[rest[0]])}", 'format="edges"', "pass ranks=")
    return forest


def check_parents(table: Table, keys: Sequence[str], above: Sequence[str]) -> Sequence[str]:
    """Refuse parents that have no row, since part of the table is then missing. One may be the root."""
    ids = set(keys)
    missing = {value for value in above if value and value not in ids}
    missing -= (markers := {value for value in missing if value.lower() in NO_PARENT})
    has_root = bool(markers) or "" in above or any(map(str.__eq__, keys, above))
    if len(missing) + has_root > 1 and (has_root or not ids.isdisjoint(above)):
        first = {above[row]: row for row in reversed(range(len(above))) if above[row] in missing}
        shown = (f"{show(above[row])} on {table.where(row)}" for row in sorted(first.values())[:5])
        problem = f"some parents have no row of their own: {join_some(shown, len(missing))}"
        raise TaxonomyError(f'{problem}. If they are roots, pass format="edges"')
    return ["" if value in markers else value for value in above] if markers else above


def _choose_columns(table: Table) -> tuple[int, int]:
    """The column of nodes and the column of parents that refers to it."""
    parents = parent_columns(table)
    others = [i for i in range(len(table.header)) if i not in parents][:64]

    def merit(pair: tuple[int, int]) -> tuple[float, ...]:
        key, parent = table.header[pair[0]], table.header[pair[1]]
        ids = set(table.columns[pair[0]])
        values = set(_as_keys(table.columns[pair[1]], ids)) - {""}
        is_text = not table.is_numeric(pair[0])
        is_key = words.is_id(key) or words.has(key, words.CHILDREN) or words.is_name(key)
        # Counts and depths are small integers too, and hold the parents' ids by chance.
        found = len(values & ids) / len(values) if is_key or is_text else 0
        return (
            found > 0,
            words.has(key, words.CHILDREN - {"children"}) and words.is_id(key) == words.is_id(parent),
            found >= 0.5 and words.is_id(key) and "" not in ids,
            found >= 0.5 and set(words.tokens(key)) <= {*words.tokens(parent), "id"},
            found,
            words.is_name(key) and is_text,
            not words.is_remark(key),
            len(ids),
        )

    pairs = [(key, parent) for key in others for parent in parents[:8]]
    return pairs[0] if len(pairs) == 1 else max(pairs, key=merit)


def _if_ids_are_not_shared(table: Table, key: int, parent: int) -> tuple[int, int] | None:
    """The two columns of names, where they show that classes and groups are numbered separately."""
    parents = parent_columns(table)
    name = _name_column(table, key, [i for i in range(len(table.header)) if i != key and i not in parents])
    named = [i for i in parents if i != parent and words.is_name(re.sub("(?i)parent", "", table.header[i]))]
    if name is None or not named:
        return None
    names = dict(zip(table.columns[key], table.columns[name]))
    agree = [names[i] == n for i, n in zip(table.columns[parent], table.columns[named[0]]) if i in names]
    return None if 2 * sum(agree) > len(agree) else (name, named[0])


def _as_keys(values: Sequence[str], keys: set[str]) -> Sequence[str]:
    """A data frame writes integer ids as 1.0 in a column that has blanks."""
    floats = {value for value in set(values) - keys if re.fullmatch(r"-?\d+\.0", value)}
    return [value[:-2] if value in floats else value for value in values] if floats else values


def _name_column(table: Table, key: int, others: list[int]) -> int | None:
    texts = [i for i in others if not table.is_numeric(i) or words.joined(table.header[i]) == "name"]
    named = [i for i in texts if words.is_name(table.header[i]) and table.is_code(key)]
    return min(named, key=lambda i: words.name_order(table.header[i]), default=None)
