"""Recursive forecasting, in which each forecast supplies the lagged target of later periods."""

from dataclasses import dataclass

import numpy as np

from fitline.arrays import Floats
from fitline.caching import cached_property
from fitline.data.batch import Batch
from fitline.design.lags import add_lag_columns, get_max_lag, get_source_columns
from fitline.errors import DataError
from fitline.formula.expression import Node, get_input_columns, make_column_node
from fitline.formula.operations import evaluate_node
from fitline.formula.parser import Lag, parse_lag
from fitline.formula.transforms import create_target_transform, find_target_inverse
from fitline.results.fitted_model import FittedModel
from fitline.timeseries.horizon import ForecastGrid

_DIVERGENCE_FACTOR = 1e15  # Relative to the largest absolute target in the history.


@dataclass(frozen=True)
class ForecastRecursion:
    """Evaluates a model period by period on `grid_rows`, which is `grid.frame` as a batch.

    The last two axes of each array are entities and periods.
    """

    fit: FittedModel
    grid: ForecastGrid
    grid_rows: Batch

    @cached_property
    def is_recursive(self) -> bool:
        """Whether a forecast depends on earlier forecasts."""
        derived_columns = self._derive_target_columns(self._get_observed_target())
        source_columns = get_source_columns(self.fit.design.feature_columns, derived_columns.__contains__)
        return not derived_columns.keys().isdisjoint(source_columns)

    def build_lagged_rows(self, forecasts: Floats) -> Batch:
        """Return all grid rows with their lag columns, given `forecasts` on the formula's scale."""
        history = self._get_observed_target()[:, : self.grid.history_length]
        target = np.hstack([history, self.fit.design.formula.transform.inverse(forecasts)])
        return self._add_lags(self.grid_rows, target)

    def simulate_paths(self, disturbances: Floats) -> Floats:
        """Compute forecasts on the formula's scale, with `disturbances` added in each period.

        Both arrays have shape (path_count, entity_count, horizon).
        """
        design = self.fit.design
        future_indices = self.grid.future_indices
        observed_target = self._get_observed_target()
        if not self.is_recursive:
            rows = self._add_lags(self.grid_rows, observed_target).take_rows(future_indices.ravel())
            return np.asarray(
                self.fit.evaluate_all_rows(rows).fitted_values.reshape(future_indices.shape) + disturbances
            )
        max_lag = get_max_lag(design.feature_columns)
        path_count = len(disturbances)
        forecasts = disturbances.copy()
        target = np.tile(observed_target, (path_count, 1, 1))
        divergence_limit = _DIVERGENCE_FACTOR * (1 + np.fmax.reduce(np.abs(observed_target), axis=None))
        for step, period in enumerate(range(self.grid.history_length, target.shape[2])):
            window_indices = np.tile((future_indices[:, step, None] + np.arange(-max_lag, 1)).ravel(), path_count)
            window_rows = self.grid_rows.take_rows(window_indices)
            window_rows = self._add_lags(window_rows, target[..., : period + 1], slice(period - max_lag, None))
            rows = window_rows.take_rows(np.arange(max_lag, len(window_indices), max_lag + 1))
            forecasts[..., step] += self.fit.evaluate_all_rows(rows).fitted_values.reshape(forecasts.shape[:2])
            target[..., period] = design.formula.transform.inverse(forecasts[..., step])
            if (np.abs(target[0, :, period]) > divergence_limit).any():
                raise DataError(
                    f"The recursive forecast diverges by step {step + 1}. Put the lags on the scale of the target, "
                    "as in log(y) ~ log(lag(y)), or request fewer steps."
                )
        return forecasts

    def _find_case_variants(self, name: str) -> list[str]:
        return [column for column in self.grid_rows.columns if column.casefold() == name.casefold()]

    def _evaluate_on_grid(self, node: Node) -> Floats:
        rows = add_lag_columns(
            self.grid_rows, get_input_columns(node), lambda lag: np.arange(self.grid_rows.row_count) - lag
        )
        return evaluate_node(node, rows).reshape(self.grid.source_rows.shape)

    def _get_observed_target(self) -> Floats:
        return self._evaluate_on_grid(make_column_node(self.fit.design.formula.target_column))

    def _derive_target_columns(self, target: Floats) -> dict[str, Floats]:
        """Compute the columns that a path of the target determines: the target, and any column that it differences."""
        derived_columns = dict.fromkeys(self._find_case_variants(self.fit.design.formula.target_column), target)
        values = target
        for lag in self.differences:
            values = create_target_transform(lag.argument).inverse(self._integrate(lag, values))
            derived_columns |= dict.fromkeys(self._find_case_variants(get_input_columns(lag.argument)[0]), values)
        return derived_columns

    @cached_property
    def differences(self) -> list[Lag]:
        """The invertible differences in the target, outermost first."""
        differences = []
        lag = parse_lag(self.fit.design.formula.target_column)
        while lag and lag.is_difference and find_target_inverse(lag.argument):
            (source_name,) = get_input_columns(lag.argument)
            if not (parse_lag(source_name) or self._find_case_variants(source_name)):
                break
            differences.append(lag)
            lag = parse_lag(source_name)
        return differences

    def _integrate(self, lag: Lag, differences: Floats) -> Floats:
        """Continue the history of a difference's argument by a path of the differences."""
        period_count = differences.shape[-1]
        integrated = np.broadcast_to(self._evaluate_on_grid(lag.argument)[:, :period_count], differences.shape).copy()
        for period in range(max(self.grid.history_length, lag.period_count), period_count):
            integrated[..., period] = integrated[..., period - lag.period_count] + differences[..., period]
        return integrated

    def integrate_paths(self, forecasts: Floats) -> Floats:
        """Convert forecasts of a differenced target to the innermost difference's argument, such as log(y)."""
        values = np.pad(forecasts, [(0, 0)] * (forecasts.ndim - 1) + [(self.grid.history_length, 0)])
        transform = self.fit.design.formula.transform
        for lag in self.differences:
            values = self._integrate(lag, transform.inverse(values))
            transform = create_target_transform(lag.argument)
        return values[..., self.grid.history_length :]

    def _add_lags(self, rows: Batch, target: Floats, periods: slice = slice(None)) -> Batch:
        """Add lag columns to consecutive `rows`, which correspond to `target[..., periods]`."""
        derived_columns = {
            name: values[..., periods].ravel() for name, values in self._derive_target_columns(target).items()
        }
        return add_lag_columns(
            rows.with_columns(derived_columns),
            self.fit.design.feature_columns,
            lambda lag: np.arange(rows.row_count) - lag,
        )
