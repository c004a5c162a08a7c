"""Precondition the rows for the robust and quantile solvers with a least-squares fit.

The solvers see the orthonormal coordinates of that fit as features and its residuals as the target. Categorical levels,
aliased columns and units are then already resolved, and the remaining problem is well conditioned.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Generic

import numpy as np

from fitline.arrays import EPSILON, Floats
from fitline.caching import cached_property
from fitline.data.aggregation import Aggregation, ColumnRequest, Value
from fitline.data.batch import Batch
from fitline.data.collect import hash_rows
from fitline.data.table import Table
from fitline.data.threads import map_in_threads
from fitline.design.fitted_rows import FittedRows, build_fitted_rows_request
from fitline.estimators.base import EstimatorResult, RegressionProblem
from fitline.estimators.least_squares import LeastSquares
from fitline.optimize.whitened_rows import TINY, WhitenedRows

_MAX_CACHED_ELEMENTS = 16_000_000  # 128 MB
_EXTRA_ELEMENTS_PER_ROW = 3  # the target, the frequency and the row index
_CHUNK_ELEMENTS = 400_000
_MIN_CHUNK_ROWS = 2000
_HASH_RANGE = 2.0**63
_HIGH_LEVERAGE_RATIO = 3  # relative to the mean leverage
_MAX_STEP_TO_SCALE_RATIO = 1e5  # a longer step from the least-squares fit loses digits to cancellation
_SLOPE_ROUNDING_MULTIPLIER = 100
_OFFSET_ROUNDING_MULTIPLIER = 4
_SCALE_MARGIN = 1e3


@dataclass(frozen=True)
class PreconditionedSolution(Generic[Value]):
    """The output of a solver on `PreconditionedRows`.

    Attributes:
        coef: The coefficients in whitened coordinates, shape (parameter_count,).
        scale: A positive residual scale.
        details: Any other output of the solver.
    """

    coef: Floats
    scale: float
    details: Value


@dataclass(frozen=True)
class PreconditionedRows:
    """The rows of `table` in the whitened coordinates of `base_result`, with its residuals as the target.

    Each row is multiplied by its precision weight raised to `weight_exponent`. Up to 128 MB are cached between passes.
    """

    table: Table
    base_result: EstimatorResult
    weight_exponent: float

    @staticmethod
    def from_problem(problem: RegressionProblem, weight_exponent: float) -> "PreconditionedRows":
        """Precondition `problem` with its least-squares fit."""
        return PreconditionedRows(problem.table, LeastSquares().fit(problem), weight_exponent)

    @property
    def parameter_count(self) -> int:
        """The number of whitened coordinates."""
        return int(self.base_result.solution.is_estimated.sum())

    @property
    def observation_count(self) -> float:
        """The number of rows, with frequency weights."""
        return self.base_result.training_summary.row_count

    @cached_property
    def row_count(self) -> int:
        """The number of rows, without frequency weights."""
        if self._has_frequency_weights:
            return self.map_reduce(lambda chunk: len(chunk.target), int.__add__)
        return int(self.observation_count)

    @cached_property
    def rounding_error(self) -> float:
        """A bound on the floating-point error of a residual."""
        summary = self.base_result.training_summary
        solution = self.base_result.solution
        slope_magnitude = _SLOPE_ROUNDING_MULTIPLIER * np.abs(solution.coef[1:]) @ summary.standard_deviations[:-1]
        magnitude = slope_magnitude + _OFFSET_ROUNDING_MULTIPLIER * abs(solution.target_offset) + TINY
        mean_weight = summary.mean_weight
        return EPSILON * float(magnitude * mean_weight**self.weight_exponent)

    @property
    def negligible_scale(self) -> float:
        """A positive substitute for a residual scale of zero."""
        return self.rounding_error / _SCALE_MARGIN

    @property
    def min_initial_scale(self) -> float:
        """The smallest starting scale for an iteration over all rows, which an exact fit to a sample must not stop."""
        return _SCALE_MARGIN * self.rounding_error

    @property
    def _has_frequency_weights(self) -> bool:
        return bool(self.base_result.design_spec.design.weighting.count_column)

    @property
    def _coordinate_scale(self) -> float:
        """The multiplier that gives the orthonormal coordinates a magnitude of about 1."""
        return math.sqrt(self.observation_count)

    def _create_reader(self) -> "_ChunkReader":
        batch_size = max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS // (self.parameter_count + 1))
        column_request = replace(build_fitted_rows_request(self.base_result.design_spec), batch_size=batch_size)
        return _ChunkReader(self.base_result, self.weight_exponent, self._coordinate_scale, column_request)

    @cached_property
    def _cached_chunks(self) -> list[WhitenedRows] | None:
        """All chunks, or None if they exceed the cache size."""
        max_row_count = self.table.count() if self._has_frequency_weights else self.observation_count
        if max_row_count * (self.parameter_count + _EXTRA_ELEMENTS_PER_ROW) > _MAX_CACHED_ELEMENTS:
            return None
        reader = self._create_reader()
        return [
            chunk for chunk in self.table.map_batches(reader.column_request, reader.read_chunk) if chunk is not None
        ]

    def map_reduce(self, map_chunk: Callable[[WhitenedRows], Value], merge: Callable[[Value, Value], Value]) -> Value:
        """Apply `map_chunk` to each chunk of rows, and combine the results in order with `merge`."""
        if self._cached_chunks is not None:
            return reduce(merge, map_in_threads(map_chunk, self._cached_chunks))
        return self.table.aggregate(_ChunkAggregation(self._create_reader(), map_chunk, merge))

    def draw_sample(self, sample_size: float, seed: int = 0) -> WhitenedRows:
        """Draw about `sample_size` rows, independently of the batch boundaries.

        High-leverage rows are oversampled. Each row's frequency is divided by its inclusion probability.
        """
        sampling_fraction = sample_size / self.row_count
        squared_norm_threshold = _HIGH_LEVERAGE_RATIO * self.parameter_count

        def sample_chunk(chunk: WhitenedRows) -> list[WhitenedRows]:
            if sampling_fraction >= 1:
                return [chunk]
            oversampling = np.maximum(1.0, chunk.row_norms**2 / squared_norm_threshold)
            probabilities = np.minimum(1.0, sampling_fraction * oversampling)
            indices = np.flatnonzero(hash_rows(chunk.row_indices, seed) < probabilities * _HASH_RANGE)
            sample = chunk.take_rows(indices)
            return [replace(sample, frequencies=sample.frequencies / probabilities[indices])]

        return WhitenedRows.concatenate(self.map_reduce(sample_chunk, operator.add))

    def build_result(self, coef: Floats) -> EstimatorResult:
        """Add `coef`, in whitened coordinates and of shape (parameter_count,), to the solution of `base_result`."""
        solution = self.base_result.solution.apply_step(coef * self._coordinate_scale)
        return replace(self.base_result, solution=solution)

    def solve_with_refinement(
        self, solve: Callable[["PreconditionedRows"], PreconditionedSolution[Value]]
    ) -> tuple["PreconditionedRows", PreconditionedSolution[Value]]:
        """Run `solve`, and return its solution with the rows that the solution is relative to.

        If outliers moved the least-squares fit far enough to cause cancellation, solve again from the first solution.
        """
        solution = solve(self)
        if np.linalg.norm(solution.coef) > _MAX_STEP_TO_SCALE_RATIO * solution.scale > 0:
            recentered_rows = replace(self, base_result=self.build_result(solution.coef))
            return recentered_rows, solve(recentered_rows)
        return self, solution


@dataclass(frozen=True)
class _ChunkReader:
    """Converts batches to whitened rows. Unlike `PreconditionedRows` it holds no table, so workers can receive it."""

    base_result: EstimatorResult
    weight_exponent: float
    coordinate_scale: float
    column_request: ColumnRequest

    def read_chunk(self, batch: Batch) -> WhitenedRows | None:
        """Whiten the complete cases of `batch`, or return None if it has none."""
        fitted_rows = FittedRows.from_complete_cases(batch, self.base_result.design_spec, self.base_result.solution)
        design_batch = fitted_rows.design_batch
        if not design_batch.row_count:
            return None
        row_scales = 1.0 if design_batch.weights is None else design_batch.weights**self.weight_exponent
        coordinates = fitted_rows.orthonormal_coordinates
        coordinates *= self.coordinate_scale * row_scales
        return WhitenedRows(
            coordinates,
            fitted_rows.residuals * row_scales,
            np.ones(design_batch.row_count) if design_batch.counts is None else design_batch.counts,
            fitted_rows.batch.row_indices,
            batch.use_jit,
        )


@dataclass(frozen=True)
class _ChunkAggregation(Aggregation[Value]):
    """Apply `map_chunk` to the whitened rows of each batch."""

    reader: _ChunkReader
    map_chunk: Callable[[WhitenedRows], Value]
    merge_values: Callable[[Value, Value], Value]

    @property
    def required_columns(self) -> ColumnRequest:
        return self.reader.column_request

    def compute_batch(self, batch: Batch) -> Value | None:
        chunk = self.reader.read_chunk(batch)
        return None if chunk is None else self.map_chunk(chunk)

    def merge(self, earlier: Value, later: Value) -> Value:
        return self.merge_values(earlier, later)


def add_elementwise(earlier: list[Floats], later: list[Floats]) -> list[Floats]:
    """Merge two lists of partial sums, for use with `PreconditionedRows.map_reduce`."""
    return [first + second for first, second in zip(earlier, later, strict=True)]
