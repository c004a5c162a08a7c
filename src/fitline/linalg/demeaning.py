"""Least squares on the dummy variables of several high-dimensional factors, for several columns at once.

For each column y, the solver minimizes the weighted norm of y − Z₁·a − Z₂·b, where Z₁ holds the dummies of the primary
factor (the one with the most levels) and Z₂ those of the secondary factors. With row weights W, define

    D = Z₁ᵀ·W·Z₁ (diagonal),    C = Z₁ᵀ·W·Z₂ (the cross table),    G = Z₂ᵀ·W·Z₂ (the secondary Gram matrix).

Group means eliminate a exactly, which leaves a smaller system for b with the Schur complement S = G − Cᵀ·D⁻¹·C.
Preconditioned conjugate gradients solve it. The preconditioner is the diagonal of G if the graph of levels is well
connected, and a sparse LU factorization of S if that is cheap or the iteration stalls.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fitline.arrays import Floats, Ints
from fitline.caching import cached_property

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

# Limits on numbers of secondary levels.
_MAX_DENSE_LEVELS = 600  # for S to be cheap to decompose even if it is dense
_MAX_EXACT_DF_LEVELS = 3000  # for decomposing S if the levels are not negligible against the rows
_MAX_DENSE_BLOCK_LEVELS = 24  # in the trailing block of S that is computed as a dense product
_MAX_FACTORIZED_LEVELS = 30_000  # for factorizing S after the iteration stalls
_SMALL_FACTOR_LEVELS = 100  # a factor with fewer levels is assumed to occur with every other level
_MAX_NEIGHBORHOOD_LEVELS = 150  # within `_NEIGHBORHOOD_DEPTH` steps of one level, for the LU factors to be sparse
_NEIGHBORHOOD_DEPTH = 3

_NEGLIGIBLE_DF_FRACTION = 0.01
_MAX_LEVERAGE_ELEMENTS = 150_000  # which the model file stores
_MAX_LEVERAGE_COST = 20_000_000  # rows times secondary levels

_TOLERANCE = 1e-10
_STRICT_TOLERANCE = 1e-3 * _TOLERANCE  # applies with the LU preconditioner, and if convergence is slow
_SLOW_CONVERGENCE_ITERATIONS = 100
_MIN_FACTORIZED_ITERATIONS = 4  # before a residual that fails to halve ends the iteration
_ITERATIONS_BEFORE_FACTORIZING = 300
_MAX_ITERATIONS = 20_000

_RIDGE = 1e-12  # makes the singular S positive definite; the iteration removes the resulting bias
_NULL_EIGENVALUE_TOLERANCE = 1e-11
_CONNECTIVITY_ROWS_PER_LEVEL = 25  # enough to connect all levels of a secondary factor in a well-connected graph
_MIN_JIT_ENTRIES = 1_000_000  # entries of C from which the compiled product outweighs its loading time
_KERNEL_COLUMN_COUNT = 4


class NullSpace(NamedTuple):
    """The null space of the dummy matrix.

    Attributes:
        dimension: The number of collinear levels.
        random_vector: A random element of the null space, as one array of shape (level_count,) per factor. The entries
            of an estimable combination of levels sum to zero.
    """

    dimension: int
    random_vector: list[Floats]


class FixedEffectsSystem:
    """The normal equations of the fixed effects.

    Args:
        codes: For each factor, the level index of each row, shape (row_count,). The primary factor comes first.
        level_weights: For each factor, the total row weight of each level, shape (level_count,).
        row_weights: Shape (row_count,), or None for unit weights.
        map_function: A replacement for `map` that may use threads.
    """

    def __init__(
        self,
        codes: Sequence[Ints],
        level_weights: Sequence[Floats],
        row_weights: Floats | None,
        map_function: MapFunction,
    ) -> None:
        self.level_weights = level_weights
        self._codes = codes
        self._map = map_function
        self._is_weighted = row_weights is not None
        self._level_counts = [len(weights) for weights in level_weights]
        # Factor k >= 1 has the columns _offsets[k - 1]:_offsets[k] of C and G.
        self._offsets = np.cumsum([0, *self._level_counts[1:]])
        self._secondary_level_count = self._offsets[-1]
        self._solve_factorized: Callable[[Floats], Floats] | None = None
        if len(codes) > 1:
            self._row_order, self._level_starts = _group_rows_by_level(codes[0], self._level_counts[0])
            builders = [self._build_cross_table, self._build_secondary_gram]
            self._cross_table, self._secondary_gram = map_function(lambda build: build(row_weights), builders)

    def solve(self, level_sums: Sequence[Floats], column_norms: Floats) -> tuple[list[Floats], bool]:
        """Estimate the fixed effects of several columns.

        Args:
            level_sums: For each factor, the weighted column sums by level, shape (level_count, column_count).
            column_norms: The weighted norms of the columns, shape (column_count,). The tolerance is relative to them.

        Returns:
            The effects, with the shapes of `level_sums`, and whether the iteration converged.
        """
        primary_weights = self.level_weights[0][:, None]
        primary_means = level_sums[0] / primary_weights
        if len(level_sums) == 1:
            return [primary_means], True
        if not self._is_factorized and self._is_factorization_cheap():
            self._factorize()
        scales = np.where(column_norms > 0, column_norms, 1.0)
        right_hand_side = (np.vstack(level_sums[1:]) - self._cross_table.T @ primary_means) / scales
        secondary_effects, has_converged = self._run_conjugate_gradients(right_hand_side)
        secondary_effects *= scales
        primary_effects = primary_means - self._cross_table @ secondary_effects / primary_weights
        return [primary_effects, *self._split_by_factor(secondary_effects)], has_converged

    def compute_null_space(self) -> NullSpace:
        """Count the collinear levels and draw a random vector from the null space of the dummy matrix.

        With three or more factors and over `_MAX_DENSE_LEVELS` secondary levels, only collinearity within pairs of
        factors is detected, so the dimension may be too low.
        """
        generator = np.random.default_rng(0)
        # The pairwise count misses fewer dependencies than there are secondary levels, which matters with few rows.
        has_few_rows = len(self._codes[0]) * _NEGLIGIBLE_DF_FRACTION < self._secondary_level_count
        max_level_count = _MAX_EXACT_DF_LEVELS if has_few_rows else _MAX_DENSE_LEVELS
        if len(self._level_counts) > 2 and self._secondary_level_count <= max_level_count:
            return self._compute_exact_null_space(generator)
        return self._compute_pairwise_null_space(generator)

    def compute_leverage_coordinates(self) -> list[Floats] | None:
        """Compute a vector for each level, whose sum over a row's levels is the row's whitened secondary residual.

        Return None for a single factor, or if the tables or their use on every row would be too costly.
        """
        size = self._secondary_level_count
        is_affordable = (
            size * sum(self._level_counts) <= _MAX_LEVERAGE_ELEMENTS
            and size * len(self._codes[0]) <= _MAX_LEVERAGE_COST
        )
        if not size or not is_affordable:
            return None
        eigenvalues, eigenvectors = self._schur_eigenpairs
        is_nonzero = eigenvalues >= _NULL_EIGENVALUE_TOLERANCE
        secondary = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
        primary = -(self._cross_table @ secondary) / self.level_weights[0][:, None]
        return [primary, *self._split_by_factor(secondary)]

    @cached_property
    def _schur_eigenpairs(self) -> tuple[Floats, Floats]:
        """The generalized eigenvalues and eigenvectors of S, relative to the diagonal of G."""
        scales = self._secondary_gram.diagonal() ** -0.5
        eigenvalues, eigenvectors = np.linalg.eigh(self._schur_complement.toarray() * scales * scales[:, None])
        return eigenvalues, eigenvectors * scales[:, None]

    @property
    def _is_factorized(self) -> bool:
        return self._solve_factorized is not None

    @property
    def _primary_halves(self) -> list[slice]:
        """Two ranges of primary levels, one per thread."""
        level_count = self._level_counts[0]
        return [slice(0, level_count // 2), slice(level_count // 2, level_count)]

    def _split_by_factor(self, secondary_values: Floats) -> list[Floats]:
        return np.split(secondary_values, self._offsets[1:-1])

    def _build_cross_table(self, row_weights: Floats | None) -> Any:
        """Build C in CSR format. Duplicate entries of a pair of levels are not summed."""
        factor_count = len(self._codes) - 1
        column_indices = np.empty((len(self._codes[0]), factor_count), dtype=np.int32)
        for index, codes in enumerate(self._codes[1:]):
            np.add(codes[self._row_order], self._offsets[index], out=column_indices[:, index], casting="unsafe")
        if row_weights is None:
            entries = np.ones(column_indices.size)
        else:
            entries = np.repeat(row_weights[self._row_order], factor_count)
        index_dtype = np.int32 if column_indices.size < 2**31 else np.int64
        row_starts = (self._level_starts * factor_count).astype(index_dtype)
        shape = (self._level_counts[0], self._secondary_level_count)
        return sparse.csr_array((entries, column_indices.ravel(), row_starts), shape)

    def _build_secondary_gram(self, row_weights: Floats | None) -> Any:
        """Build G in CSR format."""
        gram = sparse.diags_array(np.concatenate(self.level_weights[1:])).tocsr()
        for first, second in combinations(range(1, len(self._codes)), 2):
            second_level_count = self._level_counts[second]
            pair_count = self._level_counts[first] * second_level_count
            pair_codes = self._codes[first].astype(np.int64) * second_level_count + self._codes[second]
            if pair_count <= len(pair_codes):
                pair_weights = np.bincount(pair_codes, row_weights, pair_count).astype(np.float64)
                pair_codes = np.flatnonzero(pair_weights > 0)
                pair_weights = pair_weights[pair_codes]
            else:
                pair_weights = np.ones(len(pair_codes)) if row_weights is None else row_weights
            row_indices = pair_codes // second_level_count + self._offsets[first - 1]
            column_indices = pair_codes % second_level_count + self._offsets[second - 1]
            block = sparse.csr_array((pair_weights, (row_indices, column_indices)), gram.shape)
            gram = gram + block + block.T
        return gram

    @cached_property
    def _schur_complement(self) -> Any:
        """S as a sparse matrix.

        The smallest factors, such as years, occur with every level. Their block is dense, so it is cheaper to compute
        by multiplying S with columns of the identity.
        """
        size = self._secondary_level_count
        dense_start = next(offset for offset in self._offsets[1:] if size - offset <= _MAX_DENSE_BLOCK_LEVELS)

        def compute_projection(primary_levels: slice) -> Any:
            cross_table = self._cross_table[primary_levels, :dense_start]
            inverse_weights = sparse.diags_array(1 / self.level_weights[0][primary_levels])
            return cross_table.T.tocsr() @ (inverse_weights @ cross_table)

        first_half, second_half = self._map(compute_projection, self._primary_halves)
        sparse_block = self._secondary_gram[:dense_start, :dense_start] - first_half - second_half
        if dense_start == size:
            return sparse_block
        dense_columns = self._multiply_schur(np.eye(size, size - dense_start, -dense_start))
        off_diagonal = dense_columns[:dense_start]
        blocks = [[sparse_block, off_diagonal], [off_diagonal.T, dense_columns[dense_start:]]]
        return sparse.block_array(blocks, format="csr")

    def _multiply_schur(self, values: Floats) -> Floats:
        """Compute S·values for `values` of shape (secondary_level_count, column_count)."""
        if self._is_factorized:
            return np.asarray(self._schur_complement @ values)
        entry_count = self._cross_table.nnz
        if entry_count < _MIN_JIT_ENTRIES:
            projection = self._cross_table.T @ (self._cross_table @ values / self.level_weights[0][:, None])
        else:
            projection = self._project_with_kernel(values)
        return np.asarray(self._secondary_gram @ values - projection)

    def _project_with_kernel(self, values: Floats) -> Floats:
        """Compute Cᵀ·D⁻¹·C·values in compiled code, with one task per block of columns and half of the levels."""
        from fitline.linalg.demeaning_kernels import project_through_primary_factor

        column_count = values.shape[1]
        padded_values = np.pad(values, ((0, 0), (0, -column_count % _KERNEL_COLUMN_COUNT)))
        cross_table = self._cross_table
        entry_weights = cross_table.data if self._is_weighted else cross_table.data[:0]

        def project_block(task: tuple[int, slice]) -> Floats:
            first_column, primary_levels = task
            return project_through_primary_factor(
                cross_table.indptr[primary_levels.start : primary_levels.stop + 1],
                cross_table.indices,
                entry_weights,
                self.level_weights[0][primary_levels],
                padded_values[:, first_column : first_column + _KERNEL_COLUMN_COUNT].copy(),
            )

        first_columns = range(0, padded_values.shape[1], _KERNEL_COLUMN_COUNT)
        blocks = list(self._map(project_block, product(first_columns, self._primary_halves)))
        projection: Floats = np.hstack(blocks[::2]) + np.hstack(blocks[1::2])
        return projection[:, :column_count]

    def _factorize(self) -> None:
        """Switch the preconditioner to a sparse LU factorization of S plus a small ridge."""
        from scipy.sparse.linalg import splu

        ridge = sparse.diags_array(_RIDGE * self._secondary_gram.diagonal())
        matrix = (self._schur_complement + ridge).tocsc()
        factorization = splu(matrix, permc_spec="COLAMD", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
        self._solve_factorized = factorization.solve

    def _is_factorization_cheap(self) -> bool:
        """Predict whether the LU factors of S are sparse, by a breadth-first search from one level.

        They are if a level has few neighbors. Otherwise even many iterations cost less than the factorization.
        """
        if self._secondary_level_count <= _MAX_DENSE_LEVELS:
            return True
        level_counts = np.diff(self._offsets)
        is_in_large_factor = np.repeat(level_counts >= _SMALL_FACTOR_LEVELS, level_counts)
        if not is_in_large_factor.any():
            return True
        cross_table = self._cross_table
        start_level = int(np.median(np.flatnonzero(is_in_large_factor)))
        is_visited = np.zeros(len(is_in_large_factor), dtype=bool)
        is_visited[start_level] = is_in_large_factor[start_level]
        for _ in range(_NEIGHBORHOOD_DEPTH):
            entry_indices = np.flatnonzero(is_visited.take(cross_table.indices)).astype(cross_table.indptr.dtype)
            primary_levels = np.searchsorted(cross_table.indptr, entry_indices, side="right") - 1
            is_visited[cross_table[np.unique(primary_levels)].indices] = True
            is_visited &= is_in_large_factor
            if np.count_nonzero(is_visited) > _MAX_NEIGHBORHOOD_LEVELS:
                return False
        return True

    def _run_conjugate_gradients(self, residual: Floats) -> tuple[Floats, bool]:
        """Solve S·solution = residual for each column, and return the solution and whether it converged.

        `residual` has shape (secondary_level_count, column_count) and is overwritten.
        """
        diagonal = self._secondary_gram.diagonal()[:, None]
        solution = np.zeros(residual.shape)
        direction = np.zeros(residual.shape)
        previous_inner_product = np.ones(residual.shape[1])
        norm_history: list[float] = []
        for _ in range(_MAX_ITERATIONS):
            residual_norms = np.sqrt((residual**2 / diagonal).sum(axis=0))
            max_norm = float(residual_norms.max())
            norm_history.append(max_norm)
            iteration_count = len(norm_history)
            is_strict = self._is_factorized or iteration_count > _SLOW_CONVERGENCE_ITERATIONS
            if max_norm <= (_STRICT_TOLERANCE if is_strict else _TOLERANCE):
                return solution, True
            if self._is_factorized:
                if iteration_count > _MIN_FACTORIZED_ITERATIONS and max_norm > norm_history[-2] / 2:
                    return solution, max_norm <= _TOLERANCE
            elif (
                iteration_count == _ITERATIONS_BEFORE_FACTORIZING
                and self._secondary_level_count <= _MAX_FACTORIZED_LEVELS
            ):
                # A new preconditioner requires a restart.
                self._factorize()
                direction = np.zeros(residual.shape)
                norm_history = []

            preconditioned = self._solve_factorized(residual) if self._solve_factorized else residual / diagonal
            inner_product = (residual * preconditioned).sum(axis=0)
            inner_product[residual_norms <= _STRICT_TOLERANCE] = 0.0  # converged columns take no further steps
            direction = preconditioned + direction * _divide_or_zero(inner_product, previous_inner_product)
            schur_direction = self._multiply_schur(direction)
            curvature = (direction * schur_direction).sum(axis=0)
            step_size = _divide_or_zero(inner_product, curvature)
            solution += step_size * direction
            residual -= step_size * schur_direction
            previous_inner_product = inner_product
        return solution, False

    def _compute_exact_null_space(self, generator: np.random.Generator) -> NullSpace:
        """Compute the null space from a dense eigendecomposition of S."""
        eigenvalues, eigenvectors = self._schur_eigenpairs
        basis = eigenvectors[:, eigenvalues < _NULL_EIGENVALUE_TOLERANCE]
        dimension = basis.shape[1]
        secondary_vector = basis @ generator.uniform(1, 2, dimension)
        secondary_vector /= np.abs(secondary_vector).max()
        primary_vector = -(self._cross_table @ secondary_vector) / self.level_weights[0]
        return NullSpace(dimension, [primary_vector, *self._split_by_factor(secondary_vector)])

    def _compute_pairwise_null_space(self, generator: np.random.Generator) -> NullSpace:
        """Pair each factor with the earlier one that gives the most connected components. Each adds one dimension."""
        random_vector = [np.zeros(level_count) for level_count in self._level_counts]
        dimension = 0
        for second in range(1, len(self._level_counts)):
            components = [self._find_connected_components(first, second) for first in range(second)]
            first = int(np.argmax([component_count for component_count, _ in components]))
            component_count, labels = components[first]
            dimension += component_count
            level_values = generator.uniform(1, 2, component_count)[labels]
            random_vector[first] += level_values[: self._level_counts[first]]
            random_vector[second] -= level_values[self._level_counts[first] :]
        return NullSpace(dimension, random_vector)

    def _find_connected_components(self, first: int, second: int) -> tuple[int, Ints]:
        """Find the connected components of the bipartite graph of the levels of the factors `first` < `second`.

        Returns:
            The number of components, and the component label of each level of `first` and then of `second`.
        """
        from scipy.sparse.csgraph import connected_components

        second_levels = slice(self._offsets[second - 1], self._offsets[second])
        if first > 0:
            levels = np.r_[self._offsets[first - 1] : self._offsets[first], second_levels]
            component_count, labels = connected_components(self._secondary_gram[levels][:, levels], directed=False)
            return int(component_count), labels

        # In a well-connected graph, a small subset of the primary levels already connects all levels of `second`.
        primary_count = self._level_counts[0]
        second_count = self._level_counts[second]
        subset_size = _CONNECTIVITY_ROWS_PER_LEVEL * second_count * primary_count // len(self._codes[0])
        subset_size += _CONNECTIVITY_ROWS_PER_LEVEL
        subset_sizes = [subset_size, primary_count] if 4 * subset_size < primary_count else [primary_count]
        for level_count in subset_sizes:
            edges = self._cross_table[:level_count, second_levels]
            node_count = second_count + level_count  # the levels of `second` are the first nodes
            row_starts = np.pad(edges.indptr, (second_count, 0))
            graph = sparse.csr_array((edges.data, edges.indices, row_starts), (node_count, node_count))
            component_count, labels = connected_components(graph, directed=False)
            if component_count == 1:
                return 1, np.zeros(primary_count + second_count, dtype=np.intp)
        return int(component_count), np.roll(labels, -second_count)


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    """Divide elementwise, with a quotient of zero where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def _group_rows_by_level(codes: Ints, level_count: int) -> tuple[Ints | slice, Ints]:
    """Return the row order that sorts `codes`, and the start of each level in that order, shape (level_count + 1,)."""
    if (codes[1:] >= codes[:-1]).all():
        return slice(None), np.searchsorted(codes, np.arange(level_count + 1, dtype=codes.dtype))
    # The conversion from CSC to CSR is a counting sort.
    row_count = len(codes)
    column_starts = np.arange(row_count + 1, dtype=codes.dtype)
    dummies = sparse.csc_array((np.ones(row_count, dtype=bool), codes, column_starts), (level_count, row_count)).tocsr()
    return dummies.indices, dummies.indptr
