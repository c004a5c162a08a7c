"""The pass that sums a mixed model's cross-products by level, and their arrangement for the optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats, Ints, Mask
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.groups import factorize_keys, get_key_column, join_keys
from fitline.data.keyed_sums import KeyedSums, append_parts
from fitline.data.table import Table
from fitline.design.fitted_rows import FittedRows
from fitline.design.random_effects import RandomColumns, list_term_slices
from fitline.design.random_rows import evaluate_random_columns
from fitline.errors import DataError
from fitline.estimators.base import EstimatorResult
from fitline.linalg.level_blocks import DenseBlocks, LevelBlocks, SparseBlocks
from fitline.optimize.mixed_likelihood import MixedProblem

MAX_OTHER_COLUMNS = 6000  # of the factors but the largest. An iteration takes about its cube in operations.
_MAX_DENSE_OPERATION_COUNT = 2e8
_BATCH_ELEMENT_COUNT = 2_000_000

Terms = tuple[RandomColumns, ...]


class FactorSums(NamedTuple):
    """One factor's sums, with the level axis last: its row counts, ZᵀZ, and ZᵀR for R = (coordinates, residual)."""

    terms: Terms
    keys: pl.DataFrame
    row_counts: Floats
    grams: Floats
    products: Floats

    @property
    def pattern(self) -> Mask:
        """The free entries of Λ: a lower triangle for each term."""
        pattern = np.zeros(self.grams.shape[:2], dtype=bool)
        for block in list_term_slices(self.terms):
            pattern[block, block] = True
        return np.tril(pattern)


class PairSums(NamedTuple):
    """The products of two factors' columns, shape (k, k′, pair_count), for the pairs of levels that occur."""

    left_codes: Ints
    right_codes: Ints
    products: Floats


class MixedSums(NamedTuple):
    """The factors, the widest first; the sums of each pair of their indices; and RᵀR."""

    factors: list[FactorSums]
    pairs: dict[tuple[int, int], PairSums]
    gram: Floats


class _BatchSums(NamedTuple):
    keyed_parts: list[list[KeyedSums]]  # for each factor, and then for each pair
    gram: Floats


@dataclass(frozen=True)
class _MixedAggregation(Aggregation[_BatchSums]):
    """Sums in the orthonormal coordinates and unit-norm residuals of `base_result`, the least-squares fit."""

    base_result: EstimatorResult
    factor_terms: Sequence[Terms]

    @property
    def required_columns(self) -> ColumnRequest:
        request = self.base_result.design_spec.design.build_column_request()
        return replace(request, batch_size=max(1000, _BATCH_ELEMENT_COUNT // (len(self.base_result.solution.coef) + 8)))

    def compute_batch(self, batch: Batch) -> _BatchSums | None:
        design = self.base_result.design_spec.design
        rows = FittedRows.from_complete_cases(batch, self.base_result.design_spec, self.base_result.solution)
        if not rows.design_batch.row_count:
            return None
        values = np.vstack([rows.orthonormal_coordinates, rows.residuals / self.base_result.solution.residual_norm])
        weights = rows.design_batch.total_weights
        counts = np.ones(len(rows.residuals)) if rows.design_batch.counts is None else rows.design_batch.counts
        groups = {
            name: factorize_keys(get_key_column(rows.batch, name, design.schemas[name].dtype == "text"))
            for name in design.formula.random_group_columns
        }
        all_columns = [evaluate_random_columns(design, terms, rows.batch) for terms in self.factor_terms]
        if not all(np.isfinite(columns).all() for columns in all_columns):
            raise DataError("A column of a random term is not finite. Correct or remove those rows.")
        all_weighted = [columns if weights is None else columns * weights for columns in all_columns]
        groupings = [terms[0].term.group for terms in self.factor_terms]
        sums = []
        for grouping, columns, weighted in zip(groupings, all_columns, all_weighted, strict=True):
            products = (left * right for left in weighted for right in (*columns, *values))
            sums.append(KeyedSums.from_rows({name: groups[name] for name in grouping}, chain([counts], products)))
        for left_index, right_index in combinations(range(len(groupings)), 2):
            pair_groups = {name: groups[name] for name in (*groupings[left_index], *groupings[right_index])}
            products = (left * right for left in all_weighted[left_index] for right in all_columns[right_index])
            sums.append(KeyedSums.from_rows(pair_groups, products))
        return _BatchSums([[part] for part in sums], (values if weights is None else values * weights) @ values.T)

    def merge(self, earlier: _BatchSums, later: _BatchSums) -> _BatchSums:
        return _BatchSums(list(map(append_parts, earlier.keyed_parts, later.keyed_parts)), earlier.gram + later.gram)


def accumulate_mixed_sums(table: Table, base_result: EstimatorResult, factor_terms: Sequence[Terms]) -> MixedSums:
    """Sum the cross-products in one pass. Each factor's levels are sorted, so the order of the rows does not matter."""
    keyed_parts, gram = table.aggregate(_MixedAggregation(base_result, factor_terms))
    all_sums = [KeyedSums.from_parts(parts) for parts in keyed_parts]
    factors = [_build_factor_sums(terms, sums) for terms, sums in zip(factor_terms, all_sums, strict=False)]
    order = sorted(range(len(factors)), key=lambda index: -factors[index].grams[0].size)
    pairs = {}
    for indices, sums in zip(combinations(range(len(factors)), 2), all_sums[len(factors) :], strict=True):
        left, right = (factors[index] for index in indices)
        left_codes, right_codes = (
            join_keys(sums.keys.select(factor.keys.columns), factor.keys) for factor in (left, right)
        )
        products = sums.sums.reshape(len(left.grams), len(right.grams), -1)
        left_rank, right_rank = map(order.index, indices)
        if left_rank < right_rank:
            pairs[left_rank, right_rank] = PairSums(left_codes, right_codes, products)
        else:
            pairs[right_rank, left_rank] = PairSums(right_codes, left_codes, products.swapaxes(0, 1))
    return MixedSums([factors[index] for index in order], pairs, gram)


def _build_factor_sums(terms: Terms, keyed_sums: KeyedSums) -> FactorSums:
    keys = keyed_sums.keys
    sums = keyed_sums.sums
    if keys.width > 1 or not keys.to_series().is_sorted():
        order = keys.select(pl.arg_sort_by(keys.get_columns())).to_series().to_numpy()
        keys = keys[order]
        sums = sums[:, order]
    width = sum(columns.width for columns in terms)
    products = sums[1:].reshape(width, -1, keys.height)
    return FactorSums(terms, keys, sums[0], products[:, :width].copy(), products[:, width:].copy())


def build_mixed_problem(sums: MixedSums, row_count: float, *, is_restricted: bool) -> MixedProblem:
    """Arrange the sums, or raise an error if the columns outside the widest factor are too many to factor."""
    primary, *others = sums.factors
    starts = np.cumsum([0, *(factor.grams[0].size for factor in others)])
    if starts[-1] > MAX_OTHER_COLUMNS:
        sizes = " and ".join(
            f"`{':'.join(factor.keys.columns)}` ({factor.keys.height:,} levels)" for factor in sums.factors
        )
        raise DataError(
            f"The random effects of {sizes} are too many to factor: {starts[-1]:,} outside the largest grouping, and "
            f"the limit is {MAX_OTHER_COLUMNS:,}. Drop a random term, or pool levels."
        )
    column_indices = [  # of each factor's columns in R, shape (k, level_count)
        start + np.arange(factor.grams[0].size).reshape(-1, len(factor.grams)).T
        for start, factor in zip(starts, others, strict=False)
    ]
    size = int(starts[-1]) + len(sums.gram)
    dense_indices = np.arange(starts[-1], size)
    gram = np.zeros((size, size))

    def set_symmetric(row_indices: Ints, indices: Ints, values: Floats) -> None:
        gram[row_indices[:, None], indices] = gram[indices, row_indices[:, None]] = values

    set_symmetric(dense_indices, dense_indices, sums.gram)
    for factor, indices in zip(others, column_indices, strict=True):
        set_symmetric(indices, indices, factor.grams)
        set_symmetric(indices, dense_indices[:, None], factor.products)
    level_count = primary.keys.height
    levels = [np.tile(np.arange(level_count), len(dense_indices))]
    columns = [np.repeat(dense_indices, level_count)]
    values = [primary.products.reshape(len(primary.grams), -1)]
    for (left, right), pair in sums.pairs.items():
        right_indices = column_indices[right - 1][:, pair.right_codes]
        if left:
            set_symmetric(column_indices[left - 1][:, pair.left_codes], right_indices, pair.products)
        else:
            levels.append(np.tile(pair.left_codes, len(right_indices)))
            columns.append(right_indices.ravel())
            values.append(pair.products.reshape(len(primary.grams), -1))
    products: LevelBlocks = DenseBlocks(primary.products)
    if others:
        products = _build_blocks(np.concatenate(levels), np.concatenate(columns), np.hstack(values), level_count, size)
    patterns = [factor.pattern for factor in sums.factors]
    level_counts = [factor.keys.height for factor in sums.factors]
    return MixedProblem(patterns, level_counts, primary.grams, products, gram, row_count, is_restricted)


def _build_blocks(levels: Ints, columns: Ints, values: Floats, level_count: int, size: int) -> LevelBlocks:
    """Store the entries densely if that is cheap or most are present."""
    if level_count * size**2 * len(values) <= _MAX_DENSE_OPERATION_COUNT or 3 * len(levels) > level_count * size:
        dense = np.zeros((len(values), size, level_count))
        dense[:, columns, levels] = values
        return DenseBlocks(dense)
    order = np.argsort(levels * size + columns)
    starts = np.r_[0, np.cumsum(np.bincount(levels, minlength=level_count))]
    return SparseBlocks(starts, columns[order], np.ascontiguousarray(values[:, order]), size)
