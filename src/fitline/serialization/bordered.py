"""A compact form for the matrices of a model with a large factor, so that its file is linear in the levels.

No row has two levels of one factor, so in a Gram matrix the block of their dummy columns is diagonal, and its diagonal
repeats the constant's row. The other rows, the border, determine the whole matrix.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fitline.arrays import Floats, Ints
from fitline.design.design import Design
from fitline.linalg.cholesky import invert_upper_triangular
from fitline.linalg.solution import LinearMap
from fitline.linalg.sufficient_statistics import ColumnKey
from fitline.serialization.schema import BorderRecord

_MIN_LEVEL_COUNT = 100
_MAX_RELATIVE_ERROR = 1e-11  # of the factor that is recomputed from a border


def find_dummy_block(design: Design, keys: Sequence[ColumnKey]) -> Ints | None:
    """Return the indices in `keys` of the largest term that has only categorical factors, if it is large."""
    indices_by_component = defaultdict(list)
    for index, (component_index, cell) in enumerate(keys):
        if cell and not design.components[component_index].numeric_factors:
            indices_by_component[component_index].append(index)
    indices = max(indices_by_component.values(), key=len, default=[])
    return np.array(indices) if len(indices) >= _MIN_LEVEL_COUNT else None


def compress_gram(gram: Floats, block_indices: Ints) -> BorderRecord:
    """Return the border of a Gram matrix whose dummy columns have an origin of zero."""
    border_indices = np.delete(np.arange(len(gram)), block_indices)
    return BorderRecord(border_indices, gram[border_indices])


def expand_gram(record: BorderRecord) -> Floats:
    """Return the Gram matrix that has this border."""
    gram = np.diag(record.rows[0])
    gram[:, record.indices] = record.rows.T
    gram[record.indices] = record.rows
    return gram


def try_compress_axes(axes: LinearMap, block_indices: Ints) -> tuple[Floats, BorderRecord] | None:
    """Return an origin and the border of the Gram matrix whose inverse Cholesky factor is `axes`, if there is one."""
    from scipy.linalg import solve_triangular

    factor = axes.components[0]
    size = len(factor)
    if axes.is_extended or factor.shape != (size, size) or np.tril(factor, -1).any() or factor.diagonal().min() <= 0:
        return None
    origin = axes.origin.copy()
    origin[block_indices] = 0.0
    factor = factor.copy()
    factor[0] += (origin - axes.origin) @ factor
    border_indices = np.delete(np.arange(size), block_indices)
    unit_vectors = np.equal.outer(np.arange(size), border_indices).astype(np.float64)
    rows = solve_triangular(factor, solve_triangular(factor, unit_vectors), trans="T").T
    record = BorderRecord(border_indices, rows)
    probe = np.cos(np.arange(size))
    error = np.abs(expand_gram(record) @ (factor @ probe) @ factor - probe).max()
    return (origin, record) if error < _MAX_RELATIVE_ERROR else None


def expand_axes(origin: Floats, record: BorderRecord) -> LinearMap:
    """Invert `try_compress_axes`."""
    return LinearMap(origin, invert_upper_triangular(np.linalg.cholesky(expand_gram(record), upper=True))[None])
