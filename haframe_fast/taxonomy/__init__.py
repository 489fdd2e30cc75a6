"""Class hierarchies: the tree, its distances, and the ways to get one."""

from .taxonomy import Taxonomy
from .tree import Name, Tree

__all__ = ["Name", "Taxonomy", "Tree"]
