"""Models of several targets on the same features."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import polars as pl
from numpy.typing import ArrayLike

from fitline.api.arguments import WeightsArgument, attach_weights, open_model_table, validate_weight_alignment
from fitline.api.model import Model, create_model
from fitline.arrays import Floats
from fitline.backends.dask import DaskTable
from fitline.backends.registry import Data, join_targets, open_table
from fitline.covariance.registry import StandardErrors
from fitline.data.table import Table
from fitline.errors import FormulaError
from fitline.estimators.bounded import Bounds
from fitline.estimators.penalties import ElasticNet
from fitline.estimators.registry import LossChoice
from fitline.fitting.pipeline import FitPlan, plan_fit
from fitline.fitting.targets import TargetFit, fit_many_targets, predict_targets
from fitline.formula.expression import Node, get_input_columns, make_column_node
from fitline.formula.operations import format_node
from fitline.formula.parser import split_targets
from fitline.options.choices import MissingRule, SpreadRule
from fitline.options.rows import Order
from fitline.specification.model_spec import ModelSpec
from fitline.text.display import Displayable
from fitline.text.grid import Grid
from fitline.text.numbers import format_number, format_r2

_MAX_DISPLAYED_TARGETS = 20


class Models(Displayable, Mapping[str, Model]):
    """A read-only mapping from each target to its `Model`, as `fit_targets` returns it.

    Example:
        >>> models = fl.fit_targets(houses, "price + rooms ~ area")
        >>> list(models), models.predict(houses).shape
        (['price', 'rooms'], (400, 2))
    """

    def __init__(self, _fits: Mapping[str, TargetFit]) -> None:
        self._fits = _fits
        # A model that shares a factorization has the first target's warnings, and is built on first use.
        self._models = {name: create_model(fit.build_fit()) for name, fit in _fits.items() if not fit.shared_solution}

    def __getitem__(self, target: str) -> Model:
        if target not in self._models:
            self._models[target] = Model(self._fits[target].build_fit())
        return self._models[target]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def coefficients(self, level: float = 0.95) -> pl.DataFrame:
        """Return the column `target`, followed by the columns of `Model.coefficients`."""
        tables = (
            model.coefficients(level).select(pl.lit(name).alias("target"), pl.all()) for name, model in self.items()
        )
        return pl.concat(tables)

    def predict(self, data: Data) -> Floats:
        """Predict every target, shape (row_count, target_count). For Dask data, the result is a Dask array."""
        table = open_model_table(next(iter(self.values()))._fit, data)
        if isinstance(table, DaskTable):
            import dask.array

            return cast(Floats, dask.array.stack([model.predict(table) for model in self.values()], axis=1))
        return predict_targets(list(self._fits.values()), table)

    def __repr__(self) -> str:
        rows = []
        for name in list(self)[:_MAX_DISPLAYED_TARGETS]:
            stats = self[name].stats
            rows.append([name, f"{stats.n:,}", format_r2(stats.r2), format_number(stats.rmse)])
        omitted_text = f"\n… and {len(self) - len(rows):,} more targets" if len(self) > len(rows) else ""
        return f"{Grid(['Target', 'n', 'R²', 'Training RMSE'], rows)}{omitted_text}"


def fit_targets(
    data: Data,
    formula: str | ArrayLike,
    *,
    weights: WeightsArgument = None,
    counts: WeightsArgument = None,
    missing: MissingRule | None = None,
    se: StandardErrors = "classical",
    penalty: ElasticNet | None = None,
    spread: SpreadRule | None = None,
    loss: LossChoice = "squared",
    bounds: Bounds | None = None,
    order: str | Order | None = None,
    panel: str | None = None,
) -> Models:
    """Fit several targets on the same features. Each model equals the one that `fit` gives for its target.

    Least squares shares one factorization among the targets that are missing in the same rows.

    Args:
        data: As for `fit`.
        formula: Such as "price + log(rent) ~ area + zone", where `.` stands for the columns that are not targets. Or
            the targets' values, shape (row_count, target_count); an array's columns are named y1, y2, …
        weights, counts, missing, se, penalty, spread, loss, bounds, order, panel: As for `fit`.

    Returns:
        A mapping from each target to its model, with `coefficients()` and `predict(data)` for all of them.

    Example:
        >>> models = fl.fit_targets(houses, "price + rooms ~ area")
        >>> models.coefficients().columns[:3]
        ['target', 'term', 'estimate']
    """
    validate_weight_alignment(data, weights, counts)
    if isinstance(formula, str):
        table = open_table(data)
        targets, right_side = split_targets(formula)
    else:
        table, target_names = join_targets(data, formula)
        targets = tuple(map(make_column_node, target_names))
        right_side = "."
    names = [format_node(target) for target in targets]
    if len(set(names)) < len(names):
        raise FormulaError("A target is listed twice. List each target once.")
    table, weighting = attach_weights(table, weights, counts)
    table.enable_parse_cache()
    options: dict[str, Any] = {"missing": missing, "se": se, "penalty": penalty, "spread": spread, "loss": loss}
    options |= {"bounds": bounds, "order": order, "panel": panel}
    spec = ModelSpec(right_side, weights=weighting.weight_column, counts=weighting.count_column, **options)
    target_columns = tuple(filter(table.match_column, get_input_columns(*targets)))
    fits = fit_many_targets(targets, partial(_plan_target, table, spec, target_columns))
    return Models(dict(zip(names, fits, strict=True)))


def _plan_target(table: Table, spec: ModelSpec, target_columns: tuple[str, ...], target: Node) -> FitPlan:
    """Plan one target's fit. `spec.formula` is the right-hand side."""
    target_spec = replace(spec, formula=f"{format_node(target, as_source=True)} ~ {spec.formula}")
    plan = plan_fit(table, target_spec, excluded=target_columns).merge_case_variants()
    return replace(plan, spec=replace(plan.spec, formula=str(plan.problem.design.formula)))
