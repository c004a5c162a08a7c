"""Least squares by gradient descent, for observing the iteration. The direct solver is faster and more accurate.

This module chooses the hyperparameters that the user did not set, runs the descent, and converts the result to the
units of the data.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from fitline import progress
from fitline.arrays import Floats, Mask
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.table import Table
from fitline.design.accumulation import DesignStatistics, validate_target_magnitude
from fitline.design.complete_cases import select_complete_cases
from fitline.design.design import Design
from fitline.design.design_spec import DesignSpec
from fitline.design.shifted_powers import build_raw_power_transform
from fitline.errors import DivergenceError, FitlineError, Note, Unavailable, format_count, suggest_name, validate_choice
from fitline.estimators.base import Estimator, EstimatorResult, RegressionProblem
from fitline.estimators.capabilities import Convergence, DescentRun
from fitline.estimators.descent_coordinates import Coordinates, build_coordinates, build_shards
from fitline.estimators.least_squares import build_least_squares_result, solve_least_squares
from fitline.estimators.penalties import validate_nonnegative
from fitline.linalg.solution import Solution
from fitline.optimize.gradient_descent import (
    DescentPlan,
    DescentResult,
    EpochFunction,
    make_full_batch_epoch,
    run_gradient_descent,
)
from fitline.text.numbers import format_number
from fitline.validation import validate_integer, validate_number

_NOT_AT_MINIMUM = Unavailable("gradient descent did not reach the minimum")
_COORDINATE_DESCRIPTIONS = {
    "raw": "raw columns (not standardized)",
    "standardized": "standardized columns",
    "decorrelated": "standardized and decorrelated columns",
}
_DEFAULT_DECAYS = {"inverse": 0.1, "exponential": 0.01}
_FIRST_COEF_COLUMN = 4  # in a history; the epoch, cost, learning rate and gradient norm precede it
_PROGRESS_INTERVAL_SECONDS = 0.05

# Optimality gaps, relative to the minimum cost. Within the inference gap, the optimization error of the estimates is
# well below their standard errors.
_FULL_BATCH_GAP = 1e-14
_NEGLIGIBLE_GAP = 1e-10
_MAX_INFERENCE_GAP = 1e-4
_INFERENCE_GAP_FACTOR = 0.1  # times parameter_count / row_count

# Above these condition numbers, a run without a `learning_rate` decorrelates the columns.
_MAX_FULL_BATCH_CONDITION = 1e5
_MAX_MINI_BATCH_CONDITION = 10.0
_ISOTROPIC_CONDITION = 1.5  # below it, the curvature is nearly the same in every direction

_MAX_FULL_BATCH_EPOCHS = 100_000
_MINI_BATCH_EPOCH_RANGE = (100, 5000)
_MINI_BATCH_ELEMENT_BUDGET = 2e9  # epoch_count × row_count × parameter_count
_MAX_EPOCH_CONTRACTION = 8  # a limit on learning rate × smallest eigenvalue × steps per epoch


@dataclass(frozen=True)
class GradientDescent:
    """Fit by gradient descent, and record a `history`. Pass it as `solver=`. A value of None is chosen automatically.

    Args:
        learning_rate: The multiplier of the gradient in each step. By itself it implies a constant rate, no momentum.
        schedule: After t epochs the rate is unchanged ("constant"), divided by 1 + decay·t ("inverse"), or multiplied
            by exp(−decay·t) ("exponential").
        decay: The decay rate of `schedule`.
        batch_size: The number of rows per step. None means all rows, and 1 is stochastic gradient descent.
        momentum: The fraction of the previous step that is added to the next, at least 0 and less than 1.
        epochs: The maximum number of passes over the rows.
        tolerance: Stop when the gradient norm is this fraction of its value at zero. 0 runs all epochs.
        start: The initial coefficients: "zeros", "random", or a mapping from names to values.
        standardize: Whether to descend on columns with mean 0 and standard deviation 1, and convert the result back.
        seed: The random seed of a random start and of the shuffling of rows.

    Raises:
        FitlineError: A value is outside its range.

    Example:
        >>> fl.fit(houses, "price ~ area", solver=fl.GradientDescent(0.1, epochs=5, tolerance=0)).history.height
        6
    """

    learning_rate: float | None = None
    schedule: Literal["constant", "inverse", "exponential"] | None = None
    decay: float | None = None
    batch_size: int | None = None
    momentum: float | None = None
    epochs: int | None = None
    tolerance: float | None = None
    start: Literal["zeros", "random"] | Mapping[str, float] = "zeros"
    standardize: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        if self.learning_rate is not None:
            validate_number("learning_rate", self.learning_rate, lambda rate: rate > 0, "positive")
        if self.momentum is not None:
            validate_number("momentum", self.momentum, lambda value: 0 <= value < 1, "at least 0 and less than 1")
        if self.batch_size is not None:
            validate_integer("batch_size", self.batch_size, 1)
        if self.epochs is not None:
            validate_integer("epochs", self.epochs, 1)
        validate_integer("seed", self.seed, 0)
        validate_nonnegative("tolerance", self.tolerance)
        self._validate_schedule()
        self._validate_start()

    def _validate_schedule(self) -> None:
        validate_nonnegative("decay", self.decay)
        if self.schedule is not None:
            validate_choice("schedule", self.schedule, ("constant", "inverse", "exponential"))
        if self.decay and self.schedule in (None, "constant"):
            raise FitlineError(f"`decay` requires `schedule` to be 'inverse' or 'exponential'; got {self.schedule!r}.")

    def _validate_start(self) -> None:
        if not isinstance(self.start, Mapping):
            validate_choice("start", self.start, ("zeros", "random"))
            return
        for name, value in self.start.items():
            if not (isinstance(value, float) and math.isnan(value)):  # `Model.coef` has NaN for an aliased column
                validate_number(f"start[{name}]", value, lambda _: True, "a number")


@dataclass(frozen=True)
class DescentEstimator(Estimator):
    """Minimizes Σ w·e² / 2Σw by gradient descent with heavy-ball momentum (Polyak, 1964).

    The result has the standard errors of the exact fit only if the descent ends close enough to the minimum.
    """

    options: GradientDescent

    @property
    def label(self) -> str:
        return "gradient descent"

    def describe_result(self, result: EstimatorResult) -> Iterator[str]:
        run = result.descent
        if run is None or result.convergence is None:
            return
        method = _describe_method(run, self.options.batch_size)
        termination = _describe_termination(run, result.convergence.has_converged)
        yield f"{method} {termination} {_describe_cost(run)}"

    def get_notes(self, result: EstimatorResult) -> Iterator[Note]:
        run = result.descent
        if run is None or result.convergence is None:
            return
        if not result.convergence.has_converged and run.plan.tolerance != 0:
            yield Note(
                f"Gradient descent did not converge in {format_count(run.history[-1, 0], 'epoch')}, "
                "so the estimates are not the least-squares solution. "
                "Increase `epochs`, or omit `learning_rate` to have it chosen automatically.",
                is_warning=True,
            )

    def fit(self, problem: RegressionProblem) -> EstimatorResult:
        options = self.options
        pass_result, design_statistics, exact_solution = solve_least_squares(problem)
        design_spec = design_statistics.design_spec
        statistics = design_statistics.statistics
        exact_result = build_least_squares_result(design_statistics, exact_solution, pass_result.row_summary)
        if not exact_solution.is_estimated.any():
            return exact_result
        validate_target_magnitude(statistics, "Gradient descent")

        rng = np.random.default_rng(options.seed)
        coordinates = _choose_coordinates(design_statistics, exact_solution, options)
        cost = coordinates.cost
        start = _build_starting_point(options, coordinates, design_spec, exact_solution.is_estimated, rng)
        inference_gap = min(_MAX_INFERENCE_GAP, _INFERENCE_GAP_FACTOR * len(start) / statistics.row_count)
        if options.batch_size:
            plan, run_epoch = _plan_mini_batches(
                problem.table, design_statistics, coordinates, options, inference_gap, rng
            )
        else:
            plan, run_epoch = _plan_full_batch(coordinates, options)
        run = run_gradient_descent(cost, start, plan, run_epoch, _create_progress_reporter())
        history = _convert_history_to_data_units(run, coordinates)
        if run.status == "diverged":
            history_frame = build_history_frame(history, design_spec, exact_solution.is_estimated)
            raise _build_divergence_error(plan, options, history_frame)

        has_negligible_gap = plan.tolerance is None and cost.is_near_optimal(run.suboptimality, _NEGLIGIBLE_GAP)
        has_converged = run.status == "converged" or has_negligible_gap
        has_finished = has_converged or plan.tolerance == 0
        is_inference_valid = has_finished and cost.is_near_optimal(run.suboptimality, inference_gap)
        return replace(
            exact_result,
            solution=_build_final_solution(exact_solution, coordinates, run, history, statistics.total_weight),
            descent=DescentRun(plan, coordinates.kind, run.suboptimality, history, exact_solution.coef, cost.min_cost),
            convergence=Convergence(has_converged),
            update_state=None,
            estimating_equations=exact_result.estimating_equations if is_inference_valid else _NOT_AT_MINIMUM,
        )


def _describe_method(run: DescentRun, batch_size: int | None) -> str:
    plan = run.plan
    variant = {None: "Full-batch", 1: "Stochastic"}.get(batch_size, f"Mini-batch ({batch_size} rows)")
    text = f"{variant} gradient descent on {_COORDINATE_DESCRIPTIONS[run.coordinates]}"
    text += f", learning rate {format_number(plan.rate, 3)}"
    if plan.schedule == "adaptive":
        text += ", halved whenever the cost increased"
    elif plan.schedule != "constant":
        text += f", {plan.schedule} decay {plan.decay:g}"
    if plan.momentum:
        text += f", momentum {format_number(plan.momentum, 3)}"
    return f"{text}."


def _describe_termination(run: DescentRun, has_converged: bool) -> str:
    epochs = format_count(run.history[-1, 0], "epoch")
    if not has_converged:
        return f"It stopped at its limit of {epochs}."
    reason = "the gradient norm fell below the tolerance" if run.plan.tolerance else "it reached the minimum cost"
    return f"It converged after {epochs}: {reason}."


def _describe_cost(run: DescentRun) -> str:
    cost = run.history[-1, 1]
    if format_number(cost, 9) == format_number(run.min_cost, 9):
        return f"The cost is {format_number(cost, 6)}, the same as the exact fit's."
    gap = format_number(max(run.suboptimality, 0.0), 2)
    return (
        f"The cost is {format_number(cost, 6)}, which is {gap} above the minimum of {format_number(run.min_cost, 6)}."
    )


def _convert_history_to_data_units(run: DescentResult, coordinates: Coordinates) -> Floats:
    """Replace θ by the coefficients of the design matrix. The result has shape (record_count, 4 + column_count)."""
    with np.errstate(all="ignore"):
        coef_history = run.history[:, _FIRST_COEF_COLUMN:] @ coordinates.feature_map.uncentered_matrix.T
    return np.hstack([run.history[:, :_FIRST_COEF_COLUMN], coef_history])


def _choose_coordinates(
    design_statistics: DesignStatistics, exact_solution: Solution, options: GradientDescent
) -> Coordinates:
    coordinates = build_coordinates(design_statistics, exact_solution, options.standardize)
    can_decorrelate = options.standardize and options.learning_rate is None
    max_condition = _MAX_MINI_BATCH_CONDITION if options.batch_size else _MAX_FULL_BATCH_CONDITION
    if can_decorrelate and coordinates.condition_number > max_condition:
        return coordinates.decorrelate()
    return coordinates


def _build_starting_point(
    options: GradientDescent,
    coordinates: Coordinates,
    design_spec: DesignSpec,
    is_estimated: Mask,
    rng: np.random.Generator,
) -> Floats:
    """Build the initial θ, shape (parameter_count,)."""
    cost = coordinates.cost
    if not isinstance(options.start, Mapping):
        if options.start == "zeros":
            return np.zeros(len(cost.optimum))
        target_variance = 2 * cost.null_cost or 1.0
        scales: Floats = np.sqrt(target_variance / cost.hessian.diagonal())
        return rng.standard_normal(len(scales)) * scales
    names = design_spec.column_names
    for name in options.start:
        if name not in names:
            raise FitlineError(f"`start` names the unknown coefficient `{name}`. {suggest_name(str(name), names)}")
    coef = np.nan_to_num([float(options.start.get(name, 0.0)) for name in names])
    theta = np.linalg.solve(coordinates.feature_map.uncentered_matrix[is_estimated], coef[is_estimated])
    return theta.astype(np.float64, copy=False)


def _plan_full_batch(coordinates: Coordinates, options: GradientDescent) -> tuple[DescentPlan, EpochFunction]:
    """Default to the rate 1 / largest eigenvalue, and the momentum that critically damps the flattest direction.

    For an isotropic cost that rate would converge in one step and leave no history to inspect, so it is halved.
    """
    _, max_eigenvalue = coordinates.cost.eigenvalue_range
    is_isotropic = coordinates.condition_number < _ISOTROPIC_CONDITION
    if options.momentum is not None:
        momentum = options.momentum
    elif options.learning_rate or is_isotropic:
        momentum = 0.0
    else:
        momentum = (1 - coordinates.condition_number**-0.5) ** 2
    plan = _build_plan(
        options,
        default_rate=(0.5 if is_isotropic else 1.0) / max_eigenvalue,
        default_schedule="constant",
        default_epochs=_MAX_FULL_BATCH_EPOCHS,
        momentum=momentum,
        optimality_gap=_FULL_BATCH_GAP,
        curvature=max_eigenvalue,
    )
    return plan, make_full_batch_epoch(momentum)


@dataclass(frozen=True)
class _CompleteCaseCount(Aggregation[int]):
    """Count the complete cases of `design`, without frequency weights."""

    design: Design

    @property
    def required_columns(self) -> ColumnRequest:
        return self.design.build_column_request()

    def compute_batch(self, batch: Batch) -> int:
        complete_batch, _ = select_complete_cases(self.design, self.design.prepare_batch(batch))
        return complete_batch.row_count

    def merge(self, earlier: int, later: int) -> int:
        return earlier + later


def _plan_mini_batches(
    table: Table,
    design_statistics: DesignStatistics,
    coordinates: Coordinates,
    options: GradientDescent,
    optimality_gap: float,
    rng: np.random.Generator,
) -> tuple[DescentPlan, EpochFunction]:
    """Shard the rows, and derive the default learning rate from the curvature of a mini-batch.

    That curvature is interpolated between the largest eigenvalue for all rows and the largest squared norm of one row.
    """
    from fitline.optimize.stochastic_descent import make_stochastic_epoch

    design_spec = design_statistics.design_spec
    statistics = design_statistics.statistics
    if design_spec.design.weighting.count_column:
        row_count = table.aggregate(_CompleteCaseCount(design_spec.design))
    else:
        row_count = int(statistics.row_count)
    shards = build_shards(table, design_spec, coordinates.feature_map, row_count, statistics.total_weight)

    momentum = options.momentum or 0.0
    batch_size = min(int(options.batch_size or 1), row_count)
    min_eigenvalue, max_eigenvalue = coordinates.cost.eigenvalue_range
    excess_curvature = max(0.0, shards.max_squared_norm - max_eigenvalue)
    curvature = max_eigenvalue + excess_curvature * (row_count - batch_size) / (batch_size * max(1, row_count - 1))
    max_useful_rate = _MAX_EPOCH_CONTRACTION * batch_size / (row_count * min_eigenvalue)
    elements_per_epoch = row_count * len(coordinates.cost.optimum)
    plan = _build_plan(
        options,
        default_rate=(1 - momentum) * min(1 / curvature, max_useful_rate),
        default_schedule="adaptive",
        default_epochs=int(np.clip(_MINI_BATCH_ELEMENT_BUDGET / elements_per_epoch, *_MINI_BATCH_EPOCH_RANGE)),
        momentum=momentum,
        optimality_gap=optimality_gap,
        curvature=curvature,
    )
    is_adaptive = plan.schedule == "adaptive"
    return plan, make_stochastic_epoch(shards.loaders, batch_size, momentum, rng, weight_rows_equally=is_adaptive)


def _build_plan(
    options: GradientDescent,
    *,
    default_rate: float,
    default_schedule: str,
    default_epochs: int,
    momentum: float,
    optimality_gap: float,
    curvature: float,
) -> DescentPlan:
    """Complete `options` with the defaults. `curvature` is that of one step's cost, and sets the stability limit."""
    schedule = options.schedule or ("constant" if options.learning_rate else default_schedule)
    decay = _DEFAULT_DECAYS.get(schedule, 0.0) if options.decay is None else options.decay
    rate = options.learning_rate or default_rate
    max_epochs = int(options.epochs or default_epochs)
    stable_rate = 2 * (1 + momentum) / curvature
    return DescentPlan(rate, schedule, decay, momentum, max_epochs, options.tolerance, optimality_gap, stable_rate)


def _create_progress_reporter() -> Callable[[int, float], None]:
    """Create a rate-limited callback that reports the epoch and the cost."""
    last_report_time = -math.inf

    def report_epoch(epoch: int, cost: float) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time > _PROGRESS_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            progress.report_progress(f"Epoch {epoch:,}, cost {cost:.6g}")

    return report_epoch


def _build_final_solution(
    exact_solution: Solution, coordinates: Coordinates, run: DescentResult, history: Floats, total_weight: float
) -> Solution:
    """Express the last iterate as the exact solution plus its error, which stays accurate if it is ill-conditioned."""
    feature_map = coordinates.feature_map
    coef_error = feature_map.components[0] @ (run.history[-1, _FIRST_COEF_COLUMN:] - coordinates.cost.optimum)
    coef_error[0] += (exact_solution.linear_predictor.origin - feature_map.origin) @ coef_error
    excess_residual_norm = math.sqrt(2 * total_weight * max(run.suboptimality, 0.0))
    return replace(
        exact_solution,
        linear_predictor=exact_solution.linear_predictor.add_matrix(coef_error[:, None]),
        coef=history[-1, _FIRST_COEF_COLUMN:].copy(),
        residual_norm=math.hypot(exact_solution.residual_norm, excess_residual_norm),
    )


def _build_divergence_error(plan: DescentPlan, options: GradientDescent, history: pl.DataFrame) -> DivergenceError:
    message = (
        f"Gradient descent diverged by epoch {history['epoch'][-1]:,}: each step overshoots, so the cost grows. "
        f"`learning_rate` is {plan.rate:g}, and the largest stable rate here is {plan.stable_rate:.4g}. "
        f"Try {plan.stable_rate / 2:.2g}, or omit it to have it chosen automatically."
    )
    if not options.standardize:
        message += " Standardizing the columns usually allows a larger rate."
    return DivergenceError(message, plan.stable_rate, history)


def build_history_frame(history: Floats, design_spec: DesignSpec, is_estimated: Mask) -> pl.DataFrame:
    """Tabulate `history`, shape (record_count, 4 + column_count), with the coefficients as `Model.coef` has them."""
    columns = {
        "epoch": history[:, 0].astype(np.int64),
        "cost": history[:, 1],
        "learning_rate": history[:, 2],
        "gradient_norm": history[:, 3],
    }
    coef_history = history[:, _FIRST_COEF_COLUMN:]
    raw_power_transform = build_raw_power_transform(design_spec)
    if raw_power_transform is not None:
        coef_history = coef_history @ raw_power_transform.T
    coef_history = np.where(is_estimated, coef_history, np.nan)
    first_index = 0 if design_spec.design.formula.has_intercept else 1
    for index, name in enumerate(design_spec.column_names[first_index:], first_index):
        columns[f"coef[{name}]"] = coef_history[:, index]
    return pl.DataFrame(columns)
