"""The playground: one HTML file with each feature's simple-regression statistics and a sample of the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
import polars as pl

from fitline.arrays import Floats
from fitline.data.aggregation import Aggregation, ColumnRequest
from fitline.data.batch import Batch
from fitline.data.collect import TopRows
from fitline.data.schema import FLOAT64_SCHEMA
from fitline.data.table import Table
from fitline.data.views import ComputedColumnsView
from fitline.design.accumulation import accumulate_statistics
from fitline.design.design import Design, TermComponent
from fitline.design.design_batch import encode_features
from fitline.errors import FormulaError
from fitline.estimators.huber import Huber
from fitline.estimators.quantile import Quantile
from fitline.fitting.pipeline import plan_fit
from fitline.formula.operations import evaluate_node, format_node, is_missing_indicator
from fitline.formula.terms import format_term
from fitline.linalg.grouped_statistics import GroupedStatistics
from fitline.linalg.sufficient_statistics import shift_gram
from fitline.specification.model_spec import ModelSpec
from fitline.text.pages import render_template

_MAX_SAMPLE_SIZE = 400
_MAX_FEATURE_COUNT = 30


class _LineJson(TypedDict):
    """The line ŷ = w·x + b."""

    w: float
    b: float


class _MomentsJson(TypedDict):
    """The `Moments` type of templates/playground/losses.js, which documents the fields."""

    xCenter: float
    xScale: float
    yScale: float
    minCost: float
    optimum: _LineJson


class _RobustLinesJson(TypedDict):
    """The lines that `fit` gives with the other two losses."""

    absolute: _LineJson
    huber: _LineJson
    huberThreshold: float


class _FeatureJson(TypedDict):
    """One feature. `values` and `targetValues` are a sample of its complete rows, and the rest covers all of them."""

    name: str
    isDate: bool
    rowCount: float
    moments: _MomentsJson
    robustLines: _RobustLinesJson | None
    values: list[float]
    targetValues: list[float]


class _DatasetJson(TypedDict):
    """One dataset. `omittedNames` are the terms that the page does not offer."""

    name: str
    isEditable: bool
    targetName: str
    omittedNames: list[str]
    hasBias: bool
    features: list[_FeatureJson]


class _FeatureStatistics(NamedTuple):
    """The sufficient statistics of each (feature, target) pair, and a sample of its complete rows."""

    pair_statistics: GroupedStatistics
    samples: list[TopRows]


@dataclass(frozen=True)
class _FeatureStatisticsAggregation(Aggregation[_FeatureStatistics]):
    """Accumulate each feature's statistics over the rows where both it and the target are present."""

    design: Design
    component_indices: list[int]

    @property
    def required_columns(self) -> ColumnRequest:
        return self.design.build_column_request()

    def compute_batch(self, batch: Batch) -> _FeatureStatistics:
        *columns, target = _evaluate_columns(self.design, self.component_indices, batch)
        feature_values = np.array(columns)

        # Each feature is one group, which consists of its complete (feature, target) pairs.
        feature_indices, row_indices = np.nonzero(np.isfinite(feature_values + target))
        pairs = [feature_values[feature_indices, row_indices], target[row_indices]]
        pair_statistics = GroupedStatistics.from_rows(
            pl.Series(self.component_indices), feature_indices, pairs, None, None
        )

        samples = []
        for values in feature_values:
            is_complete = np.isfinite(values + target)
            rows = np.array([values[is_complete], target[is_complete]])
            samples.append(TopRows.from_random_sample(_MAX_SAMPLE_SIZE, batch.row_indices[is_complete], rows))
        return _FeatureStatistics(pair_statistics, samples)

    def merge(self, earlier: _FeatureStatistics, later: _FeatureStatistics) -> _FeatureStatistics:
        pair_statistics = GroupedStatistics.merge_partitions([earlier.pair_statistics, later.pair_statistics])
        return _FeatureStatistics(pair_statistics, list(map(TopRows.merge, earlier.samples, later.samples)))


def _evaluate_columns(design: Design, component_indices: list[int], batch: Batch) -> list[Floats]:
    """Return the values of the components, followed by the target minus any offset. Missing values are NaN."""
    batch = design.apply_training_schemas(batch)
    encoded = encode_features(design, batch, component_indices=component_indices)
    target = evaluate_node(design.formula.target, batch)
    if encoded.offset is not None:
        target = target - encoded.offset
    columns = (*(column_parts[0] for column_parts in encoded.dense_columns), target)
    return [np.where(np.isfinite(column), column, np.nan) for column in columns]


def _fit_robust_lines(table: Table, design: Design, component_index: int) -> _RobustLinesJson:
    """Fit one feature to all its complete rows, with the absolute and the Huber loss."""
    evaluate_pair = partial(_evaluate_columns, design, [component_index])
    pair_table = ComputedColumnsView(table, ["fitline_x", "fitline_y"], evaluate_pair, design.build_column_request())
    pair_table.sentinel_policy = "keep"
    formula = f"fitline_y ~ fitline_x + {int(design.formula.has_intercept)}"
    huber = Huber()
    plans = (plan_fit(pair_table, ModelSpec(formula, loss=loss)) for loss in (Quantile(), huber))
    results = [plan.estimator.fit(plan.problem) for plan in plans]
    absolute_line, huber_line = (
        _LineJson(w=result.solution.coef[1], b=np.nan_to_num(result.solution.coef[0])) for result in results
    )
    return {"absolute": absolute_line, "huber": huber_line, "huberThreshold": huber.threshold * results[1].loss.scale}


def render_playground(tables: Mapping[str, tuple[Table, Design]], *, are_examples: bool) -> str:
    """Render the playground page as HTML.

    Args:
        tables: The table and design of each dataset, by display name.
        are_examples: Whether the datasets are built-in examples, whose points can be added, dragged and removed.
    """
    datasets = [_build_dataset(name, table, design, are_examples) for name, (table, design) in tables.items()]
    return render_template("playground/page.html", datasets=datasets)


def _build_dataset(name: str, table: Table, design: Design, is_editable: bool) -> _DatasetJson:
    """Build the page data of one table. Missing values are deleted pairwise, as in a fit of one feature."""
    design = replace(design, imputation=None, level_pools={})
    component_indices = [index for index, component in enumerate(design.components) if _is_numeric(design, component)]
    accumulate_statistics(table, design)  # Raises the same data errors as a fit.

    features: dict[int, _FeatureJson] = {}
    if component_indices:
        statistics = table.aggregate(_FeatureStatisticsAggregation(design, component_indices))
        for feature_index, component_index in enumerate(component_indices):
            feature = _build_feature(design, design.components[component_index], statistics, feature_index)
            if feature is not None:
                features[component_index] = feature
    if not features:
        raise FormulaError("The playground needs a numeric feature that is not constant. Add one to the formula.")
    if design.is_automatic or len(features) > _MAX_FEATURE_COUNT:
        features = dict(sorted(features.items(), key=lambda item: _compute_relative_cost(item[1]))[:_MAX_FEATURE_COUNT])
    for component_index, feature in features.items():
        if feature["rowCount"] > len(feature["values"]):
            feature["robustLines"] = _fit_robust_lines(table, design, component_index)
    offered_names = {feature["name"] for feature in features.values()}
    names = table.names if design.is_automatic else [format_term(component.factors) for component in design.components]
    return {
        "name": name,
        "isEditable": is_editable,
        "targetName": format_node(design.formula.target),
        "omittedNames": [name for name in names if name not in (*offered_names, design.formula.target_column)],
        "hasBias": design.formula.has_intercept,
        "features": list(features.values()),
    }


def _is_numeric(design: Design, component: TermComponent) -> bool:
    """Return whether a term component is one numeric column. An automatic design offers only untransformed columns."""
    first_factor = component.factors[0]
    if design.is_automatic:
        return first_factor.is_column
    return not (component.categorical_factors or is_missing_indicator(first_factor))


def _compute_relative_cost(feature: _FeatureJson) -> float:
    """Compute (1 - R²) / 2 for the regression of the target on one feature."""
    return feature["moments"]["minCost"] / feature["moments"]["yScale"] ** 2


def _build_feature(
    design: Design, component: TermComponent, statistics: _FeatureStatistics, feature_index: int
) -> _FeatureJson | None:
    """Build the page data of one feature, or return None if it is constant."""
    sample_values, target_values = statistics.samples[feature_index].values
    pair_statistics = statistics.pair_statistics
    row_count = float(pair_statistics.row_counts[feature_index])
    gram = pair_statistics.gram[..., feature_index]
    origin = pair_statistics.origin[:, feature_index]
    if not gram[1, 1] * row_count > gram[0, 1] ** 2 * (1 + 1e-9):
        return None
    is_date = (
        len(component.factors) == 1 and design.schemas.get(component.factors[0].name, FLOAT64_SCHEMA).dtype == "date"
    )
    return {
        "name": format_term(component.factors),
        "isDate": is_date,
        "rowCount": row_count,
        "moments": _compute_moments(gram, origin, row_count, design.formula.has_intercept),
        "robustLines": None,
        "values": sample_values.tolist(),
        "targetValues": target_values.tolist(),
    }


def _compute_moments(gram: Floats, origin: Floats, row_count: float, has_intercept: bool) -> _MomentsJson:
    """Compute the second moments and the least-squares line: about the means, or about zero without an intercept.

    Args:
        gram: Gram matrix of the columns (1, x, y) after subtracting `origin`, shape (3, 3).
        origin: The shift of each of those columns, shape (3,).
    """
    means = origin + np.r_[0.0, gram[0, 1:] / row_count]
    centers = means if has_intercept else np.zeros_like(means)
    _, x_center, y_center = centers
    (x_variance, covariance), (_, y_variance) = shift_gram(gram, origin - centers)[1:, 1:] / row_count
    slope = covariance / x_variance
    return {
        "xCenter": x_center,
        "xScale": x_variance**0.5,
        "yScale": y_variance**0.5 or 1.0,
        "minCost": max(0.0, y_variance - slope * covariance) / 2,
        "optimum": {"w": slope, "b": y_center - slope * x_center},
    }
