"""The plotted values, against statsmodels and the model's own tables."""

import html

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from oracles import assert_close
from scipy import stats
from statsmodels.tsa.stattools import acf
from synthetic_datasets import generate_factorial_data, generate_shop_panel, simulate_ar1

import fitline as fl
from fitline.reporting.plots import PLOT_FUNCTIONS, render_image

IGNORE_WARNINGS = pytest.mark.filterwarnings("ignore::fitline.FitlineWarning")
MARKUP_NAME = r"_cost $ per $\frac <b>"
FORMULA = "y ~ a + b"


@pytest.fixture
def model(frame):
    return fl.fit(frame, FORMULA)


@pytest.fixture
def reference(frame):
    """The statsmodels equivalent of `model`."""
    return smf.ols(FORMULA, frame.to_pandas()).fit()


@pytest.fixture
def scaled_residuals(reference):
    return reference.resid.to_numpy() / np.sqrt(reference.scale)


def get_scatter_points(axes):
    """Return the points that are drawn with circular markers, shape (point_count, 2)."""
    (line,) = [line for line in axes.lines if line.get_marker() == "o"]
    return line.get_xydata()


def get_band_limits(band, x):
    """Return the lower and upper limits of a `fill_between` polygon at each value of `x`, shape (len(x), 2)."""
    vertex_x, vertex_y = band.get_paths()[0].vertices.T
    return [(vertex_y[vertex_x == value].min(), vertex_y[vertex_x == value].max()) for value in x]


def get_forest_plot_values(axes):
    """Return each row's estimate, lower limit and upper limit, shape (row_count, 3)."""
    estimates = get_scatter_points(axes)[:, 0]
    limits = [segment[:, 0] for segment in axes.collections[0].get_segments()]
    return np.c_[estimates, limits]


def get_y_tick_labels(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


@pytest.mark.parametrize("kind", PLOT_FUNCTIONS)
def test_plot_renders_column_names_literally(frame, kind):
    data = frame.select(pl.col("a").alias(MARKUP_NAME), pl.col("y").alias("$y$"))
    options = {"penalty": fl.Lasso()} if kind == "path" else {"solver": fl.GradientDescent()}
    formula = f"`$y$` ~ `{MARKUP_NAME}`"
    if kind == "random_effects":
        data = data.with_columns(g=pl.format("${}$", pl.int_range(pl.len()) % 5))
        formula += " + (1 | g)"
        options = {}
    if kind == "event_study":
        periods = pl.Enum([f"${index}$" for index in range(5)])
        data = data.with_columns(g=pl.format("${}$", pl.int_range(pl.len()) % 5).cast(periods))
        formula += f' + C(g, ref="$2$"):`{MARKUP_NAME}`'
        options = {}
    figure = fl.fit(data, formula, **options).plot(data, kind)
    assert render_image(figure, "png").startswith(b"\x89PNG")
    if kind in ("fit", "coefficients", "effects", "contour", "path"):
        assert html.escape(MARKUP_NAME) in render_image(figure, "svg").decode()


def test_fit_plot_draws_rows_predictions_and_intervals(frame):
    model = fl.fit(frame, "log(y) ~ poly(a, 2)")
    axes = model.plot(frame).axes[0]
    points, line = axes.lines
    confidence_band, prediction_band = axes.collections
    x = line.get_xdata()
    intervals = model.intervals({"a": x})
    assert_close(points.get_xydata(), frame.select("a", "y"))
    assert_close(line.get_ydata(), model.predict(x))
    assert_close(get_band_limits(confidence_band, x), intervals.select("ci_low", "ci_high"))
    assert_close(get_band_limits(prediction_band, x), intervals.select("pi_low", "pi_high"))


def test_multiple_regression_fit_plot_draws_actual_against_predicted(frame, model, reference):
    axes = model.plot(frame, "fit").axes[0]
    assert_close(get_scatter_points(axes), np.c_[reference.fittedvalues, frame["y"]])


def test_residual_plot_matches_statsmodels(frame, model, reference):
    axes = model.plot(frame, "residuals").axes[0]
    assert_close(get_scatter_points(axes), np.c_[reference.fittedvalues, reference.resid], atol=1e-10)


def test_scale_location_plot_matches_statsmodels(frame, model, reference, scaled_residuals):
    axes = model.plot(frame, "scale").axes[0]
    expected = np.c_[reference.fittedvalues, np.sqrt(np.abs(scaled_residuals))]
    assert_close(get_scatter_points(axes), expected, atol=1e-10)


def test_order_plot_draws_residuals_by_row_number(frame, model, scaled_residuals):
    axes = model.plot(frame, "order").axes[0]
    assert_close(get_scatter_points(axes), np.c_[np.arange(1, 301), scaled_residuals], atol=1e-10)


def test_qq_plot_draws_sorted_residuals_against_normal_quantiles(frame, model, scaled_residuals):
    axes = model.plot(frame, "qq").axes[0]
    normal_quantiles = stats.norm.ppf((np.arange(300) + 0.5) / 300)
    assert_close(get_scatter_points(axes), np.c_[normal_quantiles, np.sort(scaled_residuals)], atol=1e-10)


def test_influence_plot_matches_statsmodels(frame, model, reference):
    axes = model.plot(frame, "influence").axes[0]
    influence = reference.get_influence()
    expected_points = np.c_[influence.hat_matrix_diag, influence.resid_studentized_internal]
    assert_close(get_scatter_points(axes), expected_points, atol=1e-10)
    most_influential_indices = np.argsort(-np.asarray(influence.cooks_distance[0]))[:3]
    assert [text.get_text() for text in axes.texts] == [f"row {index + 1}" for index in most_influential_indices]


def test_autocorrelation_plot_matches_statsmodels(frame, model, reference):
    axes = model.plot(frame, "autocorrelation").axes[0]
    assert_close(axes.containers[0].datavalues, acf(reference.resid, nlags=36)[1:], atol=1e-10)


def test_coefficient_plot_draws_standardized_intervals(frame, model, reference):
    axes = model.plot(frame, "coefficients").axes[0]
    slopes = np.c_[reference.params, reference.conf_int()][1:]
    scale_factors = frame.select("a", "b").std().to_numpy().T / frame["y"].std()
    assert get_y_tick_labels(axes) == ["a", "b"]
    assert_close(get_forest_plot_values(axes), slopes * scale_factors)


def test_effect_plot_scales_slopes_by_labeled_steps(frame, model, reference):
    axes = model.plot(frame, "effects").axes[0]
    slopes = np.c_[reference.params, reference.conf_int()][1:]
    assert get_y_tick_labels(axes) == ["a: +2", "b: +5"]
    assert_close(get_forest_plot_values(axes), slopes * [[2], [5]])


def test_importance_plot_draws_percentages(frame, model):
    axes = model.plot(frame, "importance").axes[0]
    expected = model.importance()
    assert get_y_tick_labels(axes) == expected["column"].to_list()
    assert_close(axes.containers[0].datavalues, 100 * expected["r2"])


def test_quantile_plot_draws_quantile_regression_slopes(frame):
    model = fl.fit(frame, "y ~ a")
    slope_line, least_squares_line = model.plot(frame, "quantiles").axes[0].lines
    quantiles = slope_line.get_xdata()
    expected = [fl.fit(frame, "y ~ a", loss=fl.Quantile(quantile)).coef["a"] for quantile in quantiles]
    assert_close(slope_line.get_ydata(), expected)
    assert_close(least_squares_line.get_ydata(), [model.coef["a"]] * 2)


def test_cost_plot_draws_history_and_minimum(frame, reference):
    model = fl.fit(frame, FORMULA, solver=fl.GradientDescent())
    cost_line, minimum_line = model.plot(frame, "cost").axes[0].lines
    assert_close(cost_line.get_xydata(), model.history.select("epoch", "cost"))
    assert_close(minimum_line.get_ydata(), [reference.ssr / (2 * frame.height)] * 2)


def test_contour_plot_draws_minimum_and_trajectory(frame, reference):
    model = fl.fit(frame, FORMULA, solver=fl.GradientDescent())
    minimum, trajectory, _ = model.plot(frame, "contour").axes[0].lines
    assert_close(minimum.get_xydata(), [reference.params[["a", "b"]]])
    assert_close(trajectory.get_xydata(), model.history.select("coef[a]", "coef[b]"))


def test_path_plot_draws_soft_thresholded_slope(frame):
    model = fl.fit(frame, "y ~ a", penalty=fl.Lasso())
    path_line, selected_strength_line = model.plot(frame, "path").axes[0].lines
    strengths, actual = path_line.get_xydata().T
    unpenalized_slope = fl.fit(frame, "y ~ a").coef["a"] * frame["a"].std(ddof=0)
    assert_close(actual, np.maximum(unpenalized_slope - strengths, 0), atol=1e-7)
    assert_close(selected_strength_line.get_xdata(), [model.penalty.strength] * 2)


@IGNORE_WARNINGS
def test_series_plot_draws_history_fitted_values_and_forecast(rng):
    data = {"t": np.arange(70), "y": simulate_ar1(rng, 70, 0.7)}
    model = fl.fit(data, "y ~ t", order="t")
    actual_line, fitted_line, forecast_line = model.plot(data, "series").axes[0].lines
    assert_close(actual_line.get_xydata(), np.c_[data["t"], data["y"]])
    assert_close(fitted_line.get_ydata(), model.predict(data))
    assert_close(forecast_line.get_xydata(), model.forecast(data, 10).select("t", "prediction"))


@IGNORE_WARNINGS
@pytest.mark.parametrize("by", [None, "b"])
@pytest.mark.parametrize(("kind", "column"), [("curve", "x"), ("means", "a")])
def test_plot_draws_marginal_means(kind, column, by):
    data = generate_factorial_data()
    model = fl.fit(data, "y ~ (x + a) * b")
    lines = model.plot(data, kind, column=column, by=by).axes[0].get_lines()
    # Without `by`, the means plot is a forest plot, which has the means on its x axis.
    is_horizontal = kind == "means" and by is None
    plotted_values = np.concatenate([line.get_xdata() if is_horizontal else line.get_ydata() for line in lines])
    for expected in model.means(data, column, by=by)["mean"]:
        assert np.abs(plotted_values - expected).min() < 0.01


@IGNORE_WARNINGS
def test_rolling_plot_draws_each_coefficient_of_each_entity(rng):
    table = fl.rolling(generate_shop_panel(rng), "y ~ x", 10, order="month", panel="shop", keys=True)
    panels = fl.plot_rolling(table).axes
    for axes, column_name in zip(panels, ["coef[Intercept]", "coef[x]"], strict=True):
        shops = [text.get_text() for text in panels[0].get_legend().get_texts()]
        assert sorted(shops) == ["a", "b", "c"]
        for line, shop in zip(axes.lines, shops, strict=True):
            assert_close(line.get_ydata(), table.filter(shop=shop)[column_name])


def test_large_data_is_sampled_with_extremes_and_footnote(rng):
    x, y = rng.standard_normal((2, 100_000))
    y[77] = 50
    figure = fl.fit(x, y).plot(x, y=y)
    plotted_values = figure.axes[0].lines[0].get_ydata()
    assert len(plotted_values) < 5000
    assert plotted_values.max() == 50
    assert f"{len(plotted_values):,} of 100,000 rows" in figure.texts[-1].get_text()


@pytest.mark.parametrize(
    ("kind", "expected_message"),
    [
        ("cost", "needs gradient descent"),
        ("path", "needs a tuned penalty"),
        ("fit", "stores no rows"),
        ("pie", "Choose from"),
    ],
)
def test_unavailable_plot_raises_with_requirement(frame, kind, expected_message):
    model = fl.fit(frame, "y ~ a")
    with pytest.raises(fl.FitlineError, match=expected_message):
        model.plot(kind=kind)
