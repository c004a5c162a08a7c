"""Sentences that describe a fitted model, shared by the text summary, the notebook display and the HTML report."""

import math
from collections.abc import Iterator

import numpy as np

from fitline.errors import Unavailable, format_count, format_phrase_list
from fitline.estimators.capabilities import MIN_FIRST_STAGE_F
from fitline.estimators.penalties import Ridge
from fitline.formula.operations import format_node
from fitline.postestimation.statistics import Stats, compute_explained_fraction, get_named_estimates
from fitline.prediction.metrics import ErrorSums
from fitline.reporting.mixed_text import describe_variance_fractions
from fitline.reporting.recommendations import recommend_refit
from fitline.results.fitted_model import FittedModel
from fitline.text.numbers import format_approximate, format_number, format_p_value, format_percentage, format_r2

_INSTRUMENT_TEST_LABELS = {
    "cragg_donald": "Cragg-Donald statistic (joint strength of the instruments)",
    "first_stage": "First-stage F for {}",
    "wu_hausman": "Wu-Hausman F (a small p-value indicates endogeneity, so instruments are needed)",
    "sargan": "Sargan's χ² (a small p-value indicates that some instruments are invalid)",
    "hansen_j": "Hansen's J (a small p-value indicates that some instruments are invalid)",
}
_FORMULA_FUNCTION_HELP = {
    "curve(": "curve(x, k) is a spline (a smooth curve) in x with k − 1 columns, constant outside the training range.",
    "held(": "held(x) is x clipped to its training range, which prevents extrapolation.",
    "centered(": "centered(x) is x minus its training mean.",
}
_ARRAY_ARGUMENT_LABELS = {"weights=": "the given weights", "counts=": "the given counts"}
_SEARCH_METHOD_LABELS = {"best": "best-subset", "auto": "automatic"}
_MIN_CRAGG_DONALD = 7  # Stock and Yogo's (2005) value for two endogenous terms and two instruments is 7.03.


_MIN_EQUATION_DIGITS = 4
_MAX_EQUATION_DIGITS = 16
_CONSTANT_TARGET_EQUATION_DIGITS = 10

# Thresholds for comparing the test error with the training error.
_ACCEPTABLE_RMSE_RATIO = 1.15
_PERFECT_R2 = 1 - 1e-9
_MIN_REPORTED_TRAINING_RMSE_FRACTION = 1e-6
_MIN_RELATIVE_BIAS = 0.4
_MIN_BIAS_Z_SCORE = 3
_MAX_OPTIMISM_FOR_TREND_CHANGE = 1.5
_MAX_OPTIMISM_FOR_DISTRIBUTION_SHIFT = 1.25
_HEAVY_TAIL_FACTOR = 1.3


def format_target(fit: FittedModel) -> str:
    """Format the left-hand side of the formula."""
    return format_node(fit.design.formula.target)


def format_title(fit: FittedModel) -> str:
    """Format the first line of the summary."""
    target = format_target(fit)
    if not fit.training_summary.row_count:
        return f"Linear model of {target} with user-specified coefficients"
    if fit.design.is_automatic:
        return f"Linear regression of {target}, automatic mode: fitline selected and preprocessed the columns"
    if fit.design.formula.random_terms:
        return f"Linear mixed model of {target}"
    return f"Linear regression of {target}"


def format_equation(fit: FittedModel, max_terms: int | None = None) -> str:
    """Format the fitted equation, with up to `max_terms` of its nonzero coefficients."""
    estimates = [(name, value) for name, value in get_named_estimates(fit).items() if value and not math.isnan(value)]
    displayed_estimates = estimates[:max_terms]
    digits = _choose_equation_digits(fit)

    right_side = ""
    for name, value in displayed_estimates:
        if right_side:
            right_side += " - " if value < 0 else " + "
        elif value < 0:
            right_side += "-"
        right_side += format_number(abs(value), digits).replace(",", "")
        if name != "Intercept":
            right_side += f"·{name}"
    for offset in fit.design.formula.offsets:
        right_side += f" + {format_node(offset)}"
    for column_names in fit.design.formula.fixed_effects:
        right_side += f" + fixed effect of {':'.join(column_names)}"
    for term in fit.design.formula.random_terms:
        right_side += f" + {term}"
    right_side = right_side.removeprefix(" + ") or "0"

    omitted_count = len(estimates) - len(displayed_estimates)
    if omitted_count:
        right_side += f" + {format_count(omitted_count, 'more term')}"
    return f"{format_target(fit)} = {right_side}"


def _choose_equation_digits(fit: FittedModel) -> int:
    """Choose enough significant digits for the equation to reproduce the predictions when large terms cancel."""
    training_summary = fit.training_summary
    target_sd = training_summary.standard_deviations[-1]
    if not target_sd > 0:
        return _CONSTANT_TARGET_EQUATION_DIGITS
    column_rms = np.hypot(training_summary.means, training_summary.standard_deviations)[:-1]
    largest_term = np.abs(fit.solution.coef * np.r_[1.0, column_rms]).max()
    canceled_digits = math.log10(max(largest_term / target_sd, 1.0))
    return int(np.clip(3 + canceled_digits, _MIN_EQUATION_DIGITS, _MAX_EQUATION_DIGITS))


def describe_sample(fit: FittedModel, stats: Stats) -> str:
    """Describe the numbers of used and dropped rows and their weights, followed by any weak-instrument warnings."""
    dropped_count = f"{stats.n_dropped:,}" if stats.n_dropped else "none"
    text = f"{format_count(stats.n, 'row')} used, {dropped_count} dropped"
    weighting = fit.design.weighting
    if weighting.weight_column:
        text += f"; weighted by {_ARRAY_ARGUMENT_LABELS.get(weighting.weight_column, weighting.weight_column)}"
    if weighting.count_column:
        text += f"; frequency-weighted by {_ARRAY_ARGUMENT_LABELS.get(weighting.count_column, weighting.count_column)}"
    return " ".join([f"{text}.", *describe_weak_instruments(fit)])


def describe_weak_instruments(fit: FittedModel) -> Iterator[str]:
    """Yield a warning for each endogenous term whose first-stage F statistic is small or NaN."""
    for test in fit.instrument_tests:
        if test.test == "cragg_donald" and test.statistic < _MIN_CRAGG_DONALD:
            yield (
                f"The instruments are jointly weak (Cragg-Donald {format_number(test.statistic, 2)}, below "
                f"{_MIN_CRAGG_DONALD}), so they cannot separate the effects of the endogenous terms."
            )
        if test.test == "first_stage" and not test.statistic >= MIN_FIRST_STAGE_F:
            yield (
                f"The instruments for {test.column} are weak (first-stage F {format_number(test.statistic, 2)}, "
                f"below {MIN_FIRST_STAGE_F}), so the estimates and their standard errors are unreliable."
            )


def describe_goodness_of_fit(fit: FittedModel, stats: Stats, prediction_error_text: str = "") -> str:
    """Describe the explained variance and the typical error. `prediction_error_text`, if given, replaces the latter."""
    formula = fit.design.formula
    if math.isnan(stats.r2):
        return f"{format_target(fit)} is constant, so there is no variance to explain."

    percentage = format_percentage(max(stats.r2, 0.0))
    if formula.random_terms:
        r2_text = describe_variance_fractions(fit)
    elif formula.has_intercept:
        r2_text = f"The model explains {percentage} of the variance in {format_target(fit)}."
    else:
        r2_text = f"The model explains {percentage} of the uncentered sum of squares of {format_target(fit)}."

    if prediction_error_text and not fit.is_perfect_fit:
        return f"{r2_text} {prediction_error_text}" if fit.result.likelihood else prediction_error_text
    if not fit.result.likelihood and fit.error_summary:
        # Outliers dominate squared errors, so R² and RMSE would misrepresent a robust fit.
        median_error = format_number(fit.error_summary.median_absolute_error, 3)
        return f"Median absolute error of {formula.target_column}: {median_error}."
    if fit.is_perfect_fit:
        return r2_text
    error_text = _describe_typical_error(fit, stats)
    return f"{r2_text} {error_text}" if error_text else r2_text


def _describe_typical_error(fit: FittedModel, stats: Stats) -> str:
    """Describe the error in the target's original units. The result is empty if it is unknown."""
    formula = fit.design.formula
    error_summary = fit.error_summary
    if error_summary is None:
        # The sufficient statistics give only the weighted RMSE of the transformed target.
        if formula.is_transformed or fit.design.weighting.weight_column:
            return ""
        return f"Training RMSE (root mean squared error): {format_approximate(stats.rmse)}."

    subset = "Held-out" if error_summary.is_held_out else "Training"
    if formula.transform.is_log:
        percentage = format_number(100 * error_summary.median_relative_error, 2)
        return f"{subset} median absolute percentage error of {formula.target_column}: {percentage}%."
    qualifier = f" of {formula.target_column}" if formula.is_transformed else ""
    return f"{subset} RMSE (root mean squared error){qualifier}: {format_approximate(error_summary.rmse)}."


def format_fit_statistics(fit: FittedModel, stats: Stats) -> list[str]:
    """Format R², the residual standard deviation, the F test and the information criteria, as two lines."""
    r2_text = f"R² {format_r2(stats.r2)}"
    if not fit.design.formula.has_intercept:
        r2_text += " (uncentered: there is no intercept)"
    df_text = _format_degrees_of_freedom(stats.df_residual)
    f_test_text = ""
    if not math.isnan(stats.f):
        f_test_text = f"F {format_number(stats.f)}, p {format_p_value(stats.f_p_value)}; "

    if likelihood := fit.result.marginal_likelihood:
        method = "REML" if likelihood.is_restricted else "ML"
        criteria = f"AIC {format_number(stats.aic, 5)}, BIC {format_number(stats.bic, 5)}"
        lines = [f"{f_test_text}{method} log-likelihood {format_number(stats.log_likelihood, 6)}, {criteria}"]
        if fit.design.formula.random_terms:
            return [*lines, "Tests and intervals use Satterthwaite's degrees of freedom."]
        return [f"{r2_text}; residual SD {format_number(stats.sigma)} on {df_text}", *lines]
    if not fit.result.likelihood:
        if fit.error_summary and not math.isnan(fit.error_summary.loss_r2):
            r2_text = (
                f"Pseudo-R² {format_r2(fit.error_summary.loss_r2)} (the fraction of the loss that the terms remove)"
            )
        else:
            r2_text += " over all rows"
        return [
            f"{f_test_text}{r2_text}; {df_text}",
            "Adjusted R², AIC and BIC are omitted, because they apply only to least squares.",
        ]
    return [
        f"{r2_text}, adjusted {format_r2(stats.adj_r2)}; residual SD {format_number(stats.sigma)} on {df_text}",
        f"{f_test_text}AIC {format_number(stats.aic, 5)}, BIC {format_number(stats.bic, 5)}",
    ]


def _format_degrees_of_freedom(df: float) -> str:
    number = format_number(df, 4) if df % 1 else f"{df:,.0f}"
    noun = "degree" if number == "1" else "degrees"
    return f"{number} {noun} of freedom"


def describe_methods(fit: FittedModel) -> Iterator[str]:
    """Yield a sentence for each way in which the fit differs from ordinary least squares."""
    if fit.design.timeline.time_column:
        yield _describe_time_order(fit)
    if fit.covariance and fit.covariance.label:
        yield f"Standard errors are {fit.covariance.label}."
    fixed_effects = fit.design_spec.fixed_effects
    if fixed_effects:
        factors = [
            f"{factor.name} ({format_count(len(factor.row_counts), 'level')})" for factor in fixed_effects.factors
        ]
        yield (
            f"Fixed effects (one intercept per level) for {format_phrase_list(factors)} are absorbed. "
            f"Within R² is {format_r2(compute_explained_fraction(fit))}."
        )
    yield from describe_estimation(fit)
    if fit.result.selection:
        function_help = explain_formula_functions(str(fit.design.formula))
        if function_help:
            yield function_help
    yield from _describe_instrument_tests(fit)
    if isinstance(fit.covariance, Unavailable):
        yield f"There are no standard errors, p-values or confidence intervals, because {fit.covariance.reason}."
    if fit.error_quantiles:
        yield "Prediction intervals use the scale and skewness of the held-out errors at each fitted value."
    elif not math.isnan(fit.result.held_out_sd):
        yield "Prediction intervals are estimated from held-out errors."


def _describe_instrument_tests(fit: FittedModel) -> Iterator[str]:
    statistics = {test.test: test.statistic for test in fit.instrument_tests}
    for test in fit.instrument_tests:
        is_superseded = test.test == "sargan" and "hansen_j" in statistics
        if test.test in _INSTRUMENT_TEST_LABELS and not is_superseded:
            label = _INSTRUMENT_TEST_LABELS[test.test].format(test.column)
            p_value_text = "" if test.test == "cragg_donald" else f", p {format_p_value(test.p_value)}"
            yield f"{label}: {format_number(test.statistic, 3)}{p_value_text}."
        if test.test == "anderson_rubin_high":
            interval = f"{format_number(statistics['anderson_rubin_low'], 3)} to {format_number(test.statistic, 3)}"
            if not math.isfinite(test.statistic):
                interval = "empty" if math.isnan(test.statistic) else "unbounded"
            yield f"Anderson-Rubin 95% interval for {test.column}, which is valid with weak instruments: {interval}."


def _describe_time_order(fit: FittedModel) -> str:
    timeline = fit.design.timeline
    text = f"Rows are ordered by {timeline.time_column}"
    if timeline.entity_column:
        text += f" within each {timeline.entity_column}"
    if timeline.step:
        text += f", in steps of {timeline.step}"
    return f"{text}."


def describe_estimation(fit: FittedModel) -> Iterator[str]:
    """Yield the sentences that state how the terms were selected and how the coefficients were estimated."""
    search = fit.result.selection
    if search:
        method = _SEARCH_METHOD_LABELS.get(search.method, search.method)
        criterion = "cross-validation" if search.criterion == "cv" else search.criterion.upper()
        yield (
            f"{format_count(len(fit.design.formula.terms), 'term')} selected by {method} search using {criterion}. "
            f"In nested cross-validation (the search repeated in {len(search.fold_scores)} outer folds), "
            f"held-out R² is {format_r2(search.scores.r2)} and RMSE is {format_number(search.scores.rmse)}."
        )
    yield from fit.estimator.describe_result(fit.result)


def explain_formula_functions(formula: str) -> str:
    """Explain the functions in `formula` that model search and automatic mode generate."""
    return " ".join(text for function_prefix, text in _FORMULA_FUNCTION_HELP.items() if function_prefix in formula)


def has_comparable_test_error(training_errors: ErrorSums, test_errors: ErrorSums) -> bool:
    """Return whether the test RMSE exceeds the training RMSE by at most a small margin or by sampling error."""
    training_scores = training_errors.compute_scores()
    test_scores = test_errors.compute_scores()
    max_ratio = max(_ACCEPTABLE_RMSE_RATIO, _compute_rmse_sampling_factor(test_scores.n))
    return test_scores.rmse <= max_ratio * training_scores.rmse or test_scores.r2 > _PERFECT_R2


def _compute_rmse_sampling_factor(row_count: int) -> float:
    """Return the factor by which an RMSE over `row_count` rows exceeds its true value at two standard errors."""
    return 1 + 2 / math.sqrt(2 * row_count)


def describe_generalization(fit: FittedModel, training_errors: ErrorSums, test_errors: ErrorSums) -> str:
    """Compare the test error with the training error and, if it is larger, state the probable cause."""
    if has_comparable_test_error(training_errors, test_errors):
        return "The held-out RMSE is comparable to the training RMSE: there is no sign of overfitting."

    training_scores = training_errors.compute_scores()
    test_scores = test_errors.compute_scores()
    if training_scores.rmse > _MIN_REPORTED_TRAINING_RMSE_FRACTION * test_scores.rmse:
        ratio_text = f"{format_number(test_scores.rmse / training_scores.rmse, 2)} times"
    else:
        ratio_text = "far larger than"
    comparison = f"held-out RMSE is {ratio_text} the training RMSE"
    optimism = _estimate_optimism(fit)

    bias_threshold = max(_MIN_RELATIVE_BIAS, _MIN_BIAS_Z_SCORE / math.sqrt(test_scores.n)) * test_scores.rmse
    is_biased = abs(test_errors.bias) > bias_threshold and test_scores.n > 2
    if optimism < _MAX_OPTIMISM_FOR_TREND_CHANGE and is_biased:
        direction = "low" if test_errors.bias > 0 else "high"
        return (
            f"The {comparison}, and the predictions are mostly too {direction}. "
            "This is not overfitting: the trend is nonlinear or shifts outside the training data."
        )

    if optimism < _MAX_OPTIMISM_FOR_DISTRIBUTION_SHIFT:
        max_overfitting_ratio = _compute_rmse_sampling_factor(test_scores.n) * optimism**3
        if test_scores.rmse > max_overfitting_ratio * training_scores.rmse:
            return (
                f"The {comparison}. This is more than overfitting can explain with this number of terms; "
                "the probable cause is outliers or a change over time."
            )

    sentences = [f"The model is overfitted: its {comparison}."]
    # RMSE / MAE increases with the weight of the error distribution's tails.
    heavy_tail_threshold = _HEAVY_TAIL_FACTOR * training_scores.rmse / (training_scores.mae or math.inf)
    if test_scores.rmse / test_scores.mae > heavy_tail_threshold > 0:
        sentences.append("A few rows with very large errors cause much of the difference.")
    is_regularized = bool(fit.result.penalty or fit.result.selection)
    if not is_regularized and recommend_refit(fit, "", penalty=Ridge()):
        sentences.append("Try a penalty, fewer terms or more rows.")
    else:
        sentences.append("Try fewer terms or more rows.")
    return " ".join(sentences)


def _estimate_optimism(fit: FittedModel) -> float:
    """Estimate the ratio of test RMSE to training RMSE for new rows from the training distribution."""
    row_count = fit.training_summary.row_count
    model_df = fit.solution.df_model
    if not math.isnan(fit.result.held_out_sd) and fit.solution.residual_norm:
        return fit.result.held_out_sd * math.sqrt(row_count) / fit.solution.residual_norm
    if row_count > model_df:
        return math.sqrt((row_count + model_df) / (row_count - model_df))
    return math.inf if row_count else 1.0
