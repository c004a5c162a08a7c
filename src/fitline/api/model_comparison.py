"""The public functions that compare fitted models."""

from collections.abc import Mapping, Sequence

import polars as pl

from fitline.api.model import Model, create_model
from fitline.errors import FitlineError
from fitline.fitting.update import merge_fits
from fitline.postestimation.anova import compare_nested_models
from fitline.reporting.model_table import DEFAULT_STAR_THRESHOLDS, ModelTable, tabulate_models
from fitline.results.fitted_model import FittedModel
from fitline.validation import validate_fraction, validate_integer


def anova(*models: Model) -> pl.DataFrame:
    """Test nested models, each against the previous one.

    Args:
        *models: Models fitted to the same rows, from smallest to largest.

    Returns:
        `formula, df_residual, rss, df, sum_sq, f, p_value`. With robust standard errors, the tests are Wald tests.

    Raises:
        FitlineError: The models are not nested, were fitted to different rows, or have no standard errors.

    Example:
        >>> fl.anova(fl.fit(houses, "price ~ area"), model)["df"].to_list()
        [0, 3]
    """
    return compare_nested_models(_unwrap_models(models))


def table(
    models: Sequence[Model],
    *,
    names: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    level: float | None = None,
    stars: bool | Sequence[float] = True,
    digits: int = 3,
    keep: Sequence[str] | None = None,
    drop: Sequence[str] = (),
) -> ModelTable:
    """Create a regression table for publication, with one column for each model.

    Args:
        models: The fitted models.
        names: The column headings. Defaults to (1), (2) and so on.
        labels: Display labels, by coefficient name.
        level: Show confidence intervals at this level instead of standard errors.
        stars: Add significance stars for p-values below 0.05, 0.01 and 0.001, or below these thresholds.
        digits: The number of significant digits.
        keep: The coefficients to show, in this order. A factor's name stands for all its levels.
        drop: The coefficients to omit, named in the same way.

    Returns:
        A `ModelTable`. Print it, or call its `to_markdown`, `to_latex`, `to_html` or `write`.

    Raises:
        FitlineError: `names` and `models` differ in length.

    Example:
        >>> fl.table([model], labels={"area": "Floor area"}).body[2]
        ['Floor area', '1683***']
    """
    fits = _unwrap_models([models] if isinstance(models, Model) else models)
    if names is None:
        names = [f"({number})" for number in range(1, len(fits) + 1)]
    if isinstance(names, str) or len(names) != len(fits) or not fits:
        raise FitlineError(
            "`models` must be a non-empty list, and `names` a list with one name for each model; "
            f"got {len(fits)} models and names={names!r}."
        )
    validate_integer("digits", digits, 1)
    if level is not None:
        validate_fraction("level", level)
    thresholds = stars if isinstance(stars, Sequence) else DEFAULT_STAR_THRESHOLDS if stars else ()
    for threshold in thresholds:
        validate_fraction("stars", threshold)
    keep = [keep] if isinstance(keep, str) else keep
    drop = [drop] if isinstance(drop, str) else drop
    return tabulate_models(fits, names, labels or {}, level, sorted(thresholds, reverse=True), digits, keep, drop)


def merge_models(models: Sequence[Model]) -> Model:
    """Combine models of separate rows, such as fits made on separate machines, into the model of all their rows.

    Args:
        models: Models with the same formula and options, each of which supports `Model.update`.

    Returns:
        The model that `fit` would give on all the rows.

    Example:
        >>> halves = [fl.fit(rows, "price ~ area") for rows in (houses[:200], houses[200:])]
        >>> fl.merge_models(halves).stats.n
        400
    """
    if isinstance(models, Model) or not (models := list(models)):
        raise FitlineError("`models` must be a non-empty list of models.")
    return create_model(merge_fits(_unwrap_models(models)))


def _unwrap_models(models: Sequence[Model]) -> list[FittedModel]:
    if not all(isinstance(model, Model) for model in models):
        raise FitlineError("Every item of `models` must be a Model, as returned by fl.fit or fl.load.")
    return [model._fit for model in models]
