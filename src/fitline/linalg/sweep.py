"""The sweep operator (Goodnight, 1979) on a stack of Gram matrices whose last column is the target.

Sweeping a column in or out updates the least-squares fit in O(p²) for p columns, without a refit. The last column then
holds the coefficients of the swept columns, and its last entry the residual sum of squares. The computation uses
float64 on matrices with unit diagonals, so it is suited to ranking models and does not replace the exact fit.
"""

from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats, Ints, Mask

_CACHE_ELEMENT_COUNT = 60_000  # matrix elements per update that fit in the CPU cache
_PIVOT_TOLERANCE = 1e-11  # a column whose pivot does not exceed this is collinear and is not swept in


@dataclass(frozen=True)
class Sweep:
    """A stack of partly swept Gram matrices. In the methods, `enter` selects sweeping in (True) or out (False).

    Attributes:
        matrix: Shape (problem_count, column_count, column_count).
        is_swept: Whether each column is in each problem's model, shape (problem_count, column_count).
    """

    matrix: Floats
    is_swept: Mask

    @staticmethod
    def from_gram(matrix: Floats) -> "Sweep":
        """Create a sweep with no column swept in."""
        return Sweep(matrix, np.zeros(matrix.shape[:2], dtype=bool))

    @staticmethod
    def from_swept_columns(matrix: Floats, columns: Ints) -> "Sweep":
        """Create a sweep from a copy of `matrix` with `columns` swept in."""
        return Sweep.from_gram(matrix).sweep_columns(columns, enter=True)

    def sweep_columns(self, columns: Ints, *, enter: bool) -> "Sweep":
        """Return a copy with `columns` swept in or out. Collinear columns are not swept in."""
        result = Sweep(self.matrix.copy(), self.is_swept.copy())
        result.sweep_in_place(columns, enter=enter)
        return result

    def select_columns(self, columns: Ints) -> "Sweep":
        """Return a copy restricted to `columns`, which must include every swept column and the target."""
        return Sweep(self.matrix.take(columns, axis=1).take(columns, axis=2), self.is_swept[:, columns])

    def sweep_in_place(self, columns: Ints, *, enter: bool) -> None:
        """Apply `sweep_columns` in place, for a search that would otherwise copy large matrices at every step."""
        matrix = self.matrix
        pivot_rows = matrix[:, columns]
        inverse, is_toggled = _invert_pivot_blocks(pivot_rows[..., columns], self.is_swept[:, columns], enter)
        coefficients = inverse @ pivot_rows

        chunk_size = max(1, _CACHE_ELEMENT_COUNT // matrix.shape[1] ** 2)
        multiply = np.multiply if len(columns) == 1 else np.matmul
        for start in range(0, len(matrix), chunk_size):
            chunk = slice(start, start + chunk_size)
            matrix[chunk] -= multiply(pivot_rows[chunk].swapaxes(1, 2), coefficients[chunk])

        is_toggled_row = is_toggled[..., None]
        new_rows = np.where(is_toggled_row, coefficients if enter else -coefficients, matrix[:, columns])
        pivot_block = new_rows[..., columns]
        symmetric_block = np.where(is_toggled_row, pivot_block, pivot_block.swapaxes(1, 2))
        new_rows[..., columns] = np.where(is_toggled_row & is_toggled[:, None], -inverse, symmetric_block)
        matrix[:, columns] = new_rows
        matrix[..., columns] = new_rows.swapaxes(1, 2)
        self.is_swept[:, columns] ^= is_toggled

    def evaluate_candidates(self, groups: Ints, *, enter: bool) -> tuple[Floats, Mask]:
        """Compute the result of sweeping each candidate group of columns separately, without modifying the sweep.

        Args:
            groups: Column indices, shape (group_count, group_size).

        Returns:
            The target column of `matrix` and `is_swept`, each of shape (problem_count, group_count, column_count).
        """
        pivot_rows = self.matrix[:, groups]
        pivot_blocks = self.matrix[:, groups[..., None], groups[:, None]]
        inverse, is_toggled = _invert_pivot_blocks(pivot_blocks, self.is_swept[:, groups], enter)
        coefficients = np.matvec(inverse, pivot_rows[..., -1])

        group_indices = np.arange(len(groups))[:, None]
        target_columns = self.matrix[:, None, -1] - np.vecmat(coefficients, pivot_rows)
        target_columns[:, group_indices, groups] = np.where(
            is_toggled, coefficients if enter else -coefficients, target_columns[:, group_indices, groups]
        )
        is_swept = np.repeat(self.is_swept[:, None], len(groups), axis=1)
        is_swept[:, group_indices, groups] ^= is_toggled
        return target_columns, is_swept


def _invert_pivot_blocks(blocks: Floats, is_swept: Mask, enter: bool) -> tuple[Floats, Mask]:
    """Invert each block, shape (..., size, size), on the columns that enter or leave the model.

    Returns:
        The inverses, with zeros for the other columns, and the mask of the inverted columns, shape (..., size).
    """
    size = blocks.shape[-1]
    is_toggled = _find_independent_columns(blocks, ~is_swept) if enter else is_swept.copy()
    is_toggled_pair = is_toggled[..., None] & is_toggled[..., None, :]
    invertible_blocks = np.where(is_toggled_pair, blocks, np.eye(size))
    inverse = 1 / invertible_blocks if size == 1 else np.linalg.inv(invertible_blocks)
    return np.where(is_toggled_pair, inverse, 0.0), is_toggled


def _find_independent_columns(blocks: Floats, is_candidate: Mask) -> Mask:
    """Find the candidate columns that are linearly independent of the earlier candidates, by Gaussian elimination.

    `blocks` has shape (..., size, size); `is_candidate` and the result have shape (..., size).
    """
    size = blocks.shape[-1]
    if size > 1 and is_candidate.all() and _has_full_rank(blocks):
        return is_candidate
    reduced = blocks.copy()
    is_independent = is_candidate.copy()
    for column in range(size):
        pivots = reduced[..., column, column]
        is_independent[..., column] &= pivots > _PIVOT_TOLERANCE
        pivot_row = reduced[..., column, column + 1 :]
        multipliers = pivot_row / np.where(is_independent[..., column], pivots, np.inf)[..., None]
        reduced[..., column + 1 :, column + 1 :] -= pivot_row[..., None] * multipliers[..., None, :]
    return is_independent


def _has_full_rank(blocks: Floats) -> bool:
    """Return whether every Cholesky pivot of every block exceeds the tolerance."""
    try:
        cholesky_factors = np.linalg.cholesky(blocks)
    except np.linalg.LinAlgError:
        return False
    return bool((np.linalg.diagonal(cholesky_factors) ** 2 > _PIVOT_TOLERANCE).all())
