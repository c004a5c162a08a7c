"""Ramsey's (1969) RESET, and the same test on each column, which detects nonlinearity that the fitted values mask."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from fitline.arrays import Floats, divide_or_nan
from fitline.diagnostics.finding import VERDICTS_BY_SEVERITY, Finding, Thresholds, create_skipped_finding, partial_out
from fitline.diagnostics.residual_pass import ResidualSums
from fitline.distributions import compute_chi2_p_value, compute_f_p_value
from fitline.results.fitted_model import FittedModel

# The effect size is the fraction of the residual variance that a square and a cube explain.
_THRESHOLDS = Thresholds(significance_level=0.006, warn_effect_size=0.01, fail_effect_size=0.1)
_BINNED_THRESHOLDS = Thresholds(significance_level=0.001, warn_effect_size=0.03, fail_effect_size=0.1)
_MAX_BIN_COUNT = 24
_MIN_BIN_COUNT = 6
_ROWS_PER_BIN = 15
_MIN_ROBUST_ROW_COUNT = 30  # with fewer rows, the robust variance is too imprecise to use
_MIN_QUADRATIC_FRACTION = 0.97
_MAX_INTERACTION_COLUMNS = 12
_MIN_INTERACTION_Z_SCORE = 3.5


@dataclass(frozen=True)
class _PolynomialTest:
    """The F test of adding the square and the cube of one variable."""

    f_statistic: float
    df: tuple[float, float]
    p_value: float
    explained_fraction: float  # Of the residual sum of squares.
    quadratic_fraction: float  # Of the explained sum of squares, by the square alone.


@dataclass(frozen=True)
class LinearityDetails:
    """Where the nonlinearity is.

    Attributes:
        column: The input with a nonlinear effect, if one stands out.
        is_quadratic: Whether its square alone explains the nonlinearity.
        column_p_value: The p-value of that input's test, if only it detects the nonlinearity.
        interaction: The two inputs whose product explains the residuals best, if no single input does.
        robust_p_value: RESET's p-value under unequal variance, if that is why it reports no violation.
    """

    column: str | None = None
    is_quadratic: bool = False
    column_p_value: float | None = None
    interaction: tuple[str, str] | None = None
    robust_p_value: float | None = None


def check_linearity(fit: FittedModel, sums: ResidualSums) -> Finding:
    """Test for a polynomial pattern in the residuals and, failing that, for any pattern along one input."""
    scores = fit.compute_scores(sums.sample_diagnostics.scaled_residuals * fit.residual_scale)
    finding = _test_polynomials(sums, scores)
    if finding.skip_reason:
        return finding
    return finding.add_secondary_test("binned lack-of-fit", _test_binned_means(sums, scores))


def _test_binned_means(sums: ResidualSums, scores: Floats) -> Finding | None:
    """Test that the scores have mean zero in every quantile bin of each input. Return only a violation."""
    bin_count = min(_MAX_BIN_COUNT, len(scores) // _ROWS_PER_BIN)
    centered = scores - scores.mean()
    findings = []
    for column, values in zip(sums.input_columns, sums.sample_diagnostics.input_values, strict=True):
        edges = np.unique(np.quantile(values, np.linspace(0, 1, bin_count + 1)[1:-1]))
        if len(edges) + 1 < _MIN_BIN_COUNT:
            continue
        codes = np.searchsorted(edges, values)
        squared_sums = np.square(np.bincount(codes, centered))
        # A bin's own variance allows for heteroscedasticity. With skewed scores it can be far too small, though.
        variances = np.maximum(np.bincount(codes, centered**2), np.bincount(codes) * centered.var())
        statistic = float(np.nansum(divide_or_nan(squared_sums, variances)))
        p_value = min(1.0, len(sums.input_columns) * compute_chi2_p_value(statistic, len(edges) + 1))
        explained_sum = np.nansum(divide_or_nan(squared_sums, np.bincount(codes).astype(np.float64)))
        effect_size = float(explained_sum / (centered @ centered))
        verdict = _BINNED_THRESHOLDS.get_verdict(p_value, effect_size)
        if verdict in ("warn", "fail"):
            details = LinearityDetails(column)
            findings.append(Finding(verdict, statistic, p_value, effect_size, details))
    return min(findings, key=lambda finding: finding.p_value, default=None)


def _estimate_variance_inflation(values: Floats, scores: Floats) -> float:
    """Estimate the largest ratio of the HC3 variance to the classical variance of a square and a cube of `values`."""
    standardized = np.nan_to_num((values - values.mean()) / values.std())
    if len(scores) < _MIN_ROBUST_ROW_COUNT or not np.isfinite(scores).all():
        return 1.0
    basis = np.linalg.qr(np.vander(standardized, 4, increasing=True)).Q
    residuals = scores - basis @ (basis.T @ scores)
    leverage = np.square(basis).sum(axis=1).clip(max=0.9)
    weighted_terms = basis[:, 2:] * (residuals / (1 - leverage))[:, None]
    robust_variance = np.linalg.eigvalsh(weighted_terms.T @ weighted_terms)[-1]
    return max(1.0, float(np.nan_to_num(robust_variance / np.mean(residuals**2))))


def _compute_robust_p_value(test: _PolynomialTest, values: Floats, scores: Floats) -> float:
    if test.p_value > _THRESHOLDS.significance_level:
        return test.p_value
    return compute_f_p_value(test.f_statistic / _estimate_variance_inflation(values, scores), *test.df)


def _test_polynomials(sums: ResidualSums, scores: Floats) -> Finding:
    """Run RESET. The verdict is the worse of RESET's and the most nonlinear column's, after Bonferroni correction."""
    variable_count = len(sums.input_columns) + 1
    model_column_count = len(sums.linearity_gram) - 2 * variable_count - 1
    residual_gram, rank = partial_out(sums.linearity_gram, model_column_count)
    square_sums = sums.linearity_gram.diagonal()[model_column_count:]
    reset, *tests = (
        _test_polynomial_terms(residual_gram, square_sums, index, sums.row_count - rank)
        for index in range(variable_count)
    )
    if reset is None:
        return create_skipped_finding("the model has no feature to test for nonlinearity, or too few rows")
    sample = sums.sample_diagnostics
    robust_p_value = _compute_robust_p_value(reset, sample.fitted, scores)
    reset_verdict = _THRESHOLDS.get_verdict(robust_p_value, reset.explained_fraction)
    is_explained_by_variance = reset.p_value < _THRESHOLDS.significance_level <= robust_p_value
    details = LinearityDetails(robust_p_value=robust_p_value if is_explained_by_variance else None)
    verdict = reset_verdict
    column_tests = {name: test for name, test in zip(sums.input_columns, tests, strict=True) if test}
    if column_tests:
        column, test = max(column_tests.items(), key=lambda item: (-item[1].p_value, item[1].explained_fraction))
        column_values = sample.input_values[sums.input_columns.index(column)]
        adjusted_p_value = _compute_robust_p_value(test, column_values, scores) * len(column_tests)
        column_verdict = _THRESHOLDS.get_verdict(adjusted_p_value, test.explained_fraction)
        verdict = max(reset_verdict, column_verdict, key=VERDICTS_BY_SEVERITY.index)
        is_candidate = column_verdict != "ok" or len(column_tests) == 1
        if is_candidate and test.explained_fraction > reset.explained_fraction / 3:
            details = replace(details, column=column, is_quadratic=test.quadratic_fraction > _MIN_QUADRATIC_FRACTION)
            if verdict != reset_verdict:
                details = replace(details, column_p_value=min(1.0, adjusted_p_value))
            effect_size = max(reset.explained_fraction, test.explained_fraction)
            return Finding(verdict, reset.f_statistic, reset.p_value, effect_size, details)
    interaction = None if verdict == "ok" else _find_strongest_interaction(sums)
    return Finding(
        verdict, reset.f_statistic, reset.p_value, reset.explained_fraction, replace(details, interaction=interaction)
    )


def _test_polynomial_terms(
    residual_gram: Floats, square_sums: Floats, variable_index: int, df_residual: float
) -> _PolynomialTest | None:
    """Test one variable's square and cube. Return None if they are not estimable.

    Args:
        residual_gram: The Gram matrix of each variable's square and cube and of the residuals, after partialling out
            the model's columns.
        square_sums: The diagonal of that matrix before partialling out.
        variable_index: 0 for the fitted values, followed by the input columns.
        df_residual: The residual degrees of freedom without the added terms.
    """
    square_index = 2 * variable_index
    indices = [
        index for index in (square_index, square_index + 1) if residual_gram[index, index] > 1e-11 * square_sums[index]
    ]
    gram = residual_gram[np.ix_([*indices, -1], [*indices, -1])]
    remainder, df_added = partial_out(gram, len(indices), min_eigenvalue=1e-7)
    total_sum = gram[-1, -1]
    df_remaining = df_residual - df_added
    if not df_added or df_remaining < 1 or not total_sum > 0:
        return None
    unexplained_sum = max(remainder[0, 0], 1e-16 * total_sum)
    explained_sum = max(0.0, total_sum - unexplained_sum)
    f_statistic = float(explained_sum / df_added / (unexplained_sum / df_remaining))
    quadratic_sum = gram[0, -1] ** 2 / gram[0, 0] if indices[0] == square_index else 0.0
    noise_allowance = 4 * unexplained_sum / df_remaining  # What the cube may explain by chance.
    return _PolynomialTest(
        f_statistic=f_statistic,
        df=(df_added, df_remaining),
        p_value=compute_f_p_value(f_statistic, df_added, df_remaining),
        explained_fraction=float(explained_sum / total_sum),
        quadratic_fraction=float((quadratic_sum + noise_allowance) / (explained_sum or 1.0)),
    )


def _find_strongest_interaction(sums: ResidualSums) -> tuple[str, str] | None:
    """Find the two columns whose product correlates most with the residuals, if that is significant."""
    sample = sums.sample_diagnostics
    inputs = sample.input_values[:_MAX_INTERACTION_COLUMNS]
    centered = inputs - inputs.mean(axis=1, keepdims=True)
    centered /= np.abs(centered).max(axis=1, keepdims=True, initial=1e-300)
    z_scores = {}
    for left, right in combinations(range(len(centered)), 2):
        product = centered[left] * centered[right]
        norm = np.linalg.norm(product - product.mean()) or np.inf
        z_scores[sums.input_columns[left], sums.input_columns[right]] = abs(product @ sample.scaled_residuals) / norm
    pair = max(z_scores, key=z_scores.__getitem__, default=None)
    return pair if pair and z_scores[pair] > _MIN_INTERACTION_Z_SCORE else None
