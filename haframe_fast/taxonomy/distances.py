"""Distances between the classes of a tree, in memory linear in the classes."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .tree import Tree


class TreeDistances:
    """The distance of two classes is the greatest gap between neighbours from one to the other."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        # A segment tree: entry i covers entries 2i and 2i + 1, and the gaps are the last `width`.
        self.width = 1 << (len(tree.gaps) - 1).bit_length()
        maxima = np.zeros(2 * self.width + 1)
        maxima[self.width : self.width + len(tree.gaps)] = tree.gaps
        size = self.width
        while size := size // 2:
            maxima[size : 2 * size] = maxima[2 * size : 4 * size].reshape(size, 2).max(axis=1)
        self.maxima = torch.tensor(maxima, dtype=dtype, device=device)
        self.positions = torch.tensor(tree.positions, device=device)

    def pairs(self, a: Tensor, b: Tensor) -> Tensor:
        first, second = self.positions[a], self.positions[b]
        low = torch.minimum(first, second) + self.width
        high = torch.maximum(first, second) + self.width
        result = self.maxima.new_zeros(low.shape)
        for _ in range(self.width.bit_length()):
            is_open = low < high
            result = torch.maximum(result, self.maxima[low].where(is_open & (low % 2 == 1), 0))
            result = torch.maximum(result, self.maxima[high - 1].where(is_open & (high % 2 == 1), 0))
            low, high = (low + 1) // 2, high // 2
        return result

    def rows(self, labels: Tensor) -> Tensor:
        """[len(labels), classes]: from each label to every class."""
        classes = len(self.positions)
        gaps = self.maxima[self.width : self.width + classes - 1]
        index = torch.arange(classes - 1, device=gaps.device)
        result = gaps.new_empty(len(labels), classes)
        for rows in row_chunks(len(labels), classes):
            after = index >= self.positions[labels[rows], None]
            block = gaps.new_zeros(len(after), classes)
            block[:, 1:] = (gaps * after).cummax(1).values
            block[:, :-1] += (gaps * ~after).flip(1).cummax(1).values.flip(1)
            result[rows] = block[:, self.positions]
        return result


class MatrixDistances:
    """The same look-ups for distances that no tree gives."""

    def __init__(self, matrix: np.ndarray, device: torch.device, dtype: torch.dtype) -> None:
        self.matrix = torch.as_tensor(matrix, dtype=dtype, device=device)

    def pairs(self, a: Tensor, b: Tensor) -> Tensor:
        return self.matrix[a, b]

    def rows(self, labels: Tensor) -> Tensor:
        return self.matrix[labels]
