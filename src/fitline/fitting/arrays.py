"""Numeric arrays enter the pipeline at the estimator: no formula is parsed and nothing is preprocessed."""

from collections.abc import Collection

import numpy as np

from fitline.covariance.registry import create_covariance_estimator
from fitline.data.table import Table
from fitline.design.design import Design, TermComponent, Weighting
from fitline.estimators.base import RegressionProblem
from fitline.fitting.pipeline import FitPlan
from fitline.formula.expression import make_column_node
from fitline.formula.terms import Formula, validate_column_count
from fitline.preprocessing.pipeline import DesignRequest, PreparedDesign
from fitline.specification.model_spec import ModelSpec, get_tuning_folds


def is_numeric_matrix(values: object) -> bool:
    """Return whether `values` is a nonempty two-dimensional NumPy array of floats or integers, without a mask."""
    return type(values) is np.ndarray and values.ndim == 2 and values.dtype.kind in "fiu" and values.size > 0


def plan_array_fit(
    table: Table, spec: ModelSpec, target_name: str, *, has_intercept: bool = True, excluded: Collection[str] = ()
) -> FitPlan:
    """Plan the regression of one column of a numeric table on all the others, but the weights and `excluded`."""
    weighting = Weighting(spec.weights, spec.counts)
    other_names = {target_name, *weighting.column_names, *excluded}
    feature_names = [name for name in table.names if name not in other_names]
    validate_column_count(len(feature_names), "The formula")
    features = [(make_column_node(name),) for name in feature_names]
    formula = Formula(make_column_node(target_name), tuple(features), has_intercept)
    schemas = {name: table.get_schema(name) for name in (target_name, *feature_names)}
    components = tuple(TermComponent(index, factors, factors, ()) for index, factors in enumerate(features))
    design = Design(formula, schemas, components, weighting)
    return FitPlan(
        RegressionProblem(table, design), spec, DesignRequest(spec.formula, weighting), PreparedDesign(design)
    )


def needs_preprocessing(spec: ModelSpec) -> bool:
    """Return whether the spec names columns in other roles than weights, or imputes missing values."""
    tuning_folds = get_tuning_folds(spec)
    if tuning_folds and (tuning_folds.groups or tuning_folds.order):
        return True
    has_roles = bool(spec.order or spec.panel or create_covariance_estimator(spec.se).required_columns)
    return has_roles or spec.missing is not None
