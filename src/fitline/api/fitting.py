"""The public functions that create a model: from data, from user-specified coefficients, or from a file."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from fitline.api.arguments import SpecOptions, WeightsArgument, resolve_arguments, resolve_wide_arguments
from fitline.api.model import Model, create_model
from fitline.api.wide_model import WideModel, create_wide_model
from fitline.backends.registry import Data
from fitline.covariance.registry import StandardErrors
from fitline.data.table import Table
from fitline.estimators.autoregressive import AR
from fitline.estimators.bounded import Bounds
from fitline.estimators.gradient_descent import GradientDescent
from fitline.estimators.penalties import ElasticNet
from fitline.estimators.registry import LossChoice
from fitline.estimators.user_specified import NOT_FITTED, build_user_specified_result
from fitline.fitting.arrays import is_numeric_matrix, needs_preprocessing, plan_array_fit
from fitline.fitting.pipeline import plan_fit, run_fit
from fitline.fitting.small_arrays import try_fit_small_arrays
from fitline.fitting.wide import fit_wide, is_wide_matrix
from fitline.habits import explain_foreign_keywords
from fitline.linalg.feature_matrix import is_sparse
from fitline.model_selection.search import search_from_spec
from fitline.options.choices import LikelihoodChoice, MissingRule, SpreadRule
from fitline.options.rows import Order
from fitline.output import PathLike, expand_home_directory
from fitline.results.fitted_model import FittedModel
from fitline.results.wide_fit import WideFit
from fitline.serialization.model_file import load_fit
from fitline.specification.model_spec import ModelSpec


@explain_foreign_keywords
def fit(
    data: Data,
    formula: str | ModelSpec | ArrayLike | None = None,
    *,
    y: ArrayLike | None = None,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    missing: MissingRule | None = None,
    se: StandardErrors = "classical",
    penalty: ElasticNet | None = None,
    solver: GradientDescent | None = None,
    spread: SpreadRule | None = None,
    loss: LossChoice = "squared",
    bounds: Bounds | None = None,
    order: str | Order | None = None,
    panel: str | None = None,
    correlation: AR | None = None,
    likelihood: LikelihoodChoice = "reml",
) -> Model:
    """Fit a linear model.

    Args:
        data: A path, a glob or a list of paths; a Polars, pandas or Dask data frame; a dict of columns; an Arrow table
            or stream; the result of `scan`; or an array or SciPy sparse matrix of features.
        formula: A formula such as "log(price) ~ area + zone", or only the target's name, such as "price", for
            automatic feature selection and preprocessing. In `fit(X, y)`, the target's values. A `ModelSpec` also
            replaces the keyword arguments.
        y: The target's values, instead of a formula. Every column of `data` is then a feature.
        weights: Precision weights (inverse variances): a column name, an expression such as "1 / dose^2", or an array.
        counts: Frequency weights (the number of times that each row occurs): a column name or an array.
        missing: "drop" drops rows with missing values, and is the default with a formula. "fill" imputes missing
            values, and is the default with only a target name.
        se: The type of standard errors: "classical"; "HC0" to "HC3" for heteroscedasticity; `Cluster` or `NeweyWest`
            for correlated errors.
        penalty: `Ridge`, `Lasso` or `ElasticNet`, to regularize the coefficients.
        solver: `GradientDescent`, instead of the direct solver.
        spread: The error model of prediction intervals. "constant" gives classical intervals, and is the default for
            a formula with classical standard errors. "varying", the default otherwise, estimates their width and
            skewness from held-out prediction errors.
        loss: "squared"; "huber" or "mm" for robustness to outliers; "absolute" for median regression; or `Huber`,
            `MM` or `Quantile`.
        bounds: "nonnegative" for every coefficient except the intercept, or (lower, upper) bounds by coefficient,
            such as {"x": (0, None)}.
        order: The time column, or an `Order`. It is required by lag(), diff() and `forecast`, and makes diagnostics,
            cross-validation and tuning respect time order.
        panel: The entity column of panel data, such as a shop that is observed in several periods.
        correlation: `AR(p)`, for generalized least squares with autoregressive errors. It requires `order`.
        likelihood: "reml" or "ml", for a model with `correlation` or with random effects such as `(1 | school)`.

    Returns:
        The fitted `Model`. Print it for a summary.

    Raises:
        DataError: The data cannot be read, or contains an invalid value.
        FormulaError: The formula is malformed, or refers to a column that is not in the data.
        DivergenceError: Gradient descent diverged.
        FitlineError: An argument, or a combination of arguments, is invalid.

    Example:
        >>> fl.fit([1, 2, 3, 4, 5], y=[1, 3, 2, 5, 9]).equation
        'y = -1.4 + 1.8·x1'
        >>> list(fl.fit(houses, "log(price) ~ log(area) + age", se="HC3").coef)
        ['Intercept', 'log(area)', 'age']
    """
    options = (y, weights, counts, missing, penalty, solver, spread, bounds, order, panel, correlation)
    is_default = all(option is None for option in options) and (se, loss, likelihood) == (
        "classical",
        "squared",
        "reml",
    )
    if is_default and (small_fit := try_fit_small_arrays(data, formula)):
        return Model(small_fit)
    spec_options = SpecOptions(
        missing=missing,
        se=se,
        penalty=penalty,
        solver=solver,
        spread=spread,
        loss=loss,
        bounds=bounds,
        order=order,
        panel=panel,
        correlation=correlation,
        likelihood=likelihood,
    )
    if is_wide_matrix(data, penalty):
        return create_wide_model(fit_wide(resolve_wide_arguments(data, formula, y, weights, counts, **spec_options)))
    table, spec = resolve_arguments(data, formula, y, weights, counts, **spec_options)
    if spec.search:
        return create_model(search_from_spec(table, spec, spec.search))
    has_target_values = not isinstance(formula, str | ModelSpec)
    if has_target_values and _can_use_array_path(data, table, spec):
        return create_model(run_fit(plan_array_fit(table, spec, "y")))
    if spec.se != "classical":  # Any other covariance needs a pass over the rows.
        return create_model(run_fit(plan_fit(table, spec)))
    return create_model(table.run_in_source(lambda: run_fit(plan_fit(table, spec))))


def _can_use_array_path(data: Data, table: Table, spec: ModelSpec) -> bool:
    """Return whether a call `fit(X, y)` can skip preprocessing. The last column of `table` is the target."""
    if not (is_numeric_matrix(data) or is_sparse(data)):
        return False
    has_numeric_target = table.get_schema("y").dtype == "number"
    return has_numeric_target and not needs_preprocessing(spec)


def line(coef: Mapping[str, float], *, target: str = "y") -> Model:
    """Create a model from user-specified coefficients.

    It supports prediction, evaluation and saving, but has no standard errors or hypothesis tests.

    Args:
        coef: The coefficients, named as in a fitted model: "Intercept", "area", "log(area)", "zone[B]".
        target: The formula's left-hand side, such as "price" or "log(price)".

    Returns:
        The `Model`.

    Raises:
        FitlineError: A value is not a finite number, or two names refer to the same term.

    Example:
        >>> fl.line({"Intercept": 1, "degrees": -0.5}).predict({"degrees": [-10]}).tolist()
        [6.0]
    """
    result = build_user_specified_result(coef, target)
    spec = ModelSpec(str(result.design_spec.design.formula), is_user_specified=True)
    return Model(FittedModel(spec, result, NOT_FITTED))


def load(path: PathLike) -> Model:
    """Load a model that `Model.save` wrote, in this release or any earlier one. No code in the file is executed.

    Args:
        path: The model file.

    Returns:
        The `Model`, as it was saved.

    Raises:
        FitlineError: The file is missing, corrupt, modified, or from a later release.

    Example:
        >>> fl.fit(houses, "price ~ area").save("model.json")
        >>> fl.load("model.json").formula
        'price ~ area'
    """
    fit = load_fit(path)
    return WideModel(fit) if isinstance(fit, WideFit) else Model(fit, expand_home_directory(path).resolve())
