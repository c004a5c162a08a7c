"""Optimization plots: the cost history and trajectory of gradient descent, and the regularization path."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fitline.arrays import Floats, Ints
from fitline.covariance.contrast import get_coefficient_directions
from fitline.errors import FitlineError
from fitline.reporting.plots.style import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    PALETTE,
    RED,
    TEXT_COLOR,
    add_footnote,
    add_legend,
    create_figure,
    set_log_scale,
    style_axes,
)
from fitline.reporting.report_data import ReportData
from fitline.results.fitted_model import FittedModel

_LOG_SCALE_COST_RATIO = 100
_FIRST_COEFFICIENT_COLUMN = 4  # in the gradient descent history
_CENTERING_THRESHOLD = 3  # the magnitude of a feature's mean, in standard deviations
_CONTOUR_POINT_COUNT = 200
_RELATIVE_CONTOUR_RADII = (1, 0.8, 0.6, 0.4, 0.25, 0.12)


def plot_cost_history(report_data: ReportData) -> Figure:
    """Plot the cost of gradient descent by epoch, with the cost of the exact solution."""
    trace = report_data.fit.result.descent
    if trace is None:
        raise FitlineError("The cost curve needs gradient descent. Fit with solver=fl.GradientDescent() (--solver gd).")
    epochs, costs = trace.history[:, :2].T
    use_log_scale = costs.max() > _LOG_SCALE_COST_RATIO * costs.min() > 0
    figure, axes = create_figure("Cost by epoch", "Epoch", "Cost (log scale)" if use_log_scale else "Cost")
    cost_line = axes.plot(epochs, costs, color=BLUE, linewidth=2)[0]
    optimum_line = axes.axhline(trace.min_cost, color=RED, linestyle="--")
    axes.locator_params("x", integer=True)
    if use_log_scale:
        set_log_scale(axes, "y")
    add_legend(axes, ["Gradient descent", "Exact solution"], [cost_line, optimum_line], "upper right")
    return figure


def plot_cost_contours(report_data: ReportData) -> Figure:
    """Plot the contours of the cost over two coefficients, with the trajectory of gradient descent."""
    fit = report_data.fit
    trace = fit.result.descent
    indices = _select_coefficient_pair(fit)
    if trace:
        optimum = trace.exact_coef[indices]
        trajectory = trace.history[:, _FIRST_COEFFICIENT_COLUMN + indices]
    else:
        optimum = fit.solution.coef[indices]
        trajectory = np.array([np.zeros(2), optimum])
    labels = [fit.design_spec.column_names[index] for index in indices]
    reparameterization = np.eye(2)
    has_intercept_axis = indices[1] == 0
    if has_intercept_axis:
        feature_mean = fit.training_summary.means[indices[0] - 1]
        standard_deviation = fit.training_summary.standard_deviations[indices[0] - 1]
        # Without centering, a feature far from zero makes the ellipses degenerate to a line.
        if abs(feature_mean) > _CENTERING_THRESHOLD * standard_deviation:
            labels[1] = f"Prediction at the mean of {labels[0]}"
            reparameterization[1, 0] = feature_mean
    optimum = reparameterization @ optimum
    trajectory = trajectory @ reparameterization.T
    figure, axes = create_figure("Contours of the cost", *labels)
    covariance_factor = reparameterization @ get_coefficient_directions(fit.solution)[indices]
    _, upper_factor = np.linalg.qr(covariance_factor.T)
    _draw_ellipses(axes, optimum, upper_factor.T, trajectory)
    artists = {"Minimum cost": axes.plot(*optimum, "*", color=TEXT_COLOR, markersize=11, zorder=4)[0]}
    if trace:
        artists["Gradient descent"] = axes.plot(*trajectory.T, ".-", color=RED, linewidth=1.2, markersize=5)[0]
        artists["Initial point"] = axes.plot(*trajectory[0], "s", color=RED)[0]
    add_legend(axes, list(artists), list(artists.values()), "upper right")
    has_other_coefficients = fit.solution.df_model > 2
    add_footnote(figure, "The other coefficients are optimized at each point." if has_other_coefficients else "")
    return figure


def _select_coefficient_pair(fit: FittedModel) -> Ints:
    """Return the indices of the first two estimated slopes, or of the only slope and the intercept."""
    estimated_indices = np.flatnonzero(fit.solution.is_estimated)
    if fit.solution.basis is None or len(estimated_indices) < 2:
        raise FitlineError("kind='contour' needs a fit with two or more coefficients and no penalty. Use another kind.")
    slope_indices = estimated_indices[estimated_indices > 0]
    return slope_indices[:2] if len(slope_indices) > 1 else estimated_indices[::-1]


def _draw_ellipses(axes: Axes, optimum: Floats, cholesky_factor: Floats, trajectory: Floats) -> None:
    """Draw the contours `optimum + radius * cholesky_factor @ u` over the unit vectors u.

    The outermost contour passes through the farthest point of `trajectory`, shape (step_count, 2).
    """
    whitened_steps = np.linalg.solve(cholesky_factor, (trajectory - optimum).T)
    max_radius = float(np.linalg.norm(whitened_steps, axis=0).max()) or 1.0
    angles = np.linspace(0, 2 * np.pi, _CONTOUR_POINT_COUNT)
    unit_contour = cholesky_factor @ np.array([np.cos(angles), np.sin(angles)])
    for relative_radius in _RELATIVE_CONTOUR_RADII:
        x, y = optimum[:, None] + relative_radius * max_radius * unit_contour
        axes.fill(x, y, facecolor=(BLUE, 0.07), edgecolor=(BLUE, 0.5), linewidth=0.8)


def plot_regularization_path(report_data: ReportData) -> Figure:
    """Plot the cross-validated RMSE and the scaled coefficients against the penalty strength."""
    fit = report_data.fit
    path = fit.result.regularization.path if fit.result.regularization else None
    penalty = fit.result.penalty
    if path is None or penalty is None:
        raise FitlineError("kind='path' needs a tuned penalty. Fit with penalty=fl.Lasso() (--penalty lasso).")
    figure, coefficient_panel = create_figure(
        "Regularization path", "Penalty strength (dashed: selected value)", "Coefficient per SD", height=5.6
    )
    coefficient_panel.set_position((0.165, 0.12, 0.775, 0.5))
    error_panel = figure.add_axes((0.165, 0.69, 0.775, 0.22))
    style_axes(error_panel, "", "Held-out RMSE")
    error_panel.plot(path.strengths, np.sqrt(path.mean_squared_errors), color=BLUE, linewidth=2)
    scaled_slopes = (
        path.slopes * fit.get_training_summary_or_raise("path").standard_deviations[path.column_indices - 1, None]
    )
    names = [fit.design_spec.column_names[index] for index in path.column_indices]
    _draw_coefficient_paths(coefficient_panel, path.strengths, scaled_slopes, names)
    for axes in (error_panel, coefficient_panel):
        set_log_scale(axes, "x")
        axes.axvline(penalty.strength or 0.0, color=GRAY, linestyle="--")
    return figure


def _draw_coefficient_paths(axes: Axes, strengths: Floats, slopes: Floats, names: list[str]) -> None:
    """Draw `slopes`, shape (slope_count, strength_count). Only the largest at strong penalties are labeled."""
    magnitudes = np.abs(slopes[:, : len(strengths) // 2]).sum(axis=1)
    order = np.argsort(-magnitudes).tolist()
    labeled_indices = order[: len(PALETTE)]
    other_indices = order[len(PALETTE) :]
    axes.plot(strengths, slopes[other_indices].T.reshape(len(strengths), -1), color=LIGHT_GRAY)
    lines = [
        axes.plot(strengths, slopes[index], line_style, color=color)[0]
        for index, color, line_style in zip(labeled_indices, PALETTE, cycle(["-", "--"]), strict=False)
    ]
    add_legend(axes, [names[index] for index in labeled_indices], lines, "best")
