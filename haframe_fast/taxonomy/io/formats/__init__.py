"""One module for each format, which recognises it and reads it, and here what they have to work with."""

# ruff: noqa: F401
from ...._core.names import as_names, as_text, fold, show, show_some
from ....errors import TaxonomyError
from ....inputs import limits
from ....inputs.forest import Forest, Matrix, number_names
from ...tree import Ints, Name
from .. import words
from ..ids import add_id_columns, take_labels, take_ranks
from ..job import EDGE_FORMATS, Job
from ..rank_order import content_columns, named_ranks
from ..rows import Row, Rows, trim
from ..table import NUMBER, Table
from ..text import Document, Text, line_at
