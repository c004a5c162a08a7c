"""Quantile regression coefficients as functions of the quantile."""

from dataclasses import replace

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from fitline.errors import FitlineError
from fitline.estimators.base import RegressionProblem
from fitline.estimators.quantile import Quantile
from fitline.fitting.pipeline import fit_problem
from fitline.postestimation.statistics import compute_coefficient_table, get_named_estimates
from fitline.reporting.plots.style import (
    BLUE,
    RED,
    add_footnote,
    create_panel_figure,
)
from fitline.reporting.report_data import ReportData
from fitline.reporting.sentences import format_target

_QUANTILES = (0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9)
_MAX_TERM_COUNT = 4


def plot_quantile_coefficients(report_data: ReportData) -> Figure:
    """Plot the largest standardized slopes across quantiles, with confidence bands and the least squares estimates."""
    fit = report_data.fit
    problem = RegressionProblem(report_data.required_table, fit.design)
    if not fit.design.formula.has_only_ordinary_terms:
        raise FitlineError(
            "Quantile regression does not support fixed or random effects, or instruments. Use ordinary terms."
        )
    least_squares_spec = replace(fit.refit_spec, loss="squared", penalty=None, bounds=None, correlation=None)
    quantile_specs = [replace(least_squares_spec, loss=Quantile(quantile), se=fit.spec.se) for quantile in _QUANTILES]
    tables = [compute_coefficient_table(fit_problem(spec, problem), report_data.level) for spec in quantile_specs]
    least_squares_estimates = get_named_estimates(fit_problem(least_squares_spec, problem))
    median_table = tables[_QUANTILES.index(0.5)]
    ranked_terms = median_table.sort(pl.col("standardized").abs().fill_nan(-1), descending=True)["term"]
    terms = ranked_terms.head(max(1, min(_MAX_TERM_COUNT, len(least_squares_estimates) - 1)))
    figure, panels = create_panel_figure(f"Slopes at each quantile of {format_target(fit)}", "Quantile", list(terms))
    for axes, term in zip(panels, terms, strict=True):
        term_rows = [table.filter(term=term).select("estimate", "ci_low", "ci_high").row(0) for table in tables]
        estimates, lower, upper = np.array(term_rows).T
        axes.fill_between(_QUANTILES, lower, upper, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(_QUANTILES, estimates, "o-", color=BLUE)
        axes.axhline(least_squares_estimates[term], color=RED, linestyle="--")
    add_footnote(
        figure,
        f"Bands are {report_data.level_text} confidence intervals. The dashed line is the least squares estimate.",
    )
    return figure
