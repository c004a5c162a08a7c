"""One pass that accumulates the residual statistics for the checks, the plots and the report."""

from dataclasses import dataclass, replace

import numpy as np

from fitline.arrays import Floats
from fitline.caching import cached_property
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import TopRows
from fitline.data.ordering import prepend_sort_keys, sort_by_key, sum_ties, validate_order_column
from fitline.data.table import Table, merge_all
from fitline.design.fitted_rows import FittedRows
from fitline.diagnostics.dependent_errors import condition_on_earlier_errors
from fitline.diagnostics.normality import compute_power_sums
from fitline.diagnostics.panel import PanelSums, compute_panel_sums
from fitline.diagnostics.robust_comparison import MAX_ROBUST_COLUMNS, ROBUST_SAMPLE_SIZE
from fitline.diagnostics.serial import SerialRows, SerialSums
from fitline.formula.expression import get_input_columns
from fitline.linalg.packing import compute_weighted_gram
from fitline.prediction.metrics import ErrorSums, sum_leave_one_out_errors, sum_prediction_errors
from fitline.results.fitted_model import FittedModel

_SAMPLE_SIZE = 4000
_EXTREME_ROW_COUNT = 60
_ROW_STATISTIC_COUNT = 7  # The fields of `RowDiagnostics` from `fitted` to `time`.
_MAX_INPUT_COLUMNS = 40  # Each is tested for nonlinearity.


@dataclass(frozen=True)
class RowDiagnostics:
    """Per-row statistics of selected rows, in table order.

    Attributes:
        row_numbers: One-based.
        scaled_residuals: The Pearson residuals divided by sigma.
        time: The value of the `order` column, or else the row number.
        input_values: The values of `ResidualSums.input_columns`, shape (input_count, row_count).
    """

    row_numbers: Floats
    fitted: Floats
    observed: Floats
    scaled_residuals: Floats
    standardized_residuals: Floats
    leverage: Floats
    cooks_distance: Floats
    time: Floats
    input_values: Floats

    @staticmethod
    def from_row_sets(*row_sets: TopRows) -> "RowDiagnostics":
        """Return the union of `row_sets`, whose values are in the order of the fields after `row_numbers`."""
        row_indices, first_occurrences = np.unique(
            np.concatenate([top.row_indices for top in row_sets]), return_index=True
        )
        values = np.hstack([top.values for top in row_sets])[:, first_occurrences]
        fitted, observed, scaled, standardized, leverage, cooks_distance, time = values[:_ROW_STATISTIC_COUNT]
        input_values = values[_ROW_STATISTIC_COUNT:]
        return RowDiagnostics(
            row_indices + 1.0, fitted, observed, scaled, standardized, leverage, cooks_distance, time, input_values
        )


@dataclass(frozen=True)
class ResidualSums:
    """Mergeable statistics of the residuals e, in units of sigma, and of the model's orthonormal coordinates q.

    Attributes:
        input_columns: The numeric inputs that are tested for nonlinearity.
        linearity_gram: The weighted Gram matrix of q, the square and cube of the fitted values and of each of
            `input_columns`, and e.
        variance_gram: The Gram matrix of 1, q and e².
        power_sums: Σ eᵏ for k = 0 to 4, followed by the row counts in the lower and upper 2.5% normal tails.
        influential_rows: The rows with the largest Cook's distance.
        outlier_rows: The rows with the largest |e|.
        robust_fit_sample: The count, e and q of a random sample of rows, for a robust refit.
        leave_one_out_errors: None unless the leverage determines them.
    """

    input_columns: tuple[str, ...]
    linearity_gram: Floats
    variance_gram: Floats
    power_sums: Floats
    serial_sums: SerialSums | None
    training_errors: ErrorSums
    min_target: float
    random_sample: TopRows
    influential_rows: TopRows
    outlier_rows: TopRows
    high_leverage_rows: TopRows
    robust_fit_sample: TopRows | None
    leave_one_out_errors: ErrorSums | None
    panel_sums: PanelSums | None = None

    def merge(self, later: "ResidualSums") -> "ResidualSums":
        """Append the sums of the rows that follow."""
        return ResidualSums(
            input_columns=self.input_columns,
            linearity_gram=self.linearity_gram + later.linearity_gram,
            variance_gram=self.variance_gram + later.variance_gram,
            power_sums=self.power_sums + later.power_sums,
            serial_sums=merge_all([self.serial_sums, later.serial_sums], SerialSums.merge),
            training_errors=self.training_errors.merge(later.training_errors),
            min_target=min(self.min_target, later.min_target),
            random_sample=self.random_sample.merge(later.random_sample),
            influential_rows=self.influential_rows.merge(later.influential_rows),
            outlier_rows=self.outlier_rows.merge(later.outlier_rows),
            high_leverage_rows=self.high_leverage_rows.merge(later.high_leverage_rows),
            robust_fit_sample=merge_all([self.robust_fit_sample, later.robust_fit_sample], TopRows.merge),
            leave_one_out_errors=merge_all([self.leave_one_out_errors, later.leave_one_out_errors], ErrorSums.merge),
        )

    @property
    def row_count(self) -> float:
        """The number of observations, including repeats from frequency counts."""
        return float(self.power_sums[0])

    @cached_property
    def sample_diagnostics(self) -> RowDiagnostics:
        """The diagnostics of the random sample, which is representative of all rows."""
        return RowDiagnostics.from_row_sets(self.random_sample)

    def select_plot_rows(self) -> RowDiagnostics:
        """Return the random sample and the extreme rows. For small data, that is every row."""
        return RowDiagnostics.from_row_sets(
            self.random_sample, self.influential_rows, self.outlier_rows, self.high_leverage_rows
        )


@dataclass(frozen=True)
class _ResidualAggregation(Aggregation[ResidualSums]):
    """Accumulates `ResidualSums`, with the serial sums in table order and without panel sums."""

    fit: FittedModel
    input_columns: tuple[str, ...]
    time_column: str | None

    @property
    def required_columns(self) -> ColumnRequest:
        column_count = len(self.fit.design_spec.column_keys) + 2 * len(self.input_columns)
        return self.fit.design.build_column_request(elements_per_row=column_count).with_columns(self.time_column)

    def compute_batch(self, batch: Batch) -> ResidualSums | None:
        fit = self.fit
        rows = fit.evaluate_rows_with_target(batch)
        design_batch = rows.design_batch
        if not design_batch.row_count:
            return None
        residuals: Floats = rows.pearson_residuals / fit.residual_scale
        fitted: Floats = rows.centered_fitted_values + fit.solution.target_offset
        inputs = {name: design_batch.batch.get_numbers(name) for name in self.input_columns}
        row_indices = design_batch.batch.row_indices
        if self.time_column is None:
            time = (row_indices + 1).astype(np.float64)
        else:
            time = design_batch.batch.get_numbers(self.time_column)
        distances = rows.compute_cooks_distance(fit.result.sigma)
        standardized = rows.compute_standardized_residuals(fit.result.sigma)
        # In the order of the fields of `RowDiagnostics`.
        row_values = [fitted, design_batch.observed_target, residuals, standardized, rows.leverage, distances, time]
        row_values += inputs.values()
        leverage_keys = rows.leverage if fit.solution.basis else np.abs(fitted - fit.solution.target_offset)

        def select_largest(keys: Floats) -> TopRows:
            return TopRows.from_keys(_EXTREME_ROW_COUNT, -keys, row_indices, row_values)

        linearity_gram, variance_gram = _compute_test_grams(
            fit, rows, _scale_variables(fit, fitted, inputs), residuals * residuals
        )
        return ResidualSums(
            input_columns=self.input_columns,
            linearity_gram=linearity_gram,
            variance_gram=variance_gram,
            power_sums=compute_power_sums(residuals, design_batch.counts),
            serial_sums=None if self.time_column else SerialSums.from_rows(_build_serial_rows(fit, rows)),
            training_errors=ErrorSums.from_residuals(design_batch, fit.design.formula, rows.residuals),
            min_target=float(design_batch.observed_target.min()),
            random_sample=TopRows.from_random_sample(_SAMPLE_SIZE, row_indices, row_values),
            influential_rows=select_largest(np.fmax(distances, 0)),
            outlier_rows=select_largest(np.abs(residuals)),
            high_leverage_rows=select_largest(leverage_keys),
            robust_fit_sample=_sample_for_robust_fit(fit, rows, residuals),
            leave_one_out_errors=sum_leave_one_out_errors(rows),
        )

    def merge(self, earlier: ResidualSums, later: ResidualSums) -> ResidualSums:
        return earlier.merge(later)


def compute_residual_sums(
    fit: FittedModel, table: Table, order: str | None = None, panel: str | None = None
) -> ResidualSums:
    """Accumulate over the rows that `fit` can use. `order` or `panel` adds a second pass, to sort the residuals."""
    if order is not None:
        validate_order_column(table, order)
    input_columns = _select_input_columns(fit)
    if not fit.result.ar_coefficients:
        return _accumulate_sums(fit, table, input_columns, order, panel)
    sums = _accumulate_sums(*condition_on_earlier_errors(fit, table), input_columns, order, panel)
    return replace(sums, training_errors=sum_prediction_errors(fit, table))


def _accumulate_sums(
    fit: FittedModel, table: Table, input_columns: tuple[str, ...], order: str | None, panel: str | None
) -> ResidualSums:
    aggregation = _ResidualAggregation(fit, input_columns, order)
    sums = table.aggregate(aggregation)
    if panel is not None:
        return replace(sums, panel_sums=compute_panel_sums(fit, table, panel, order))
    if order is not None:
        return replace(sums, serial_sums=_compute_serial_sums(fit, table, aggregation.required_columns, order))
    return sums


def _compute_serial_sums(fit: FittedModel, table: Table, request: ColumnRequest, time_column: str) -> SerialSums | None:
    """Compute serial sums in time order. Each period's value is the sum of its rows over √count."""

    needs_coordinates = fit.has_lagged_target and fit.result.likelihood is not None

    def key_by_time(batch: Batch) -> Floats:
        rows = fit.evaluate_rows_with_target(batch)
        values = [fit.compute_scores(rows.pearson_residuals), rows.design_batch.observed_target]
        if needs_coordinates:
            values.extend(_get_weighted_coordinates(rows))
        return prepend_sort_keys(rows.batch.get_sort_keys(time_column), values)

    def sum_periods(chunk: Floats) -> SerialSums | None:
        totals, counts = sum_ties(chunk)
        values = totals / np.sqrt(counts)
        return SerialSums.from_rows(SerialRows(values[0], values[1], values[2:], values[:0], values[:0]))

    return merge_all(map(sum_periods, sort_by_key(table.map_batches(request, key_by_time))), SerialSums.merge)


def _get_weighted_coordinates(rows: FittedRows) -> Floats:
    if rows.solution.basis is None:
        return np.empty((0, rows.design_batch.row_count))
    weights = rows.design_batch.weights
    return rows.orthonormal_coordinates if weights is None else rows.orthonormal_coordinates * np.sqrt(weights)


def _build_serial_rows(fit: FittedModel, rows: FittedRows) -> SerialRows:
    design_batch = rows.design_batch
    factors = fit.design_spec.fixed_effects.factors if fit.design_spec.fixed_effects else ()
    shape = (len(factors) + len(rows.random_rows), design_batch.row_count)
    level_weights = [
        factor.level_weights[codes] for factor, codes in zip(factors, rows.fixed_effect_codes, strict=True)
    ]
    # A conditional mode absorbs its level's mean, like a fixed effect with this larger weight.
    level_weights += [fit.result.sigma**2 / item.compute_variances().clip(1e-300) for item in rows.random_rows]
    level_codes = [*rows.fixed_effect_codes, *(item.codes for item in rows.random_rows)]
    row_weights = 1.0 if design_batch.weights is None else design_batch.weights
    return SerialRows(
        scores=fit.compute_scores(rows.pearson_residuals),
        target=design_batch.observed_target,
        coordinates=_get_weighted_coordinates(rows),
        level_codes=np.array(level_codes, dtype=np.float64).reshape(shape),
        level_loadings=np.sqrt(row_weights / np.reshape(level_weights, shape)),
    )


def _select_input_columns(fit: FittedModel) -> tuple[str, ...]:
    """Select the nonconstant numeric inputs. Of too many, select those with the largest standardized coefficients."""
    summary = fit.training_summary
    ranges = summary.row_summary.ranges
    max_effects = dict.fromkeys(fit.design.numeric_inputs, 0.0)
    if summary.row_count and len(max_effects) > _MAX_INPUT_COLUMNS:
        effects = np.abs(fit.solution.coef[1:]) * summary.standard_deviations[:-1]
        for (component_index, _), effect in zip(fit.design_spec.column_keys[1:], effects, strict=True):
            for name in get_input_columns(*fit.design.components[component_index].numeric_factors):
                if name in max_effects:
                    max_effects[name] = max(max_effects[name], effect)
    varying_columns = [name for name in max_effects if name not in ranges or ranges[name][0] < ranges[name][1]]
    return tuple(sorted(varying_columns, key=lambda name: -max_effects[name])[:_MAX_INPUT_COLUMNS])


def _sample_for_robust_fit(fit: FittedModel, rows: FittedRows, residuals: Floats) -> TopRows | None:
    if not (fit.result.likelihood and fit.result.factorization and 0 < fit.solution.df_model <= MAX_ROBUST_COLUMNS):
        return None
    design_batch = rows.design_batch
    sample = TopRows.from_random_sample(
        ROBUST_SAMPLE_SIZE, rows.batch.row_indices, [np.arange(len(residuals), dtype=np.float64)]
    )
    indices = sample.values[0].astype(np.intp)
    sqrt_weights = 1.0 if design_batch.weights is None else np.sqrt(design_batch.weights[indices])
    counts = np.ones(len(indices)) if design_batch.counts is None else design_batch.counts[indices]
    return replace(
        sample, values=np.vstack([counts, residuals[indices], rows.orthonormal_coordinates[:, indices] * sqrt_weights])
    )


def _scale_variables(fit: FittedModel, fitted: Floats, inputs: dict[str, Floats]) -> list[Floats]:
    """Scale the fitted values and each input to a magnitude near 1, and center them if there is an intercept."""
    summary = fit.training_summary
    target_range = (-1.0, 1.0)
    if summary.row_count:
        mean = summary.means[-1]
        standard_deviation = summary.standard_deviations[-1]
        target_range = (mean - standard_deviation, mean + standard_deviation)
    input_ranges = [summary.row_summary.ranges.get(name, (-1.0, 1.0)) for name in inputs]
    scaled_variables = []
    for values, (low, high) in zip([fitted, *inputs.values()], [target_range, *input_ranges], strict=True):
        center = low / 2 + high / 2 if fit.design.formula.has_intercept else 0.0
        scale = max(high - center, center - low) or 1.0
        scaled_variables.append((values - center) / scale)
    return scaled_variables


def _compute_test_grams(
    fit: FittedModel, rows: FittedRows, scaled_variables: list[Floats], squared_residuals: Floats
) -> tuple[Floats, Floats]:
    """Compute `linearity_gram` and `variance_gram` of `ResidualSums`, in one product if there are no weights."""
    design_batch = rows.design_batch
    use_jit = design_batch.batch.use_jit
    # A penalized fit has no orthonormal coordinates.
    basis = (
        rows.orthonormal_coordinates
        if fit.solution.basis
        else np.array([np.ones(design_batch.row_count), *scaled_variables])
    )
    powers_start = len(basis) + 2
    columns = np.empty((powers_start + 2 * len(scaled_variables) + 1, design_batch.row_count))
    columns[0] = squared_residuals
    columns[1] = 1.0
    columns[2:powers_start] = basis
    for index, values in enumerate(scaled_variables):
        squares = np.multiply(values, values, out=columns[powers_start + 2 * index])
        np.multiply(squares, values, out=columns[powers_start + 2 * index + 1])
    columns[-1] = fit.compute_scores(rows.pearson_residuals)
    if design_batch.weights is not None:
        columns[-1] /= np.sqrt(design_batch.weights)
    weighted_gram = compute_weighted_gram(columns, design_batch.total_weights, use_jit)
    if design_batch.weights is None:
        count_gram = weighted_gram
    else:
        count_gram = compute_weighted_gram(columns[:powers_start], design_batch.counts, use_jit)
    variance_order = np.roll(np.arange(powers_start), -1)
    return weighted_gram[2:, 2:], count_gram[np.ix_(variance_order, variance_order)]
