"""Gradient descent with heavy-ball momentum (Polyak, 1964).

Objective: minimize the quadratic least-squares cost min_cost + δᵀ·H·δ / 2 over the parameters θ, where
δ = θ − optimum and H is the Hessian. The sufficient statistics determine all three, so monitoring the cost needs no
pass over the rows. A direct sum of squared residuals would lose the difference from the minimum to rounding error near
convergence.

Each epoch:

1. Evaluates the cost and the gradient H·δ, and records them in the history.
2. Stops if the run has diverged, converged or reached the epoch limit.
3. Computes the learning rate from the schedule.
4. Applies velocity ← momentum·velocity + gradient and θ ← θ − learning_rate·velocity, once for each batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fitline.arrays import Floats
from fitline.caching import cached_property

# Takes (theta, velocity, full_gradient, learning_rate), and updates theta and velocity in place.
EpochFunction = Callable[[Floats, Floats, Floats, float], None]
DescentStatus = Literal["converged", "exhausted", "diverged"]

_DIVERGENCE_RATIO = 1e10  # of the suboptimality to the initial cost
_MIN_EIGENVALUE_RATIO = 1e-16
_MIN_REFERENCE_COST_RATIO = 1e-12  # relative to the null cost
_ROUNDING_COST_RATIO = 1e-29  # relative to the suboptimality at θ = 0

_MIN_HISTORY_CAPACITY = 100
_MAX_HISTORY_CAPACITY = 10_000
_MAX_HISTORY_ELEMENTS = 1_000_000


@dataclass(frozen=True)
class QuadraticCost:
    """The least-squares cost as a quadratic function of θ.

    Attributes:
        hessian: Shape (parameter_count, parameter_count).
        optimum: The minimizer, shape (parameter_count,).
        min_cost: The cost at `optimum`.
        null_cost: The cost of the intercept-only model.
    """

    hessian: Floats
    optimum: Floats
    min_cost: float
    null_cost: float

    @cached_property
    def eigenvalue_range(self) -> tuple[float, float]:
        """The smallest and largest eigenvalues of the Hessian. The smallest is bounded below at rounding level."""
        eigenvalues = np.linalg.eigvalsh(self.hessian)
        max_eigenvalue = float(eigenvalues[-1])
        min_eigenvalue = max(float(eigenvalues[0]), _MIN_EIGENVALUE_RATIO * max_eigenvalue)
        return min_eigenvalue, max_eigenvalue

    def is_near_optimal(self, suboptimality: float, relative_tolerance: float) -> bool:
        """Return whether `suboptimality`, a cost minus `min_cost`, is within `relative_tolerance` of `min_cost`.

        An exact fit has a `min_cost` of 0, so a small fraction of `null_cost` is the lower bound of the reference.
        """
        reference_cost = max(self.min_cost, _MIN_REFERENCE_COST_RATIO * self.null_cost)
        rounding_error = _ROUNDING_COST_RATIO * self._suboptimality_at_zero
        return suboptimality <= max(relative_tolerance * reference_cost, rounding_error)

    @cached_property
    def _suboptimality_at_zero(self) -> float:
        return float(self.optimum @ self.hessian @ self.optimum) / 2


@dataclass(frozen=True)
class DescentPlan:
    """The fully resolved settings of a run. The field names are keys in the model file.

    Attributes:
        rate: The initial learning rate.
        schedule: "constant", "inverse", "exponential" or "adaptive".
        decay: The decay per epoch of the "inverse" and "exponential" schedules.
        momentum: The heavy-ball coefficient.
        epochs: The maximum number of epochs.
        tolerance: The gradient norm below which the run has converged, relative to the gradient norm at θ = 0.
        gap: The relative optimality gap at which the run has converged, if `tolerance` is None.
        stable_rate: The largest learning rate at which the iteration is stable.
    """

    rate: float
    schedule: str
    decay: float
    momentum: float
    epochs: int
    tolerance: float | None
    gap: float
    stable_rate: float

    def compute_learning_rate(self, completed_epochs: int, cost_increase_count: int) -> float:
        """Compute the learning rate of the next epoch.

        The "adaptive" schedule halves the rate whenever the cost increases, but never decays faster than 1 / epochs.
        Otherwise gradient noise would stall the run before the optimum (Robbins and Monro, 1951).
        """
        if self.schedule == "inverse":
            return self.rate / (1 + self.decay * completed_epochs)
        if self.schedule == "exponential":
            return self.rate * math.exp(-self.decay * completed_epochs)
        if self.schedule == "adaptive":
            return self.rate * max(0.5**cost_increase_count, 1 / (1 + completed_epochs))
        return self.rate


@dataclass(frozen=True)
class DescentResult:
    """The result of a run.

    Attributes:
        history: The epoch, cost, learning rate, gradient norm and θ of each recorded epoch, shape
            (record_count, 4 + parameter_count). The last row is the final state.
        status: The reason for stopping. "exhausted" means that the run reached the epoch limit.
        suboptimality: The final cost minus the minimum cost.
    """

    history: Floats
    status: DescentStatus
    suboptimality: float


class _HistoryRecorder:
    """A history of bounded size. Whenever it is full, it drops every second record and doubles its stride."""

    def __init__(self, parameter_count: int) -> None:
        capacity = min(_MAX_HISTORY_CAPACITY, _MAX_HISTORY_ELEMENTS // parameter_count)
        self._capacity = max(_MIN_HISTORY_CAPACITY, capacity)
        self._stride = 1
        self._records: list[list[float]] = []

    def record_epoch(
        self, epoch: int, cost: float, learning_rate: float, gradient_norm: float, theta: Floats, is_last: bool
    ) -> None:
        if is_last or epoch % self._stride == 0:
            self._records.append([epoch, cost, learning_rate, gradient_norm, *theta.tolist()])
        if len(self._records) > self._capacity + 1 and not is_last:
            self._records = self._records[::2]
            self._stride *= 2

    def to_array(self) -> Floats:
        return np.array(self._records)


def make_full_batch_epoch(momentum: float) -> EpochFunction:
    """Make an epoch function that takes one step along the gradient of all the rows."""

    def run_epoch(theta: Floats, velocity: Floats, gradient: Floats, learning_rate: float) -> None:
        if momentum:
            velocity *= momentum
            velocity += gradient
            theta -= learning_rate * velocity
        else:
            theta -= learning_rate * gradient

    return run_epoch


def run_gradient_descent(
    cost: QuadraticCost,
    start: Floats,
    plan: DescentPlan,
    run_epoch: EpochFunction,
    report_progress: Callable[[int, float], None],
) -> DescentResult:
    """Run epochs from `start`, shape (parameter_count,), until convergence, divergence or the epoch limit.

    `report_progress` receives the number of completed epochs and the current cost.
    """
    theta = start.copy()
    velocity = np.zeros(len(start))
    history = _HistoryRecorder(len(start))
    reference_gradient_norm = float(np.linalg.norm(cost.hessian @ cost.optimum))
    if reference_gradient_norm == 0:
        reference_gradient_norm = 1.0

    epoch = 0
    learning_rate = math.nan
    initial_cost = math.nan
    previous_suboptimality = math.inf
    cost_increase_count = 0
    with np.errstate(all="ignore"):
        while True:
            displacement = theta - cost.optimum
            gradient = cost.hessian @ displacement
            gradient_norm = math.sqrt(gradient @ gradient)
            suboptimality = float(displacement @ gradient) / 2
            current_cost = cost.min_cost + suboptimality
            if epoch == 0:
                initial_cost = current_cost

            if plan.tolerance is None:
                has_converged = cost.is_near_optimal(suboptimality, plan.gap)
            else:
                has_converged = gradient_norm < plan.tolerance * reference_gradient_norm
            is_last_epoch = epoch == plan.epochs
            has_diverged = not suboptimality <= _DIVERGENCE_RATIO * initial_cost  # True for NaN
            if is_last_epoch and learning_rate > plan.stable_rate:
                # Slow divergence may not reach _DIVERGENCE_RATIO within the epoch limit.
                has_diverged = has_diverged or suboptimality > max(previous_suboptimality, initial_cost)
            status = _get_stop_status(has_diverged, has_converged, is_last_epoch)

            history.record_epoch(epoch, current_cost, learning_rate, gradient_norm, theta, status is not None)
            report_progress(epoch, current_cost)
            if status is not None:
                return DescentResult(history.to_array(), status, suboptimality)

            if suboptimality > previous_suboptimality:
                cost_increase_count += 1
            previous_suboptimality = suboptimality
            learning_rate = plan.compute_learning_rate(epoch, cost_increase_count)
            run_epoch(theta, velocity, gradient, learning_rate)
            epoch += 1


def _get_stop_status(has_diverged: bool, has_converged: bool, is_last_epoch: bool) -> DescentStatus | None:
    """Return the reason for stopping, or None if the run continues."""
    if has_diverged:
        return "diverged"
    if has_converged:
        return "converged"
    if is_last_epoch:
        return "exhausted"
    return None
