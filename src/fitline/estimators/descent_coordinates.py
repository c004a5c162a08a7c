"""The coordinates of gradient descent (raw, standardized or decorrelated columns), and its shards of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from fitline.arrays import Floats
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.accumulation import DesignStatistics
from fitline.design.design_matrix import build_complete_case_matrix
from fitline.design.design_spec import DesignSpec
from fitline.design.fitted_rows import build_fitted_rows_request
from fitline.linalg.covariance_factor import CovarianceFactor
from fitline.linalg.solution import LinearMap, Solution
from fitline.optimize.gradient_descent import QuadraticCost
from fitline.output import TempDirectory

_MAX_IN_MEMORY_ELEMENTS = 30_000_000
_SHARD_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class Coordinates:
    """A parameterization θ of the model.

    Attributes:
        feature_map: Maps a row of the design matrix to the features that θ multiplies.
        cost: The least-squares cost as a function of θ.
    """

    kind: Literal["raw", "standardized", "decorrelated"]
    feature_map: LinearMap
    cost: QuadraticCost

    @property
    def condition_number(self) -> float:
        """The ratio of the largest to the smallest eigenvalue of the Hessian."""
        min_eigenvalue, max_eigenvalue = self.cost.eigenvalue_range
        return max_eigenvalue / min_eigenvalue

    def decorrelate(self) -> "Coordinates":
        """Rotate and scale the coordinates so that the Hessian is the identity."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.cost.hessian)
        min_eigenvalue, _ = self.cost.eigenvalue_range
        scales = np.sqrt(eigenvalues.clip(min_eigenvalue))
        optimum = scales * (self.cost.optimum @ eigenvectors)
        cost = QuadraticCost(np.eye(len(scales)), optimum, self.cost.min_cost, self.cost.null_cost)
        feature_map = LinearMap(self.feature_map.origin, self.feature_map.components @ (eigenvectors / scales))
        return Coordinates("decorrelated", feature_map, cost)


def build_coordinates(design_statistics: DesignStatistics, exact_solution: Solution, standardize: bool) -> Coordinates:
    """Build the coordinates. Standardized columns have mean 0 and SD 1; without an intercept they are only scaled."""
    factor = CovarianceFactor.from_statistics(design_statistics.statistics)
    is_estimated = exact_solution.is_estimated
    is_centered = standardize and design_statistics.design_spec.design.formula.has_intercept
    center = factor.means if is_centered else np.zeros(len(factor.means))
    if standardize:
        feature_scales = np.hypot(factor.standard_deviations, factor.means - center)[:-1]
        optimal_intercept = center[-1]
    else:
        feature_scales = np.ones(len(factor.means) - 1)
        optimal_intercept = exact_solution.coef[0]
    scales = np.r_[1.0, feature_scales][is_estimated]

    # The last row of the factor holds the means, so the constant column is 1 in that row and 0 in the others.
    second_moment_factor = factor.compute_second_moment_factor(center)
    intercept_column = np.zeros(len(second_moment_factor))
    intercept_column[-1] = 1.0
    hessian_factor = np.column_stack([intercept_column, second_moment_factor[:, :-1]])[:, is_estimated] / scales
    cost = QuadraticCost(
        hessian=hessian_factor.T @ hessian_factor,
        optimum=np.r_[optimal_intercept, exact_solution.coef[1:]][is_estimated] * scales,
        min_cost=exact_solution.residual_norm**2 / (2 * factor.total_weight),
        null_cost=float(factor.standard_deviations[-1]) ** 2 / 2,
    )
    scaling_matrix = np.eye(len(is_estimated))[:, is_estimated] / scales
    feature_map = LinearMap(np.r_[0.0, center[:-1]], scaling_matrix[None])
    return Coordinates("standardized" if standardize else "raw", feature_map, cost)


class Shards(NamedTuple):
    """The training rows in descent coordinates, for mini-batch descent."""

    loaders: list[Callable[[], Floats]]  # each returns features and target, shape (row_count, parameter_count + 1)
    max_squared_norm: float  # the largest ‖features‖² of a row


def build_shards(
    table: Table, design_spec: DesignSpec, feature_map: LinearMap, row_count: int, total_weight: float
) -> Shards:
    """Encode the rows in one pass, into a single shard in memory or, if they are too many, into shards on disk.

    Rows are assigned to shards on disk round-robin, so that each shard is a representative sample.
    """
    column_count = feature_map.components.shape[2] + 1
    element_count = row_count * column_count
    is_in_memory = element_count <= _MAX_IN_MEMORY_ELEMENTS
    directory = TempDirectory()
    in_memory_shard = np.empty((row_count if is_in_memory else 0, column_count))
    file_count = 0 if is_in_memory else math.ceil(element_count / _SHARD_ELEMENTS)
    paths = [_create_file(directory) for _ in range(file_count)]

    row_offset = 0
    max_squared_norm = 0.0
    encode_batch = partial(_encode_rows, design_spec, feature_map, row_count / total_weight)
    for chunk, chunk_max_squared_norm in table.map_batches(build_fitted_rows_request(design_spec), encode_batch):
        if is_in_memory:
            in_memory_shard[row_offset : row_offset + len(chunk)] = chunk
        else:
            _append_round_robin(directory, paths, chunk, row_offset)
        row_offset += len(chunk)
        max_squared_norm = max(max_squared_norm, chunk_max_squared_norm)
    if is_in_memory:
        return Shards([lambda: in_memory_shard], max_squared_norm)
    return Shards([partial(_load_shard, path, column_count, directory) for path in paths], max_squared_norm)


def _encode_rows(
    design_spec: DesignSpec, feature_map: LinearMap, inverse_mean_weight: float, batch: Batch
) -> tuple[Floats, float]:
    """Return the weighted features and target, shape (row_count, parameter_count + 1), and the largest ‖features‖²."""
    rows = build_complete_case_matrix(batch, design_spec, feature_map.origin)
    design_batch = rows.design_batch
    chunk = np.empty((design_batch.row_count, feature_map.components.shape[2] + 1))
    chunk[:, :-1] = rows.apply_map(feature_map).T
    chunk[:, -1] = design_batch.adjusted_target
    if design_batch.total_weights is not None:
        chunk *= np.sqrt(design_batch.total_weights * inverse_mean_weight)[:, None]
    features = chunk[:, :-1]
    return chunk, float(np.einsum("ij,ij->i", features, features).max(initial=0.0))


def _create_file(directory: TempDirectory) -> Path:
    with directory.reserve_path() as path:
        return path


def _append_round_robin(directory: TempDirectory, paths: list[Path], chunk: Floats, row_offset: int) -> None:
    """Append row i of `chunk` to the shard with index (`row_offset` + i) mod `len(paths)`."""
    for shard_index, path in enumerate(paths):
        first_row = (shard_index - row_offset) % len(paths)
        with directory.reserve_path(path), path.open("ab") as file:
            file.write(chunk[first_row :: len(paths)].tobytes())


def _load_shard(path: Path, column_count: int, _directory: TempDirectory) -> Floats:
    """Read a shard. A loader holds a reference to `_directory`, so that the file exists as long as the loader."""
    return np.fromfile(path).reshape(-1, column_count)
