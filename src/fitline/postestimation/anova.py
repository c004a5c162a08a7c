"""Analysis of variance: type I, II and III tests of a model's terms, and comparison of nested models."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from fitline.arrays import Floats, compute_norms, divide_or_nan
from fitline.covariance.contrast import (
    ESTIMABILITY_TOLERANCE,
    Contrast,
    compute_standardized_aliases,
    warn_non_estimable,
)
from fitline.covariance.matrix import Covariance, WaldTest
from fitline.design.design_spec import DesignSpec
from fitline.distributions import compute_f_p_value
from fitline.errors import FitlineError
from fitline.estimators.base import EstimatorResult
from fitline.formula.expression import Node, get_input_columns
from fitline.formula.operations import is_categorical, is_condition
from fitline.formula.terms import format_term
from fitline.postestimation.likelihood_ratio import build_likelihood_ratio_table, validate_comparable_likelihoods
from fitline.postestimation.nesting import spans_components
from fitline.results.fitted_model import FittedModel

_UNDEFINED_TEST = WaldTest(math.nan, 0, math.nan)
_SAME_DATA_TOLERANCE = 1e-9


class _TermRow(NamedTuple):
    """A row of the ANOVA table. The field names are the result's column names."""

    term: str
    df: int
    sum_sq: float
    f: float
    p_value: float


class _ModelRow(NamedTuple):
    """A row of the nested model comparison. The field names are the result's column names."""

    formula: str
    df_residual: int
    rss: float
    df: int
    sum_sq: float
    f: float
    p_value: float


def _build_type_one_contrast(result: EstimatorResult, term_index: int) -> Contrast:
    """Build the contrast that tests a term after the terms that precede it."""
    later_terms = range(term_index + 1, len(result.design_spec.term_column_indices))
    return _build_drop_term_contrast(result, term_index, later_terms)


def _build_type_two_contrast(result: EstimatorResult, term_index: int) -> Contrast:
    """Build the contrast that tests a term after all others except those that contain it, as car::Anova does."""
    return _build_drop_term_contrast(result, term_index, _find_containing_terms(result.design_spec, term_index))


def _build_type_three_contrast(result: EstimatorResult, term_index: int) -> Contrast:
    """Build the contrast that tests a term with the other factors' levels weighted equally, under any coding.

    The contrast is empty if any of its functions is non-estimable.
    """
    design_spec = result.design_spec
    if not _find_containing_terms(design_spec, term_index):
        return _build_type_two_contrast(result, term_index)
    matrices = [
        _build_averaged_effect_matrix(design_spec, index)
        for index, component in enumerate(design_spec.design.components)
        if component.term_index == term_index
    ]
    contrast = Contrast.from_matrix(result, np.vstack(matrices))
    if np.isnan(contrast.values).any():
        return Contrast(contrast.values[:0], contrast.directions[:0])
    return contrast.orthonormalize()


_CONTRAST_BUILDERS = {1: _build_type_one_contrast, 2: _build_type_two_contrast, 3: _build_type_three_contrast}


def _find_containing_terms(design_spec: DesignSpec, term_index: int) -> list[int]:
    """Return the indices of the terms whose factors are a strict superset of this term's."""
    factor_sets = [set(factors) for factors in design_spec.design.formula.terms]
    return [index for index, factors in enumerate(factor_sets) if factor_sets[term_index] < factors]


def _build_drop_term_contrast(result: EstimatorResult, term_index: int, ignored_terms: Sequence[int]) -> Contrast:
    """Build orthonormal linear functions that span what a term adds to the model without `ignored_terms`.

    With aliased columns there may be fewer functions than the term has columns, or none.
    """
    term_columns = result.design_spec.term_column_indices
    ignored_columns = np.concatenate([np.empty(0, dtype=np.intp), *(term_columns[index] for index in ignored_terms)])
    columns = np.r_[ignored_columns, term_columns[term_index]]
    contrast = Contrast.from_coefficients(result.solution, columns)
    ignored_count = len(ignored_columns)
    if result.solution.has_aliases:
        # The estimable functions of these coefficients are those that are orthogonal to every alias.
        column_scales, aliases = compute_standardized_aliases(result.training_summary, result.solution)
        ignored_functions = _compute_left_null_space(aliases[ignored_columns - 1])
        ignored_functions = np.pad(ignored_functions, ((0, 0), (0, len(columns) - len(ignored_columns))))
        term_functions = _compute_left_null_space(np.hstack([aliases[columns - 1], ignored_functions.T]))
        matrix = np.vstack([ignored_functions, term_functions]) * column_scales[columns - 1]
        contrast = Contrast(matrix @ contrast.values, matrix @ contrast.directions)
        ignored_count = len(ignored_functions)
    contrast = contrast.orthonormalize()
    return Contrast(contrast.values[ignored_count:], contrast.directions[ignored_count:])


def _compute_left_null_space(vectors: Floats) -> Floats:
    """Compute orthonormal rows that are orthogonal to each column of `vectors`, shape (dimension, vector_count).

    A coordinate that is zero in every column contributes its own unit vector.
    """
    is_nonzero = (np.abs(vectors) > ESTIMABILITY_TOLERANCE).any(axis=1)
    left_vectors, singular_values, _ = np.linalg.svd(vectors[is_nonzero])
    rank = np.count_nonzero(singular_values > ESTIMABILITY_TOLERANCE)
    identity = np.eye(len(vectors))
    return np.vstack([identity[~is_nonzero], left_vectors[:, rank:].T @ identity[is_nonzero]])


def _build_averaged_effect_matrix(design_spec: DesignSpec, component_index: int) -> Floats:
    """Build the linear functions that add to a component's coefficients the means of its interactions' coefficients.

    Only interactions with further categorical or Boolean factors count.

    Returns:
        A row for each of the component's columns, shape (component_column_count, column_count).
    """
    components = design_spec.design.components
    component = components[component_index]
    component_weights = {}
    for index, other in enumerate(components):
        if set(other.factors) >= set(component.factors):
            extra_factors = set(other.factors) - set(component.factors)
            cell_count = math.prod(_count_levels(design_spec, node) for node in extra_factors)
            if cell_count:
                component_weights[index] = 1 / cell_count

    component_cells = [levels for index, levels in design_spec.column_keys if index == component_index]
    row_by_cell = {levels: row for row, levels in enumerate(component_cells)}
    matrix = np.zeros((len(row_by_cell), len(design_spec.column_keys)))
    for column, (index, levels) in enumerate(design_spec.column_keys):
        if index not in component_weights:
            continue
        level_by_factor = dict(zip(components[index].categorical_factors, levels, strict=True))
        row = row_by_cell.get(tuple(level_by_factor[node] for node in component.categorical_factors))
        if row is not None:
            matrix[row, column] = component_weights[index]
    return matrix


def _count_levels(design_spec: DesignSpec, node: Node) -> int:
    """Count a factor's levels. A Boolean factor has 2, and a numeric factor has 0."""
    if is_categorical(node):
        return len(design_spec.get_level_counts(node))
    operand = node.args[0] if node.op == "I" else node
    if is_condition(operand) or (operand.is_column and design_spec.design.schemas[operand.name].dtype == "boolean"):
        return 2
    return 0


def compute_anova_table(fit: FittedModel, anova_type: int = 2, *, residual: bool = False) -> pl.DataFrame:
    """Tabulate an F test of each term, followed by a row for the residuals if `residual` is set.

    `sum_sq` is the classical sum of squares. `f` and `p_value` use the covariance estimator chosen by `se`.
    """
    if anova_type not in _CONTRAST_BUILDERS:
        raise FitlineError(f"`type` must be 1, 2 or 3; got {anova_type!r}.")
    covariance = fit.get_covariance_or_raise("analysis of variance")
    total_weight = fit.get_training_summary_or_raise("terms to test").total_weight
    rows = []
    denominator_df = []
    for term_index, term in enumerate(fit.design.formula.terms):
        contrast = _CONTRAST_BUILDERS[anova_type](fit.result, term_index)
        norm = float(compute_norms(contrast.values))
        df = len(contrast.values)
        is_testable = df > 0 and not fit.is_rounding_error(norm / math.sqrt(total_weight))
        test = contrast.compute_wald_test(covariance) if is_testable else _UNDEFINED_TEST
        sum_of_squares = norm * norm if fit.result.likelihood and not fit.result.marginal_likelihood else math.nan
        denominator_df.append(test.df_residual)
        rows.append(_TermRow(format_term(term), df, sum_of_squares, test.f, test.p_value))
    warn_non_estimable([row.term for row in rows if row.df == 0])
    if residual and not fit.result.marginal_likelihood:
        rows.append(_TermRow("Residual", int(fit.result.df_residual), _compute_rss(fit), math.nan, math.nan))
    schema = {"term": pl.String, "df": pl.Int64, "sum_sq": pl.Float64, "f": pl.Float64, "p_value": pl.Float64}
    table = pl.DataFrame([tuple(row) for row in rows], schema=schema, orient="row")
    if not fit.design_spec.random_effects:
        return table
    return table.with_columns(df_residual=pl.Series(denominator_df, dtype=pl.Float64))


def compare_nested_models(fits: Sequence[FittedModel]) -> pl.DataFrame:
    """Test each model against the previous one.

    With classical standard errors every F test uses the residual variance of the largest model, as in R. Otherwise
    each test is a Wald test of the added coefficients.
    """
    if len(fits) < 2:
        raise FitlineError(
            f"fl.anova requires two or more models, the smallest first; got {len(fits)}. "
            "To test the terms of one model, use model.anova()."
        )
    for fit in fits:
        fit.get_training_summary_or_raise("terms to test")
    if any(fit.result.marginal_likelihood for fit in fits):
        return _compare_likelihoods(fits)
    largest_covariance = fits[-1].get_covariance_or_raise("analysis of variance")
    rows = []
    for index, fit in enumerate(fits):
        rss_reduction = math.nan
        test = _UNDEFINED_TEST
        if index > 0:
            previous = fits[index - 1]
            _validate_same_data(previous, fit)
            df = round(fit.solution.df_model - previous.solution.df_model)
            _validate_nested(previous, fit, df)
            previous_norm = previous.solution.residual_norm
            norm = fit.solution.residual_norm
            rss_reduction = (previous_norm - norm) * (previous_norm + norm)
            if _has_classical_covariance(fit) and _has_classical_covariance(fits[-1]):
                test = _test_rss_reduction(previous_norm, norm, df, largest_covariance)
            else:
                test = _test_added_coefficients(previous, fit)
        rows.append(
            _ModelRow(
                formula=str(fit.design.formula),
                df_residual=int(fit.result.df_residual),
                rss=_compute_rss(fit),
                df=test.df,
                sum_sq=rss_reduction,
                f=test.f,
                p_value=test.p_value,
            )
        )
    return pl.DataFrame([tuple(row) for row in rows], list(_ModelRow._fields), orient="row")


def _compare_likelihoods(fits: Sequence[FittedModel]) -> pl.DataFrame:
    for fit in fits:
        fit.get_covariance_or_raise("likelihood-ratio test")
    table = build_likelihood_ratio_table(fits)
    for (smaller, larger), added_df in zip(pairwise(fits), table["df"][1:], strict=True):
        _validate_same_data(smaller, larger)
        validate_comparable_likelihoods(smaller, larger)
        _validate_nested(smaller, larger, added_df)
    return table


def _compute_rss(fit: FittedModel) -> float:
    """Compute the residual sum of squares. The product overflows to infinity, whereas `**` would raise."""
    return fit.solution.residual_norm * fit.solution.residual_norm


def _has_classical_covariance(fit: FittedModel) -> bool:
    return fit.get_covariance_or_raise("tests").unscaled is None and bool(fit.result.likelihood)


def _validate_same_data(smaller: FittedModel, larger: FittedModel) -> None:
    """Raise unless the row count, the total weight and the target's mean and standard deviation agree."""
    summaries = (smaller.training_summary, larger.training_summary)
    smaller_values, larger_values = (
        [summary.row_count, summary.total_weight, summary.means[-1], summary.standard_deviations[-1]]
        for summary in summaries
    )
    mean_tolerance = _SAME_DATA_TOLERANCE * larger.training_summary.standard_deviations[-1]
    if not np.allclose(smaller_values, larger_values, rtol=_SAME_DATA_TOLERANCE, atol=[0, 0, mean_tolerance, 0]):
        raise FitlineError(
            "The models were fitted to different rows or targets "
            f"({summaries[0].row_count:,.0f} and {summaries[1].row_count:,.0f} rows). "
            "Fit them to the same complete rows."
        )


def _validate_nested(smaller: FittedModel, larger: FittedModel, added_df: int) -> None:
    """Raise unless `larger` spans the terms, fixed effects and intercept of `smaller`, and `added_df` is positive."""
    smaller_formula = smaller.design.formula
    larger_formula = larger.design.formula
    spanned_terms = [component.factors for component in larger.design.components]
    # spline(x) and C(x) also span the linear term x.
    spanned_terms += [
        factors[0].args[:1] for factors in spanned_terms if len(factors) == 1 and factors[0].op in ("spline", "C")
    ]
    discrete_terms = [term for term in spanned_terms if all(_count_levels(larger.design_spec, node) for node in term)]
    groupings = [*larger_formula.fixed_effects, *(get_input_columns(*term) for term in discrete_terms)]

    spans_constant = larger_formula.has_intercept or any(all(map(is_categorical, term)) for term in discrete_terms)
    spans_intercept = spans_constant or not smaller_formula.has_intercept
    spans_fixed_effects = all(
        any(set(columns) <= set(grouping) for grouping in groupings) for columns in smaller_formula.fixed_effects
    )
    factor_sets = set(map(frozenset, spanned_terms))
    components = enumerate(smaller.design.components)
    other_indices = [index for index, component in components if frozenset(component.factors) not in factor_sets]
    spans_terms = spans_components(larger, smaller, other_indices)
    if added_df <= 0 or not (spans_terms and spans_fixed_effects and spans_intercept):
        raise FitlineError(
            f"`{smaller_formula}` is not strictly nested in `{larger_formula}`. "
            "Pass nested models, the smallest first. To compare non-nested models, use fl.compare."
        )


def _test_rss_reduction(smaller_norm: float, larger_norm: float, df: int, covariance: Covariance) -> WaldTest:
    """Compute the classical F test from two models' residual norms, scaling each factor first to avoid overflow."""
    scaled_difference = divide_or_nan(max(smaller_norm - larger_norm, 0.0), covariance.scale)
    scaled_sum = divide_or_nan(smaller_norm + larger_norm, covariance.scale)
    f_statistic = float(scaled_difference * scaled_sum) / df
    return WaldTest(f_statistic, df, compute_f_p_value(f_statistic, df, covariance.df))


def _test_added_coefficients(smaller: FittedModel, larger: FittedModel) -> WaldTest:
    """Compute the Wald test that the coefficients that only `larger` has are all zero."""
    if not set(smaller.design_spec.column_names) <= set(larger.design_spec.column_names):
        raise FitlineError(
            "With robust standard errors, each model must have all the coefficients of the previous model."
        )
    is_added = ~np.isin(larger.design_spec.column_names, smaller.design_spec.column_names)
    added_columns = np.flatnonzero(is_added & larger.solution.is_estimated)
    return Contrast.from_coefficients(larger.solution, added_columns).compute_wald_test(
        larger.get_covariance_or_raise("tests")
    )
