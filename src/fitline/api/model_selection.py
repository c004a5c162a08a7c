"""The public functions for data splitting, cross-validation, model selection and per-group fits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal, cast, overload

import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import SpecOptions, WeightsArgument, resolve_arguments, resolve_wide_arguments
from fitline.api.model import Model, create_model
from fitline.backends.registry import Data, open_table
from fitline.covariance.registry import StandardErrors
from fitline.data.collect import collect_frame
from fitline.data.memory import MemoryTable, get_frame_columns
from fitline.data.table import Table
from fitline.design.timeline import Timeline
from fitline.errors import FitlineError, FormulaError, RepeatedTimeError
from fitline.estimators.autoregressive import AR
from fitline.estimators.bounded import Bounds
from fitline.estimators.gradient_descent import GradientDescent
from fitline.estimators.penalties import ElasticNet
from fitline.estimators.registry import LossChoice
from fitline.fitting.grouped import fit_groups
from fitline.fitting.grouped_refits import refit_groups
from fitline.fitting.pipeline import create_design_request, plan_fit, plan_fit_from_request
from fitline.fitting.wide import cross_validate_wide, is_wide_matrix
from fitline.model_selection.comparison import compare_models
from fitline.model_selection.cross_validation import cross_validate_plan
from fitline.model_selection.search import search_from_spec
from fitline.model_selection.splitting import split_train_test
from fitline.options.choices import Criterion, LikelihoodChoice, MissingRule, SearchMethod, SpreadRule
from fitline.options.rows import Folds, Order
from fitline.prediction.metrics import ErrorSums
from fitline.preprocessing.pipeline import attach_formula_lags
from fitline.scores import Validation, build_validation
from fitline.specification.model_spec import ModelSpec, SearchSpec


@overload
def split(
    data: Data,
    test: float = ...,
    *,
    groups: str | None = ...,
    order: str | None = ...,
    seed: int = ...,
    lazy: Literal[False] = ...,
) -> tuple[pl.DataFrame, pl.DataFrame]: ...
@overload
def split(
    data: Data,
    test: float = ...,
    *,
    groups: str | None = ...,
    order: str | None = ...,
    seed: int = ...,
    lazy: Literal[True],
) -> tuple[Table, Table]: ...
def split(
    data: Data,
    test: float = 0.2,
    *,
    groups: str | None = None,
    order: str | None = None,
    seed: int = 0,
    lazy: bool = False,
) -> tuple[pl.DataFrame, pl.DataFrame] | tuple[Table, Table]:
    """Split the data into a training set and a test set.

    Args:
        data: The data, in any form that `fit` accepts.
        test: The fraction of rows in the test set, between 0 and 1.
        groups: A grouping column. All rows of a group go to the same set.
        order: A time column. The latest rows form the test set.
        seed: The random seed.
        lazy: Return views instead of copies, for data larger than memory.

    Returns:
        The training set and the test set, as Polars data frames or, with `lazy`, as `Table` objects.

    Raises:
        FitlineError: Either set would be empty, or both `groups` and `order` are given.

    Example:
        >>> [len(subset) for subset in fl.split(houses, 0.25)]
        [300, 100]
    """
    if lazy:
        return split_train_test(open_table(data), test, groups, order, seed)
    frame = collect_frame(open_table(data))
    train_table, test_table = split_train_test(MemoryTable(get_frame_columns(frame)), test, groups, order, seed)
    return collect_frame(train_table), collect_frame(test_table)


def cross_validate(
    data: Data,
    formula: str | ModelSpec | ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    folds: int | Literal["loo"] | Folds = 10,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    missing: MissingRule | None = None,
    penalty: ElasticNet | None = None,
    solver: GradientDescent | None = None,
    loss: LossChoice = "squared",
    bounds: Bounds | None = None,
    order: str | Order | None = None,
    panel: str | None = None,
    correlation: AR | None = None,
    likelihood: LikelihoodChoice = "reml",
) -> Validation:
    """Estimate out-of-sample performance by cross-validation.

    Args:
        data, formula, y, weights, counts, missing, penalty, solver, loss, bounds, order, panel: As in `fit`.
        correlation, likelihood: As in `fit`.
        folds: The number of folds, "loo" for leave-one-out, or `Folds` for grouped or time-ordered folds.

    Returns:
        The metrics pooled over all held-out rows and for each fold, on the target's original scale.

    Raises:
        FitlineError: As in `fit`; or there are more folds than rows; or "loo" is used with an estimator other than
            least squares.

    Example:
        >>> round(fl.cross_validate(houses, "price ~ area + zone", folds="loo").r2, 3)
        0.812
    """
    options = SpecOptions(
        missing=missing, penalty=penalty, solver=solver, loss=loss, bounds=bounds, order=order, panel=panel
    )
    options |= SpecOptions(correlation=correlation, likelihood=likelihood)
    if is_wide_matrix(data, penalty):
        wide_data = resolve_wide_arguments(data, formula, y, weights, counts, **options)
        return _pool_fold_errors(cross_validate_wide(wide_data, Folds.from_option(cast(int | Folds, folds))))
    table, spec = resolve_arguments(data, formula, y, weights, counts, **options)
    if spec.search:
        raise FitlineError(
            "A spec with `search` is cross-validated when it is fitted. "
            "Use the `validation` attribute of the model from fl.select."
        )
    timeline = Timeline.from_options(spec.order, spec.panel)
    fold_spec = Folds.from_option_or_loo(folds, timeline.time_column)
    # The metrics use only point predictions, so standard errors and prediction intervals keep their defaults.
    prediction_spec = replace(spec, se="classical", spread=None)
    plan = plan_fit(table, prediction_spec, fold_spec).merge_case_variants()
    fold_errors = cross_validate_plan(plan, fold_spec)
    quantile = plan.estimator.create_loss(math.nan).quantile  # the quantile does not depend on the residual scale
    return _pool_fold_errors(fold_errors, quantile)


def _pool_fold_errors(fold_errors: list[ErrorSums], quantile: float | None = None) -> Validation:
    pooled_errors = reduce(ErrorSums.merge, fold_errors)
    pooled_scores = pooled_errors.compute_scores(quantile)
    fold_scores = [errors.compute_scores(quantile) for errors in fold_errors]
    return build_validation(pooled_scores, fold_scores)


def select(
    data: Data,
    formula: str | ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    method: SearchMethod = "auto",
    criterion: Criterion = "cv",
    folds: int | Folds = 10,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    missing: MissingRule | None = None,
    spread: SpreadRule | None = None,
    loss: LossChoice = "squared",
    bounds: Bounds | None = None,
    order: str | Order | None = None,
    panel: str | None = None,
) -> Model:
    """Search for the best model among the formula's terms.

    Args:
        data, formula, y, weights, counts, missing, spread, order, panel: As in `fit`.
        loss, bounds: Only the defaults are accepted, because the search ranks least-squares fits. Pass other values
            to `fit` with the selected formula.
        method: "forward", "backward" and "stepwise" add or drop one term at a time. "best" is exact best-subset
            selection. "auto" also tries penalties, nonlinear terms and interactions.
        criterion: The criterion to minimize: "cv" (the cross-validated RMSE), "aic" or "bic".
        folds: The folds for the search, and for the outer cross-validation that repeats the search to evaluate it.

    Returns:
        The best `Model`. Its `selection` lists the steps, and its `validation` has the nested cross-validation
        scores. It has no p-values, because selection bias invalidates them.

    Raises:
        FitlineError: As in `fit`; or there are over 2,000 columns, or over 25 terms for "best".

    Example:
        >>> fl.select(houses, "price ~ area + rooms + age + zone", method="best", criterion="bic").formula
        'price ~ area + age + zone'
    """
    search = SearchSpec(method, criterion, folds)
    table, spec = resolve_arguments(
        data,
        formula,
        y,
        weights,
        counts,
        missing=missing,
        spread=spread,
        loss=loss,
        bounds=bounds,
        order=order,
        panel=panel,
        search=search,
    )
    return create_model(search_from_spec(table, spec, search))


def compare(
    data: Data,
    formulas: Sequence[str],
    *,
    folds: int | Literal["loo"] | Folds = 10,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    missing: MissingRule | None = None,
    penalty: ElasticNet | None = None,
    loss: LossChoice = "squared",
    bounds: Bounds | None = None,
    order: str | Order | None = None,
    panel: str | None = None,
) -> pl.DataFrame:
    """Compare models of one target column by cross-validation, on their common rows and with the same folds.

    Models of `y` and of `log(y)` are evaluated on the same scale.

    Args:
        data, weights, counts, missing, penalty, loss, bounds, order, panel: As in `fit`.
        formulas: One formula for each model.
        folds: As in `cross_validate`.

    Returns:
        `formula, n, r2, adj_r2, aic, bic, cv_rmse`, sorted by ascending `cv_rmse`. Another loss
        adds `cv_mae` or `cv_quantile_loss`, and sorts by that column.

    Raises:
        FitlineError: As in `cross_validate`; or the formulas have different target columns.

    Example:
        >>> fl.compare(houses, ["price ~ area", "price ~ area + zone"])["formula"][0]
        'price ~ area + zone'
    """
    if isinstance(formulas, str) or not formulas:
        raise FormulaError("`formulas` must be a non-empty list, such as ['y ~ x', 'log(y) ~ x'].")
    table, spec = resolve_arguments(
        data,
        str(formulas[0]),
        None,
        weights,
        counts,
        missing=missing,
        penalty=penalty,
        loss=loss,
        bounds=bounds,
        order=order,
        panel=panel,
    )
    table, request = attach_formula_lags(table, create_design_request(spec), *formulas)
    fold_spec = Folds.from_option_or_loo(folds, request.timeline.time_column)
    plans = []
    for formula in formulas:
        formula_spec = replace(spec, formula=formula, likelihood="ml")  # REML criteria depend on the fixed terms
        formula_request = replace(request, formula_text=formula)
        plan = plan_fit_from_request(table, formula_spec, formula_request, fold_spec)
        plans.append(plan.merge_case_variants())
    return compare_models(plans, fold_spec)


def fit_by(
    data: Data,
    formula: str,
    by: str,
    *,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    missing: MissingRule | None = None,
    se: StandardErrors = "classical",
    loss: LossChoice = "squared",
    bounds: Bounds | None = None,
    order: str | Order | None = None,
    panel: str | None = None,
) -> pl.DataFrame:
    """Fit a model for each group.

    Args:
        data, formula, weights, counts, missing: As in `fit`.
        by: The grouping column.
        order, panel: As in `fit`. If time values repeat and `panel` is None, lags are computed within each group.
        se, loss, bounds: As in `fit`. With these, fixed effects or instruments, the data is loaded into memory.

    Returns:
        The `by` column and `term, estimate, std_error, p_value, n, note`. A group that cannot be fitted has NaN
        and a note.

    Raises:
        FitlineError: As in `fit`.

    Example:
        >>> fl.fit_by(houses, "price ~ area", "zone").filter(term="area")["estimate"].round().to_list()
        [2133.0, 1763.0, 1368.0, 1476.0]
    """
    table, spec = resolve_arguments(
        data, formula, None, weights, counts, missing=missing, se=se, loss=loss, bounds=bounds, order=order, panel=panel
    )
    try:
        plan = plan_fit(table, spec, excluded=(by,))
    except RepeatedTimeError:
        plan = plan_fit(table, replace(spec, panel=panel or by), excluded=(by,))
    plan = plan.merge_case_variants()
    if spec.se == "classical" and plan.estimator.has_hat_matrix:
        return fit_groups(plan.problem.table, plan.problem.design, by)
    return refit_groups(plan, by)
