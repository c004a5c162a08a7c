"""Linear regression with inference, diagnostics and validation. Start with `help(fitline.fit)`."""

from fitline import text
from fitline.api.files import check_output, describe, playground, read, scan, scan_sql, write
from fitline.api.fitting import fit, line, load
from fitline.api.model import Model
from fitline.api.model_comparison import anova, merge_models, table
from fitline.api.model_selection import compare, cross_validate, fit_by, select, split
from fitline.api.rolling import plot_rolling, rolling
from fitline.api.targets import Models, fit_targets
from fitline.covariance.bootstrap import WildBootstrap
from fitline.covariance.cluster import Cluster
from fitline.covariance.hac import NeweyWest
from fitline.covariance.matrix import WaldTest
from fitline.covariance.registry import StandardErrors
from fitline.covariance.survey import Survey
from fitline.data.table import Table
from fitline.errors import DataError, DivergenceError, FitlineError, FitlineWarning, FormulaError
from fitline.estimators.autoregressive import AR
from fitline.estimators.bounded import Bounds
from fitline.estimators.deming import Deming
from fitline.estimators.gradient_descent import GradientDescent
from fitline.estimators.huber import Huber
from fitline.estimators.mm import MM
from fitline.estimators.penalties import ElasticNet, Lasso, Ridge
from fitline.estimators.quantile import Quantile
from fitline.estimators.registry import LossChoice
from fitline.examples import ExampleName, example
from fitline.options.choices import (
    Adjustment,
    Comparison,
    Criterion,
    LikelihoodChoice,
    MissingRule,
    PlotKind,
    SearchMethod,
    SpreadRule,
    SqlDialect,
)
from fitline.options.rows import Folds, Order
from fitline.postestimation.statistics import Stats
from fitline.progress import watch
from fitline.reporting.check_text import Check
from fitline.reporting.description import Description
from fitline.reporting.model_table import ModelTable
from fitline.reporting.prediction_error import Miss
from fitline.reporting.recommendations import Cure
from fitline.reporting.results import Checks, Holdout
from fitline.scores import Scores, Validation
from fitline.specification.model_spec import ModelSpec, SearchSpec

__version__ = "0.3.0"

__all__ = [
    "AR",
    "MM",
    "Adjustment",
    "Bounds",
    "Check",
    "Checks",
    "Cluster",
    "Comparison",
    "Criterion",
    "Cure",
    "DataError",
    "Deming",
    "Description",
    "DivergenceError",
    "ElasticNet",
    "ExampleName",
    "FitlineError",
    "FitlineWarning",
    "Folds",
    "FormulaError",
    "GradientDescent",
    "Holdout",
    "Huber",
    "Lasso",
    "LikelihoodChoice",
    "LossChoice",
    "Miss",
    "MissingRule",
    "Model",
    "ModelSpec",
    "ModelTable",
    "Models",
    "NeweyWest",
    "Order",
    "PlotKind",
    "Quantile",
    "Ridge",
    "Scores",
    "SearchMethod",
    "SearchSpec",
    "SpreadRule",
    "SqlDialect",
    "StandardErrors",
    "Stats",
    "Survey",
    "Table",
    "Validation",
    "WaldTest",
    "WildBootstrap",
    "anova",
    "check_output",
    "compare",
    "cross_validate",
    "describe",
    "example",
    "fit",
    "fit_by",
    "fit_targets",
    "line",
    "load",
    "merge_models",
    "playground",
    "plot_rolling",
    "read",
    "rolling",
    "scan",
    "scan_sql",
    "select",
    "split",
    "table",
    "text",
    "watch",
    "write",
]
